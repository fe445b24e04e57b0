"""Judges the advisory's probes on the host, and then runs the release's own tests for regressions."""

from collections.abc import Iterable
from functools import cache

from tracelake.core.errors import TracelakeError
from tracelake.environments.outcomes import Outcomes, run_suite
from tracelake.environments.probing import run_probes
from tracelake.environments.repo_advisories.advisory import Advisory
from tracelake.environments.repository import RepositoryVerifier, is_test, tests_left_alone
from tracelake.sandbox.environment import Task
from tracelake.sandbox.final_state import FinalState
from tracelake.sandbox.jail.base import Jail
from tracelake.sandbox.workspace import Workspace
from tracelake.stream.episode_events import Check


class AdvisoryVerifier(RepositoryVerifier):
    def checks(self, task: Task, jail: Jail, state: FinalState) -> Iterable[Check]:
        advisory = Advisory.model_validate(task.artifact["advisory"])
        start = advisory.source(is_fixed=False)
        # The agent's changes to the tests could patch the code that is under test.
        theirs = [name for name in (*state.written, *state.removed) if is_test(name)]
        jail.remove([name for name in theirs if name not in start and name.endswith("__init__.py")])
        restored = {name: start[name] for name in theirs if name in start}
        probed = run_probes(jail, advisory, {"setup": advisory.setup}, state.digest, restored)
        checks = [tests_left_alone(start, state), *probed]
        if all(check.passed for check in checks):
            checks.append(self._regressions(task, advisory, state))
        return checks

    def _regressions(self, task: Task, advisory: Advisory, state: FinalState) -> Check:
        """In yet another jail, where the tests are the release's own whatever the agent or its code did."""
        with self.case_of(task).workspace.open() as jail:
            state.without(is_test).apply(jail)
            tests = {name: entry for name, entry in advisory.source(is_fixed=False).items() if is_test(name)}
            return run_suite(jail, state.digest, tests).check("old_tests_pass", _at_first(advisory))


@cache
def _at_first(advisory: Advisory) -> Outcomes:
    with Workspace(advisory.source(is_fixed=False) | advisory.library_files(), advisory.test_command).open() as jail:
        outcomes = run_suite(jail, "", {})
    if not outcomes.passed:
        raise TracelakeError(f"no test of {advisory.vulnerable.project} passes before any change: {outcomes.fault}")
    return outcomes
