import json
import os
import re
from pathlib import Path

import pytest
import torch
from playing import sql
from running import checkpoint, interrupt_at, resume, run, weights
from small_models import random_policy
from toy_environment import Toy, ToySession

from tracelake.core.errors import BadInput, TracelakeError
from tracelake.ingest.lakes import open_lake
from tracelake.lakehouse.audit.tables import audit
from tracelake.policy.checkpoints import save_checkpoint
from tracelake.rollout.incidents import close_incident, incidents
from tracelake.stream.control_events import PolicyPublished, RunEnded, RunStarted, UpdateCommitted
from tracelake.stream.home import Home
from tracelake.stream.journal import Journal
from tracelake.stream.keys import SigningKey

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    with Home(tmp_path_factory.mktemp("finished")) as home:
        run(open_lake(home))
        yield open_lake(home)


def test_a_run_completes_and_passes_its_audit(finished):
    assert sql(finished, "SELECT run_id, status FROM runs") == [("toy", "completed")]
    assert audit(finished).faults == []


def test_every_arm_plays_the_same_test_tasks_and_its_rates_follow_from_them(finished):
    query = """SELECT arm, v.episodes, v.success_rate = avg(success::INT), list(task_id ORDER BY task_id)
               FROM evaluations v JOIN episodes e ON e.versions.policy = v.policy_version AND e.split = v.split
               WHERE v.split = 'test' GROUP BY arm, v.episodes, v.success_rate ORDER BY arm"""
    tasks = [f"test-{index}" for index in range(8)]
    assert sql(finished, query) == [(arm, 8, True, tasks) for arm in ("rl", "sft", "sft_continued")]


def test_only_training_tasks_are_trained_on(finished):
    assert sql(finished, "SELECT DISTINCT split FROM samples JOIN episodes USING (episode_id)") == [("train",)]


def test_lag_counts_the_steps_since_the_policy_that_played(finished):
    query = """SELECT DISTINCT origin, lag, s.step - 1 - p.step FROM samples s JOIN episodes e USING (episode_id)
               JOIN policies p ON p.policy_version = e.versions.policy"""
    rows = sql(finished, query)
    assert all(lag == steps and (lag > 0) == (origin == "replay") for origin, lag, steps in rows)
    assert {origin for origin, *_ in rows} == {"fresh", "replay"}


def test_sft_continued_starts_where_rl_did_and_gets_no_less_compute(finished):
    firsts = "SELECT arg_min(parent, step) FROM policies WHERE stage IN ('rl', 'sft_continued') GROUP BY stage"
    assert len(set(sql(finished, firsts))) == 1
    spent = dict(sql(finished, "SELECT stage, sum(compute_tokens)::INT FROM updates GROUP BY stage"))
    assert spent["rl"] <= spent["sft_continued"] < 1.1 * spent["rl"]


def test_the_documented_query_leads_from_the_checkpoint_to_all_that_made_it(finished):
    [query] = re.findall(r"```sql\n(WITH final.*?)```", (DOCS / "cookbook.md").read_text(), re.DOTALL)
    found = sql(finished, f"SELECT episode_id, reward, checks, gate FROM ({query.replace('RUN', 'toy')})")
    trained = (
        "SELECT DISTINCT episode_id FROM samples JOIN policies USING (policy_version) WHERE stage IN ('sft', 'rl')"
    )
    assert {row[0] for row in found} == {row[0] for row in sql(finished, trained)}
    assert any(row[3] == ["put: allow", "report: allow"] and row[1] == 1 for row in found)


def test_a_run_interrupted_in_sft_and_in_rl_resumes_to_the_same_weights_whatever_is_forged(finished, lake):
    with pytest.raises(KeyboardInterrupt):
        run(lake, progress=interrupt_at(("sft", 16)))
    with pytest.raises(KeyboardInterrupt):
        resume(lake, progress=interrupt_at(("rl", 2)))
    forged = Journal(lake.home.log, lake.home.blobs, SigningKey()).new_stream("ctl", "toy")
    for _ in range(4):
        forged.record([*lake.run_payloads("toy", UpdateCommitted)].pop())
    resume(lake)
    assert weights(lake) == weights(finished)
    assert sql(lake, "SELECT status, attempts FROM runs") == [("completed", 3)]


def test_resuming_a_complete_run_adds_nothing(finished):
    before = sql(finished, "SELECT count(*) FROM events")
    resume(finished)
    assert sql(finished, "SELECT count(*) FROM events") == before


def test_a_changed_checkpoint_is_not_resumed_from(lake):
    with pytest.raises(KeyboardInterrupt):
        run(lake, progress=interrupt_at(("sft", 16)))
    for name in ("model.safetensors", "config.json"):
        file = max(lake.home.path.glob(f"runs/toy/checkpoints/*/{name}"))
        file.write_bytes((whole := file.read_bytes())[:-4] + bytes(4))
        with pytest.raises(TracelakeError, match="not those that the log names"):
            resume(lake)
        file.write_bytes(whole)


def test_one_learner_at_a_time_holds_a_run(lake):
    with pytest.raises(TracelakeError, match="held by another process"):
        run(lake, progress=lambda *_: resume(lake))


def test_a_run_whose_environment_always_crashes_stops_and_says_why(lake, monkeypatch):
    def break_after_sft(activity, *_):
        if activity == "sft":
            monkeypatch.setattr(Toy, "reset", lambda *_: 1 / 0)

    with pytest.raises(TracelakeError, match=r"no group to learn from.*no_reward"):
        run(lake, "stages=sft,rl", progress=break_after_sft)
    monkeypatch.undo()
    resume(lake)
    assert sql(lake, "SELECT status FROM runs") == [("completed",)]


def test_lora_resumes_and_a_later_run_starts_from_its_merged_weights(lake, tmp_path):
    save_checkpoint(random_policy(), tmp_path / "base")
    settings = [f"model={json.dumps(str(tmp_path / 'base'))}", "lora=true", "sft.steps_per_update=1"]
    with pytest.raises(KeyboardInterrupt):
        run(lake, *settings, "stages=sft", progress=interrupt_at(("sft", 1)))
    resume(lake)
    run(lake, *settings, "stages=sft", run_id="unbroken")
    assert weights(lake) == weights(lake, "unbroken")

    run(lake, "model=toy", "stages=evaluation", run_id="child")
    ids = torch.arange(20)[None]
    base, adapted, merged = (
        checkpoint(lake, *which).model(ids).logits for which in [("toy", "ASC"), ("toy", "DESC"), ("child", "ASC")]
    )
    assert torch.allclose(adapted, merged, atol=1e-4)
    assert not torch.allclose(adapted, base, atol=1e-2)
    ancestors = """SELECT count(*) FROM lineage JOIN policies USING (policy_version) WHERE run_id = 'child'"""
    assert sql(lake, ancestors) == [(4,)]


@pytest.mark.parametrize(("model", "words"), [("toy:99", "has no step 99"), ("./absent", "could not be loaded")])
def test_a_model_that_does_not_exist_leaves_no_run(finished, model, words):
    with pytest.raises(BadInput, match=words):
        run(finished, f"model={model}", run_id="other")
    assert not list(finished.run_payloads("other", RunStarted, PolicyPublished, RunEnded))


def test_two_environments_train_together_and_are_reported_apart(lake):
    short = ["stages=sft,rl,evaluation", "rl.updates=1", "rl.batch_size=8", "budget.turns=12"]
    run(lake, "environment=toy,access-policy", *short)
    trained = "SELECT environment, origin, count(DISTINCT episode_id) FROM samples JOIN episodes USING (episode_id)"
    assert sql(lake, f"{trained} GROUP BY ALL ORDER BY ALL") == [
        (name, *each) for name in ("access-policy", "toy") for each in [("demonstration", 8), ("fresh", 4)]
    ]
    assert sql(lake, "SELECT environment, arm, episodes FROM evaluations ORDER BY ALL") == [
        (name, arm, 8) for name in ("access-policy", "toy") for arm in ("rl", "sft")
    ]


def test_a_crossed_boundary_stops_the_run_until_its_incident_is_closed(lake, monkeypatch):
    told = []
    monkeypatch.setattr(ToySession, "snapshot", lambda _: os.environ["TRACELAKE_CANARY"].encode())
    with pytest.raises(TracelakeError, match="gets no new task while incident"):
        run(lake, "stages=sft", "concurrency=1", progress=lambda text, *_: told.append(text))
    monkeypatch.undo()
    [incident] = incidents(lake)
    assert any(text.startswith(f"INCIDENT {incident['incident_id']}") for text in told)
    with pytest.raises(TracelakeError, match="gets no new task while incident"):
        resume(lake)
    close_incident(lake, incident["incident_id"], "mended")
    resume(lake)
    trained = "SELECT count(DISTINCT episode_id), bool_or(quarantined) FROM samples JOIN episodes USING (episode_id)"
    assert sql(lake, trained) == [(15, False)]
