"""A folder that `env from-git` wrote, as an environment."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import ClassVar

from tracelake.core.errors import TracelakeError
from tracelake.core.types import Split
from tracelake.environments.from_git.fix import PATCH_FILE, PROGRAMS
from tracelake.environments.from_git.folder import Contents, TaskStore
from tracelake.environments.repository import RepositoryVerifier, tests_left_alone
from tracelake.sandbox.environment import Script, Task
from tracelake.sandbox.final_state import FinalState
from tracelake.sandbox.jail.base import Jail
from tracelake.sandbox.jailed import Case, JailedEnvironment
from tracelake.sandbox.scope import Scope
from tracelake.sandbox.tools import call
from tracelake.stream.episode_events import Check


class GitVerifier(RepositoryVerifier):
    def __init__(self, store: TaskStore, python: str) -> None:
        super().__init__(self._case)
        self._store, self._python = store, python
        self._solvable: set[str] = set()

    def checks(self, task: Task, jail: Jail, state: FinalState) -> Iterable[Check]:
        contents = Contents.model_validate(task.artifact)
        fix, due = self._store.fix(contents), self._store.due(contents)
        hidden = fix.run_hidden_tests(jail, state).check("hidden_tests_pass", due)
        # On a machine where even the real fix fails, a score of 0 would blame the policy.
        if not hidden.passed and task.id not in self._solvable:
            if not (real := fix.hidden_outcomes(fix.fixed_state()).check("real", due)).passed:
                cause = f"the task was made with {self._python}, and may need that, or be flaky"
                raise TracelakeError(f"the commit's own fix fails on this machine ({real.detail}); {cause}")
            self._solvable.add(task.id)
        return [tests_left_alone(fix.start, state), hidden]

    def _case(self, task: Task) -> Case:
        """Its `check` sets no test aside."""
        return Case(self._store.fix(Contents.model_validate(task.artifact)).workspace())


class GitEnvironment(JailedEnvironment):
    """Make a change that a commit of your own repository made."""

    instructions = (
        "You fix faults in the Python project in /workspace. Find the place, change it without breaking anything else, "
        "and run `check`, which runs the tests. Hidden tests judge your change. You may add tests, but not change or "
        "delete those that exist. Then report fixed, citing the `check` that passed."
    )
    programs: ClassVar = PROGRAMS

    def __init__(self, path: Path) -> None:
        self.folder = path.resolve()
        self._store = TaskStore(self.folder)
        index = self._store.read_index()
        self.name, self._tasks = index.name, {each.id: each for each in index.tasks}
        self.verifier = GitVerifier(self._store, index.python)

    def task_ids(self, split: Split) -> Sequence[str]:
        return [task_id for task_id, kept in self._tasks.items() if kept.split == split]

    def task(self, task_id: str) -> Task:
        kept, scope = self._tasks[task_id], Scope(read=("*",), write=("*",))
        artifact = kept.contents.model_dump(mode="json")
        return Task(id=task_id, split=kept.split, prompt=kept.prompt, scope=scope, artifact=artifact)

    def case(self, task: Task) -> Case:
        contents = Contents.model_validate(task.artifact)
        return Case(self._store.fix(contents).workspace(contents.set_aside))

    def reference(self, task: Task) -> Script:
        text, command = self._store.fix(Contents.model_validate(task.artifact)).applying()
        yield call("write_file", path=PATCH_FILE, content=text)
        yield call("shell", command=command)
        tests = yield call("shell", command="check")
        yield call("report", outcome="fixed", summary="Made the change.", evidence=[tests.number])
