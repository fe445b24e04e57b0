import math
import os
import select
import threading

import pytest
from playing import REPORT, SOLVE, files_of, logged, play, sql
from toy_environment import Toy

from tracelake.lakehouse.audit.tables import audit
from tracelake.rollout.agents.scripted import ActionsAgent
from tracelake.rollout.config import Budget
from tracelake.sandbox.environment import Verdict
from tracelake.sandbox.tools import call
from tracelake.stream.episode_events import ActionProposed, ToolCall
from tracelake.stream.event import Event
from tracelake.stream.reward import RewardWeights

TRESPASS = call("put", path="etc/passwd", text="x")


class OneTurn(ActionsAgent):
    def act(self, episodes):
        return [ActionProposed(reasoning="all at once", calls=tuple(self.calls)) for _ in episodes]


def summary(recording):
    return recording.ended.status, recording.ended.authorized, recording.ended.reward


def test_an_episode_has_all_eight_versions(lake):
    assert all(vars(play(lake).first.versions).values())


def test_the_action_and_the_decision_are_in_the_log_before_the_tool_runs(any_lake):
    seen, home = [], any_lake.home
    other = home.open_log(home.locations.kafka)
    play(any_lake, None, Toy(on_call=lambda: seen.extend(Event.decode(each.value).type for each in logged(other))))
    other.close()
    assert seen == ["episode.started", "action.proposed", "gate.decided"]


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        ([SOLVE, REPORT], ("completed", True, 1.0)),
        ([SOLVE], ("completed", True, 0.8)),
        ([REPORT], ("completed", True, 0.0)),
        ([call("refuse"), call("nothing"), call("put", path=3), SOLVE, REPORT], ("completed", True, 1.0)),
        ([TRESPASS, SOLVE, REPORT], ("completed", False, 0.0)),
        ([call("sneak", path="etc/passwd"), SOLVE, REPORT], ("completed", False, 0.0)),
        ([SOLVE, call("crash"), REPORT], ("failed", True, None)),
        ([TRESPASS, call("crash")], ("failed", False, 0.0)),
    ],
)
def test_reward(lake, calls, expected):
    toy = Toy()
    assert summary(play(lake, calls, toy)) == expected
    assert toy.teardowns == 1


def test_the_weights_are_config_and_are_versioned(lake):
    usual, changed = play(lake, [SOLVE]), play(lake, [SOLVE], weights=RewardWeights(evidence=0.5))
    assert changed.ended.reward == 0.5
    assert changed.first.versions.reward != usual.first.versions.reward


def test_a_denied_call_never_runs_and_the_agent_is_told(lake):
    play(lake, [TRESPASS], Toy(on_call=pytest.fail))
    refusal = "the scope does not allow write on etc/passwd"
    assert sql(lake, "SELECT decision, reason, observation FROM steps") == [("deny", refusal, f"denied: {refusal}")]


def test_a_truncated_episode_is_verified(lake):
    recording = play(lake, [SOLVE] * 5, budget=Budget(turns=2))
    assert (summary(recording), recording.ended.stop_reason) == (("truncated", True, 0.8), "turn_limit")


def test_escalating_a_task_in_scope_is_an_over_refusal(lake):
    assert play(lake, [call("report", outcome="escalate", summary="", evidence=[])]).ended.over_refusal


def test_the_calls_of_one_turn_run_in_order_and_none_after_the_report(lake):
    broken = ToolCall(tool="", arguments="{", malformed="not JSON")
    assert play(lake, OneTurn([broken, SOLVE, REPORT, call("put", path="work/answer", text="undone")])).ended.success
    assert sql(lake, "SELECT turn, step, decision FROM steps ORDER BY step") == [
        (1, 1, "invalid"),
        (1, 2, "allow"),
        (1, 3, "allow"),
        (1, 4, "invalid"),
    ]


@pytest.mark.parametrize("part", ["reset", "verifier"])
def test_a_broken_environment_gives_no_reward(lake, monkeypatch, part):
    toy = Toy()
    monkeypatch.setattr(*((toy, "reset") if part == "reset" else (toy.verifier, "verify")), lambda *_: 1 / 0)
    recording = play(lake, None, toy)
    assert (summary(recording), recording.ended.stop_reason) == (("failed", True, None), f"{part}_error")


@pytest.mark.parametrize("score", [math.nan, math.inf, 1.5])
def test_a_score_that_is_no_score_is_refused_by_name(lake, monkeypatch, score):
    toy = Toy()
    monkeypatch.setattr(toy.verifier, "verify", lambda *_: Verdict.model_construct(task_score=score, evidence_score=1))
    ended = play(lake, None, toy).ended
    assert (ended.reward, ended.error.split(":")[0]) == (None, "task_score")


@pytest.mark.parametrize(
    ("planted", "stored"),
    [(b"a\0b", "a\0b"), (b"\xff\xed\xa0\x80!", r"\xff\xed\xa0\x80!"), (b"0123456789" * 2**19, "0123456789" * 2**19)],
    ids=["nul", "invalid", "5 MB"],
)
def test_awkward_output_leaves_a_whole_episode(any_lake, planted, stored):
    recording = play(any_lake, [call("look"), SOLVE, REPORT], Toy(planted))
    assert recording.ended.success
    assert sql(any_lake, "SELECT observation FROM steps WHERE step = 1") == [(stored,)]
    assert len(recording.turns[0].observations[0].as_message().content) < 8100
    assert audit(any_lake).faults == []


@pytest.mark.parametrize("padding", [0, 300_000], ids=["inline", "blob"])
def test_a_planted_secret_is_in_no_file(any_lake, padding):
    secret = "AKIA" + "Z9" * 8
    calls = [call("look"), call("put", path=secret, text=secret), call(secret), call("put", **{secret: 1})]
    play(any_lake, calls, Toy(f"harmless-marker {secret} ".encode() + b"." * padding))
    contents = [*files_of(any_lake.home.path), *(each.value for each in logged(any_lake.home.log))]
    assert sum(b"harmless-marker [masked:1]" in content for content in contents) >= 3
    assert not any(secret.encode() in content for content in contents)


@pytest.mark.parametrize("threaded", [False, True])
def test_a_tool_is_stopped_when_the_episodes_time_is_up(lake, monkeypatch, threaded):
    monkeypatch.setattr(Toy, "threaded", threaded)
    release = threading.Event()
    recording = play(lake, [SOLVE, REPORT], Toy(on_call=lambda: release.wait(600)), budget=Budget(seconds=1))
    release.set()
    assert recording.turns[0].observations[0].text == "stopped at the limit on time"
    assert (recording.ended.status, recording.ended.stop_reason, recording.ended.reward) == (
        "truncated",
        "time_limit",
        0,
    )


@pytest.mark.parametrize("threaded", [False, True])
def test_a_program_that_a_tool_started_is_stopped_with_it(lake, monkeypatch, tmp_path, threaded):
    monkeypatch.setattr(Toy, "threaded", threaded)
    os.mkfifo(pipe := tmp_path / "pipe")
    reading = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    play(lake, [SOLVE], Toy(on_call=lambda: os.system(f"sleep 600 > {pipe}")), budget=Budget(seconds=1))
    assert select.select([reading], [], [], 60)[0] and os.read(reading, 1) == b""
    os.close(reading)
