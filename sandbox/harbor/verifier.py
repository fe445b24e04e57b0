"""Running a task's own tests on a copy of the final state, in a fresh container."""

import posixpath
import shlex
from collections.abc import Mapping, Sequence
from fnmatch import fnmatch
from functools import cache

from tracelake.core.errors import TracelakeError
from tracelake.sandbox.environment import Step, Task, Verdict, Verifier, cited_steps
from tracelake.sandbox.final_state import FinalState, listing
from tracelake.sandbox.harbor.folder import LOGS, TaskFolder
from tracelake.sandbox.harbor.reward import JSON, TEXT, Outcome, Tests
from tracelake.sandbox.harbor.settings import NETWORK_VARIABLE, Artifact
from tracelake.sandbox.jail.base import UnfitFiles
from tracelake.sandbox.jail.tree import Entry, Tree
from tracelake.sandbox.tools import Report
from tracelake.sandbox.workspace import Workspace
from tracelake.stream.episode_events import Check


class HarborVerifier(Verifier):
    revision = 2

    def __init__(self, folders: Mapping[str, TaskFolder]) -> None:
        self._folders, self._tests = folders, dict[TaskFolder, Tests]()
        self._solved, self._untouched = cache(self._try_solution), cache(self._try_nothing)

    def verify(self, task: Task, final_state: bytes, steps: Sequence[Step], report: Report | None) -> Verdict:
        folder, state = self._folders[task.id], FinalState.decode(final_state)
        score, detail = self._score(folder, outcome := self._run_tests(folder, state)), outcome.detail
        # If the tests give no reward on the untouched task either, they are broken. Otherwise the agent broke them.
        if score is None and (not state.changed or self._score(folder, self._untouched(folder)) is None):
            raise TracelakeError(f"{folder.path / 'tests/test.sh'} wrote no reward from 0 to 1: {detail}")
        if not score and folder.has_solution and not self._score(folder, own := self._solved(folder)):
            raise TracelakeError(
                f"{folder.path}: its own solution scores 0 here, so no agent is blamed. It may need a service, a "
                f"writable /usr or the network ({NETWORK_VARIABLE}=allow). Its tests said: {own.detail}"
            )
        evidence = 0.0
        if report and report.outcome == "fixed" and report.evidence:
            evidence = len(cited_steps(steps, report)) / len(set(report.evidence))
        return Verdict(
            task_score=score or 0.0,
            evidence_score=evidence,
            expected_outcome="fixed",
            changed=state.changed,
            checks=(Check(name="test.sh", passed=score == 1, detail=detail),),
        )

    def _score(self, folder: TaskFolder, outcome: Outcome) -> float | None:
        """Where the script's lines and the files differ, a run with none of the agent's code shows which to believe."""
        if outcome.is_cut_off:
            return 0.0
        printed = outcome.printed.get(JSON, outcome.printed.get(TEXT))
        if outcome.printed == outcome.filed:
            return printed
        tests, known = self._tests[folder], (self._solved if folder.has_solution else self._untouched)(folder)
        # reward.json wins, so the code under test must not get to add one that the tests never write.
        filed = outcome.filed.get(JSON if JSON in outcome.filed and (JSON in known.filed or tests.names_json) else TEXT)
        if known.printed and known.printed == known.filed and (folder.has_solution or not tests.may_write_otherwise):
            # A pass comes from those lines. Whoever else wrote the file can only lower it.
            return printed if filed is None else min(printed or 0, filed)
        # Tests that break off may leave what the agent's code wrote.
        broke_off = outcome.exit_code and (
            not (folder.has_solution and known.exit_code) if filed == 1 else tests.stops_on_errors
        )
        return 0.0 if filed and broke_off else filed

    def _try_nothing(self, folder: TaskFolder) -> Outcome:
        return self._run_tests(folder, FinalState(""))

    def _try_solution(self, folder: TaskFolder) -> Outcome:
        with Workspace(folder.files("solution"), jail=folder.agent_spec()).open() as jail:
            start = listing(jail.files())
            jail.run(solving(folder))
            state = FinalState.of(jail, start)
        return self._run_tests(folder, state)

    def _run_tests(self, folder: TaskFolder, state: FinalState) -> Outcome:
        if shadows := state.runner_stand_ins():
            return Outcome(f"{shadows[0]} stands in for the test runner", is_cut_off=True)
        files = {} if folder.tests_are_in_image else folder.files("tests")
        files[f"{LOGS}/verifier"] = Entry(mode=0o777, kind="folder")
        with Workspace(files, jail=folder.verifier_spec()).open() as jail:
            folder.wait_until_healthy(jail, of_verifier=True)
            tests = self._tests[folder] = self._tests.get(folder) or Tests(jail)
            try:
                if folder.settings.verifier.is_separate:
                    jail.put(_artifacts(folder, state), owner=jail.spec.user)
                else:
                    state.apply(jail, folder.agent_spec().user)
                    for each in folder.settings.verifier.collect:
                        jail.run(each.command, seconds=each.timeout_sec)
            except UnfitFiles as error:
                return Outcome(str(error), is_cut_off=True)
            return tests.run(jail)


def solving(folder: TaskFolder) -> str:
    variables = (f"{name}={value}" for name, value in folder.settings.solution.env.items())
    return shlex.join(["env", *variables, "/solution/solve.sh"])


def _artifacts(folder: TaskFolder, state: FinalState) -> Tree:
    """By absolute path. They are whole, and not just what changed, since the verifier has another image."""
    spec = folder.agent_spec()
    with Workspace(jail=spec).open() as jail:
        state.apply(jail, spec.user)
        for each in folder.settings.verifier.collect:
            jail.run(each.command, seconds=each.timeout_sec)
        files = {posixpath.normpath(posixpath.join(spec.workdir, name)): entry for name, entry in jail.files().items()}
    return {
        path: entry
        for path, entry in files.items()
        if any(_is_part_of(each, spec.workdir, path, entry) for each in folder.artifacts)
    }


def _is_part_of(artifact: Artifact, workdir: str, path: str, entry: Entry) -> bool:
    root = posixpath.normpath(posixpath.join(workdir, artifact.source))
    paths = [path]
    if entry.kind == "link":
        # One that leads out could point the tests at their own answers.
        paths.append(
            posixpath.normpath(posixpath.join(posixpath.dirname(path), entry.content.decode(errors="replace")))
        )
    inside = f"{path.removeprefix(root)}/"
    excluded = any(fnmatch(inside, f"*/{each.removeprefix('./').strip('/')}/*") for each in artifact.exclude)
    return not excluded and all(f"{each}/".startswith(f"{root}/") for each in paths)
