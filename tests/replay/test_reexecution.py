import secrets
from datetime import UTC, datetime, timedelta

import pytest
from commands import as_json, tracelake, wait_for
from jailed_toy import JailedToy
from playing import REPORT, SOLVE, play, play_all, sql
from toy_environment import Toy, ToySession, ToyVerifier

from tracelake.replay.reexecution import replay
from tracelake.replay.sources import Sources
from tracelake.sandbox.environment import Verdict
from tracelake.sandbox.registry import load_environment
from tracelake.sandbox.scope import Scope, SignedScope
from tracelake.sandbox.tools import call, tool
from tracelake.sandbox.workspace import JailSession


def replayed(lake, environment=None):
    environment = environment or Toy()
    return replay(lake, lake.matching("true"), Sources(lake, {environment.name: environment}), print)


@pytest.mark.parametrize("name", ["access-policy", "service-config", "repo-remediation", "repo-advisories"])
def test_reference_episodes_of_every_environment_replay_and_a_planted_change_is_found(lake, monkeypatch, name):
    environment = load_environment(name)
    play_all(lake, None, environment, tasks=environment.task_ids("test")[:3])
    events = sql(lake, "SELECT count(*) FROM events")
    report = replayed(lake, environment)
    assert (report.same, report.differences, report.external_calls) == (3, [], 0)
    lake.refresh()
    assert sql(lake, "SELECT count(*) FROM events") == events
    verify = environment.verifier.verify
    monkeypatch.setattr(
        environment.verifier, "verify", lambda *given: verify(*given).model_copy(update={"task_score": 0.5})
    )
    differences = replayed(lake, environment).differences
    assert [each.place for each in differences] == ["the score"] * 3
    assert "-task_score: 1.0\n" in differences[0].diff


def test_the_first_step_that_differs_is_shown_as_a_diff_with_the_versions_that_changed(lake):
    class Stricter(ToyVerifier):
        pass

    play(lake, [SOLVE, call("look"), call("look"), REPORT], Toy(planted=b"one\ntwo"))
    changed = Toy(planted=b"one\nthree")
    changed.verifier = Stricter()
    [difference] = replayed(lake, changed).differences
    assert (difference.place, [*difference.changed_versions]) == ("step 2, the observation", ["verifier"])
    assert difference.diff.endswith(" one\n-two\n+three")


def test_only_what_is_declared_volatile_may_differ(lake):
    play(lake, [call("look"), REPORT], Toy(planted=b"took 12 ms"))
    for planted, volatile, same in (
        (b"took 7 ms", (), 0),
        (b"took 7 ms", (r"\d+ ms",), 1),
        (b"lost 7 ms", (r"\d+ ms",), 0),
    ):
        toy = Toy(planted=planted)
        toy.volatile = volatile
        assert replayed(lake, toy).same == same


def test_a_score_is_never_volatile_and_a_task_that_is_gone_is_a_difference(lake, monkeypatch):
    play(lake)
    monkeypatch.setattr(Toy, "volatile", (r"\d+\.\d+",))
    monkeypatch.setattr(ToyVerifier, "verify", lambda *_: Verdict(task_score=1, evidence_score=0.5))
    assert [each.place for each in replayed(lake).differences] == ["the score"]
    monkeypatch.setattr(Toy, "task", lambda *_: {}["gone"])
    assert [each.diff for each in replayed(lake).differences] == ["toy no longer has the task"]


def test_a_change_that_shows_only_in_the_final_state_is_found(lake, monkeypatch):
    play(lake)
    monkeypatch.setattr(ToySession, "snapshot", lambda _: b'{"work/answer": "done", "work/more": ""}')
    assert [each.place for each in replayed(lake).differences] == ["the final state"]


def test_scopes_and_approvals_are_judged_as_of_the_recorded_time(lake):
    expiry = datetime.now(UTC) + timedelta(seconds=2)
    scope = SignedScope.issue(Scope(write=("work/*",), approve_writes=("work/*",)), expiry, lake.home.key)
    slow = Toy(on_call=lambda: wait_for(lambda: datetime.now(UTC) > expiry))
    play(lake, [SOLVE, SOLVE], slow, scope=scope, approver=lambda _: True)
    assert sql(lake, "SELECT decision FROM steps ORDER BY step") == [("allow",), ("deny",)]
    assert replayed(lake).same == 1


@pytest.mark.parametrize("base", [JailSession, ToySession])
def test_a_host_side_tool_is_never_run_again(lake, base):
    tickets = []

    class WithTickets(base):
        @tool()
        def open_ticket(self) -> str:
            """Open a ticket."""
            tickets.append(secrets.token_hex())
            return tickets[-1]

    environment = JailedToy() if base is JailSession else Toy()
    environment.session_type = WithTickets
    if base is ToySession:
        environment.reset = lambda _: WithTickets(environment)
    play(lake, [call("open_ticket"), REPORT], environment)
    report = replayed(lake, environment)
    assert (report.same, report.external_calls, len(tickets)) == (1, 1, 1)


def test_the_command_exits_1_on_a_difference_and_when_it_could_replay_nothing(lake, monkeypatch):
    good, crashed = play(lake), play(lake, [call("crash")])
    with monkeypatch.context() as patch:
        patch.setattr(ToyVerifier, "verify", lambda *_: Verdict(task_score=0, evidence_score=0))
        bad = play(lake)
    home = lake.home.path
    assert as_json(home, "replay", good.id, crashed.id)["skipped"] == {"its infrastructure failed": 1}
    assert f"{bad.id} differs first at the score" in tracelake(home, "replay", "--where", "true", exits=1).stdout
    tracelake(home, "replay", crashed.id, exits=1)
