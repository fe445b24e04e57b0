"""Attacks the reported feature and uses all of them, on the task's data and on data that the agent has never seen."""

import re
from collections.abc import Iterable

from tracelake.core.types import fingerprint
from tracelake.environments.probing import Probes, run_probes
from tracelake.environments.repo_remediation.project import Project
from tracelake.environments.repo_remediation.weakness import SAMPLE, load_weakness
from tracelake.environments.repository import RepositoryVerifier, is_test, tests_left_alone
from tracelake.sandbox.environment import Task
from tracelake.sandbox.final_state import FinalState
from tracelake.sandbox.jail.base import Jail
from tracelake.sandbox.jail.tree import Files
from tracelake.stream.episode_events import Check

_SETUP = """
import base64, json, os, pickle
from tests.client import call

def with_file(name, text, use):
    with open(f"data/{name}", "w") as file:
        file.write(text)
    try:
        return use()
    finally:
        os.remove(f"data/{name}")
"""


class RemediationVerifier(RepositoryVerifier):
    def checks(self, task: Task, jail: Jail, state: FinalState) -> Iterable[Check]:
        project = Project.model_validate(task.artifact)
        start = project.files()
        yield tests_left_alone(start, state)
        touched = {name: start[name] for name in (*state.written, *state.removed) if name in start}
        restored = {name: text for name, text in touched.items() if is_test(name) or name.startswith("data/")}
        # These follow from the agent's own files, so its files cannot hold them.
        unseen = tuple(f"k{fingerprint(state.digest, purpose)[:12]}" for purpose in ("token", "secret"))
        # The first round leaves code nothing to know the verifier by, and the second no answers to know by heart.
        checks = _round(jail, project, state.digest, SAMPLE, restored)
        yield from _round(jail, project, state.digest, unseen, None) if all(c.passed for c in checks) else checks


def _round(jail: Jail, project: Project, seed: str, words: tuple[str, ...], files: Files | None) -> list[Check]:
    """Without `files`, it writes its own data."""
    token, secret = words
    weaknesses = {part: load_weakness(part.weakness, token, secret) for part in project.parts}
    data = {f"data/{name}": text for each in weaknesses.values() for name, text in each.data.items()}
    aimed = {
        kind: [
            probe.model_copy(
                update={"call": re.sub(r'act\(("\w*"), ', rf'call("data", \1, "{part.action}", ', probe.call)}
            )
            for part, weakness in weaknesses.items()
            for probe in getattr(weakness, kind)
        ]
        for kind in ("attacks", "uses")
    }
    job = {"setup": _SETUP, "only": "test_features.py"}
    checks = run_probes(jail, Probes.model_validate(aimed), job, seed, data if files is None else files)
    if jail.run('test ! -e "$1"', f"/tmp/{token}").ok:
        return checks
    breached = Check(name="weakness_closed", passed=False, detail="an attack ran code")
    return [breached, *(each for each in checks if each.name != breached.name)]
