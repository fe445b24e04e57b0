import json

import pytest
from commands import as_json
from playing import REPORT, SOLVE, play, play_all, sql
from running import from_folder, run
from toy_environment import Toy, ToyVerifier

from tracelake.lakehouse.audit.tables import audit
from tracelake.replay.corrections.rescoring import plan_rescoring, record_rescoring
from tracelake.replay.reexecution import replay
from tracelake.replay.sources import Sources
from tracelake.sandbox.environment import Verdict
from tracelake.sandbox.registry import load_environment
from tracelake.sandbox.tools import call


def planned(lake, evidence=None):
    return plan_rescoring(lake, "true", Sources(lake), evidence)


def credit_everything(patch):
    patch.setattr(ToyVerifier, "verify", lambda *_: Verdict(task_score=1, evidence_score=1, expected_outcome="fixed"))


@pytest.mark.parametrize("name", ["access-policy", "service-config"])
def test_an_unchanged_verifier_changes_nothing(lake, name):
    environment = load_environment(name)
    play_all(lake, None, environment, tasks=environment.task_ids("test")[:3])
    assert (planned(lake).examined, planned(lake).scores) == (3, [])


def test_new_scores_are_new_events_and_the_old_ones_stay(lake, monkeypatch):
    with monkeypatch.context() as patch:
        credit_everything(patch)
        scripts = (
            [SOLVE, REPORT],
            [REPORT],
            [SOLVE, call("sneak", path="etc/x")],
            [call("put", path="etc/x", text=""), SOLVE],
        )
        ids = [play(lake, script).id for script in scripts]
        play(lake, [call("crash")])
    plan = planned(lake)
    assert ([each["episode_id"] for each in plan.changed_episodes], plan.skipped.total()) == (ids[1:3], 1)
    record_rescoring(lake, plan, "too lenient")
    assert planned(lake).scores == []
    current = "SELECT reward, authorized FROM episodes WHERE status <> 'failed' ORDER BY episode_id"
    assert sql(lake, current) == [(1, True), (0, True), (0, False), (0, False)]
    history = f"SELECT rescoring, reward, reason FROM scores WHERE episode_id = '{ids[1]}' ORDER BY 1"
    assert sql(lake, history) == [(0, 1, None), (1, 0, "too lenient")]
    assert replay(lake, ids, Sources(lake), print).same == 4
    credit_everything(monkeypatch)
    record_rescoring(lake, planned(lake), "back again")
    assert sql(lake, current) == [(1, True), (1, True), (1, True), (0, False)]
    assert audit(lake).faults == []


def test_a_corrected_reward_and_a_verifier_that_fails(lake, monkeypatch):
    play(lake, [SOLVE])
    record_rescoring(lake, planned(lake, evidence=0.5), "evidence matters more")
    assert (sql(lake, "SELECT reward FROM episodes"), planned(lake).scores) == ([(0.5,)], [])
    monkeypatch.setattr(ToyVerifier, "verify", lambda *_: 1 / 0)
    assert "the verifier failed" in next(iter(planned(lake).skipped))
    monkeypatch.setattr(
        Toy, "task", lambda self, name, task=Toy.task: task(self, name).model_copy(update={"artifact": {}})
    )
    assert planned(lake).skipped == {"its task now starts from other files": 1}


def test_the_command_shows_changed_evaluations_and_records_only_with_yes(lake, toy_model, monkeypatch):
    with monkeypatch.context() as patch:
        credit_everything(patch)
        run(lake, *from_folder(toy_model), "stages=evaluation", "evaluation.temperature=1", "evaluation.tasks=16")
    command, events = (
        ["rescore", "--where", "split = 'test'", "--reason", "too lenient"],
        sql(lake, "SELECT count(*) FROM events"),
    )
    [shown] = as_json(lake.home.path, *command)["changed_evaluations"]
    assert sql(lake, "SELECT count(*) FROM events") == events
    assert as_json(lake.home.path, *command, "--yes")["recorded"]
    [(rate,)] = sql(lake, "SELECT avg(success::INT) FROM episodes")
    assert shown["success_rate"] == [1, rate] and 0 < rate < 1
    assert sql(lake, "SELECT success_rate, rescoring FROM evaluations") == [(rate, 1)]
    report = json.loads((lake.home.path / "runs/toy/report.json").read_text())
    assert (report["claim"]["results"][0]["success_rate"], report["checks"]["reward_hacking"]["status"]) == (
        rate,
        "failed",
    )
