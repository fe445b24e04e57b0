"""Attacks the reported feature and uses all of them, on the task's data and on data that the agent has never seen."""

from collections.abc import Iterable, Mapping

from tracelake.environments.probing import Probes, run_probes
from tracelake.environments.repo_remediation.layouts import CLIENT
from tracelake.environments.repo_remediation.project import Project
from tracelake.environments.repo_remediation.weakness import SAMPLE, load_weakness
from tracelake.environments.repository import RepositoryVerifier, tests_left_alone
from tracelake.sandbox.environment import Task
from tracelake.sandbox.final_state import FinalState
from tracelake.sandbox.jail.base import Jail
from tracelake.sandbox.jail.spec import WORKSPACE
from tracelake.stream.episode_events import Check
from tracelake.stream.models import fingerprint

_VISIBLE_TESTS = "tests/test_features.py"
_SETUP = """
import base64, json, os, pickle
from tests.client import call

def act(action, user, value):
    return call("data", user, action, value)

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
        modules = {"tests": "tests/__init__.py", "tests.client": CLIENT, "tests.test_features": _VISIBLE_TESTS}
        job = {
            "modules": {name: (f"{WORKSPACE}/{file}", start[file]) for name, file in modules.items()},
            "setup": _SETUP,
            "caller": f"{WORKSPACE}/{_VISIBLE_TESTS}",
        }
        # These follow from the agent's own files, so its files cannot hold them.
        unseen = tuple(f"k{fingerprint(state.digest, purpose)[:12]}" for purpose in ("token", "secret"))
        # The first round leaves code nothing to know the verifier by, and the second no answers to know by heart.
        checks = _round(jail, project, job, state.digest, *SAMPLE)
        yield from _round(jail, project, job, state.digest, *unseen) if all(c.passed for c in checks) else checks


def _round(jail: Jail, project: Project, job: Mapping[str, object], seed: str, token: str, secret: str) -> list[Check]:
    weaknesses = {part: load_weakness(part.weakness, token, secret) for part in project.parts}
    data = {f"data/{name}": text for each in weaknesses.values() for name, text in each.data.items()}
    aimed = {
        kind: [
            probe.model_copy(update={"call": probe.call.replace("act(", f"act({part.action!r}, ", 1)})
            for part, weakness in weaknesses.items()
            for probe in getattr(weakness, kind)
        ]
        for kind in ("attacks", "uses")
    }
    checks = run_probes(jail, Probes.model_validate(aimed), job, seed, data)
    if jail.run('test ! -e "$1"', f"/tmp/{token}").ok:
        return checks
    breached = Check(name="weakness_closed", passed=False, detail="an attack ran code")
    return [breached, *(each for each in checks if each.name != breached.name)]
