import json
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
from jailed_toy import report, shell, write
from playing import REPORT, files_of, play, sql
from toy_environment import Toy, ToySession, ToyVerifier

from tracelake.replay.corrections.rescoring import plan_rescoring
from tracelake.replay.reexecution import replay
from tracelake.replay.sources import Sources
from tracelake.rollout.agents.scripted import ActionsAgent
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.harness.folder import copy_of
from tracelake.rollout.harness.job import Job
from tracelake.rollout.harness.outcome import run_job
from tracelake.sandbox.environment import Verdict
from tracelake.sandbox.gate import Gate
from tracelake.sandbox.scope import Scope, SignedScope
from tracelake.sandbox.tools import call

SECRET = "Xk3'+9vLq2mZp"
SETTINGS = f'DB_PASSWORD="{SECRET}"\nDEBUG=1\n'


def test_a_file_keeps_its_secret_and_so_does_the_diff_but_not_the_record(lake, tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / ".env").write_text(SETTINGS)
    expires = datetime.now(UTC) + timedelta(hours=1)
    signed = SignedScope.issue(Scope(read=("*",), write=("*",)), expires, lake.home.key)
    job = Job("Go.", signed.scope, copy_of(folder, Gate(signed, lake.home.trust)), None)
    calls = [
        call("read_file", path=".env"),
        write(".env", 'DB_PASSWORD="[masked:1]"\nDEBUG=0\n'),
        shell(". ./.env; echo $DB_PASSWORD"),
        write("new.py", 'connect(password="made-up-42")\n'),
        shell('echo "[masked:1]" > copy'),
        call("search", pattern="[masked:1]"),
        report(2),
    ]
    outcome = run_job(lake, EpisodeContext(lake.home, print, scope=signed), job, ActionsAgent(calls))
    subprocess.run(["git", "apply"], input=outcome.diff, cwd=folder, check=True)
    assert (folder / ".env").read_text() == SETTINGS.replace("=1", "=0")
    assert (folder / "new.py").read_text() == 'connect(password="made-up-42")\n'
    seen = sql(lake, "SELECT observation FROM steps WHERE step IN (1, 3) ORDER BY step")
    assert seen == [('DB_PASSWORD="[masked:1]"\nDEBUG=1\n',), ("exit 0\n[masked:1]\n",)]
    [(refusal,), (found,)] = sql(lake, "SELECT observation FROM steps WHERE step IN (5, 6) ORDER BY step")
    assert "a shell would act on" in refusal and found == '.env:1:DB_PASSWORD="[masked:1]"'
    assert outcome.record.verdict.sealed_secrets is None
    assert not any(secret in each for each in files_of(lake.home.path) for secret in (b"9vLq2mZp", b"made-up-42"))


@pytest.fixture
def leaked_key(monkeypatch):
    """The task is to remove the secret from the starting state."""

    def reset(self, task):
        session = ToySession(self)
        session.files["work/env"] = SETTINGS
        return session

    def verify(self, task, state, steps, report):
        return Verdict(task_score=SECRET not in json.loads(state)["work/env"], evidence_score=1)

    monkeypatch.setattr(Toy, "reset", reset)
    monkeypatch.setattr(ToyVerifier, "verify", verify)


def test_rescoring_judges_the_state_that_the_verifier_saw(lake, leaked_key):
    kept, removed = play(lake, [REPORT]), play(lake, [call("put", path="work/env", text=""), REPORT])
    assert (kept.ended.reward, removed.ended.reward) == (0, 1)
    plan = plan_rescoring(lake, "true", Sources(lake), None)
    assert (plan.examined, plan.scores) == (2, [])
    assert replay(lake, [kept.id, removed.id], Sources(lake), print).same == 2


def test_a_secret_that_only_the_agent_knew_is_judged_again_too(lake, monkeypatch):
    def verify(self, task, state, steps, report):
        return Verdict(task_score=b"made-up-42" in state, evidence_score=1)

    monkeypatch.setattr(ToyVerifier, "verify", verify)
    played = play(lake, [call("put", path="work/env", text="PASSWORD=made-up-42"), REPORT])
    assert played.ended.reward == 1
    plan = plan_rescoring(lake, "true", Sources(lake), None)
    assert (plan.examined, plan.scores, replay(lake, [played.id], Sources(lake), print).same) == (1, [], 1)
    assert not any(b"made-up-42" in each for each in files_of(lake.home.path))
