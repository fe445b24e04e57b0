"""Compares how the real service behaves: as it was, as it should be, and as the agent left it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache

from tracelake.core.errors import TracelakeError
from tracelake.core.recent import Recent
from tracelake.core.types import fingerprint
from tracelake.environments.service_config.nginx import Nginx
from tracelake.environments.service_config.service import Behaviour, Deployment, Service
from tracelake.environments.service_config.sshd import Sshd
from tracelake.sandbox.environment import Task
from tracelake.sandbox.final_state import FinalState
from tracelake.sandbox.jail.base import Jail
from tracelake.sandbox.jail.tree import as_entry
from tracelake.sandbox.jailed import JailedVerifier
from tracelake.sandbox.workspace import Workspace
from tracelake.stream.episode_events import Check

SERVICES: dict[str, Service] = {each.name: each for each in (Nginx(), Sshd())}
# Another right fix may need a block where the reference needs a line.
_SPARE_LINES = 3


class ServiceVerifier(JailedVerifier):
    minor_checks = frozenset({"change_is_minimal"})

    @cached_property
    def _surveys(self) -> Recent[str, Behaviour]:
        return Recent(64)

    def checks(self, task: Task, jail: Jail, state: FinalState) -> Iterable[Check]:
        deployment = Deployment.model_validate(task.artifact)
        service, token = SERVICES[deployment.service], f"k{fingerprint(state.digest)[:12]}"
        wanted = known_behaviour(service, deployment.compliant, token)
        # A survey is slow, and attempts often end in the task's own files or in each other's.
        same = next(
            (files for files in (deployment.compliant, deployment.files) if _is(state, deployment, files)), None
        )
        known = known_behaviour(service, same, token) if same else self._surveys.get(state.digest)
        found = known or service.survey(jail, token)
        if isinstance(found, str):
            yield Check(name="service_is_healthy", passed=False, detail=found)
            return
        self._surveys.add(state.digest, found)
        yield Check(name="service_is_healthy", passed=True)
        wrong = [question for question in sorted(wanted | found) if found.get(question) != wanted.get(question)]
        before = known_behaviour(service, deployment.files, token) if wrong else wanted
        for name, due_to_change in (("policy_holds", True), ("all_else_is_unchanged", False)):
            faults = [each for each in wrong if (before.get(each) != wanted.get(each)) == due_to_change]
            yield Check(
                name=name, passed=not faults, detail="; ".join(f"{q}: {found.get(q)}"[:200] for q in faults[:3])
            )
        final = {name: text for name, text in deployment.files.items() if name not in state.removed}
        final |= {name: entry.content.decode(errors="replace") for name, entry in state.written.items()}
        size, needed = (_changed_lines(deployment.files, files) for files in (final, deployment.compliant))
        yield Check(name="change_is_minimal", passed=size <= needed + _SPARE_LINES, detail=f"{size} lines")


def _is(state: FinalState, start: Deployment, files: Mapping[str, str]) -> bool:
    written = {name: as_entry(text) for name, text in files.items() if text != start.files[name]}
    return not (state.fault or state.removed) and state.written == written


def known_behaviour(service: Service, files: Mapping[str, str], token: str) -> Behaviour:
    """Of files that the agent never touched, so a failure is the machine's."""
    return _surveyed(service, tuple(files.items()), token)


@lru_cache(maxsize=64)
def _surveyed(service: Service, files: tuple[tuple[str, str], ...], token: str) -> Behaviour:
    """Rollouts of a task often end in the same state, and so ask the same questions."""
    with Workspace(dict(files)).open() as jail:
        behaviour = service.survey(jail, token)
    if isinstance(behaviour, str):
        raise TracelakeError(f"{service.name} does not run on the task's own configuration: {behaviour}")
    return behaviour


def _changed_lines(before: Mapping[str, str], after: Mapping[str, str]) -> int:
    """Added and removed, apart from comments and spacing."""
    old, new = (
        Counter(
            (name, *words)
            for name, text in files.items()
            for line in text.splitlines()
            if (words := line.partition("#")[0].split())
        )
        for files in (before, after)
    )
    return (old - new).total() + (new - old).total()
