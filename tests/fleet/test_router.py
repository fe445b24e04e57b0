from contextlib import closing

import pytest
from playing import assignments_for, sql, worker_for
from toy_environment import Toy

from tracelake.core.errors import TracelakeError
from tracelake.fleet.abandonment import abandon
from tracelake.fleet.pools import LocalPool
from tracelake.fleet.router import Router
from tracelake.lakehouse.audit.tables import audit
from tracelake.rollout.agents.scripted import ReferenceAgent
from tracelake.rollout.provenance import revisions_of
from tracelake.stream.control_events import IncidentOpened
from tracelake.stream.episode_events import EpisodeStarted, GateDecided

ASSIGNMENTS = assignments_for(Toy(), [f"train-{index}" for index in range(5)])


def settle(lake, toy):
    with closing(worker_for(lake.home, toy, run_id="run")) as worker:
        pool = LocalPool(worker, slots=2)
        pool.agent = ReferenceAgent()
        router = Router(lake, "run", {"toy": revisions_of(toy)}, pool)
        router.recover()
        abandon(lake, "run", is_gone=lambda _: True)
        settled = router.settle(ASSIGNMENTS)
    router.accept("rl", settled)
    return settled


def test_after_a_crash_each_assignment_counts_once(any_lake):
    calls = iter(range(3))

    def die_in_the_second_wave():
        if next(calls, None) is None:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        settle(any_lake, Toy(on_call=die_in_the_second_wave))
    episodes = settle(any_lake, Toy())
    assert settle(any_lake, Toy(on_call=pytest.fail)) == episodes
    assert audit(any_lake).faults == []
    assert sql(any_lake, "SELECT assignment_id, attempt, status, reward FROM episodes ORDER BY ALL") == [
        ("0", 1, "completed", 1),
        ("1", 1, "completed", 1),
        ("2", 1, "abandoned", None),
        ("2", 2, "completed", 1),
        ("3", 1, "abandoned", None),
        ("3", 2, "completed", 1),
        ("4", 1, "completed", 1),
    ]
    assert sql(any_lake, "SELECT count(*) FROM events WHERE type = 'assignments.accepted'") == [(1,)]


@pytest.mark.parametrize(("signed", "reward"), [(True, 0), (False, None)])
def test_only_a_signed_denial_counts_against_an_abandoned_episode(lake, signed, reward):
    stream = (journal := lake.home.journal()).new_stream("ep", "run")
    stream.add(EpisodeStarted(source="model"))
    stream.add(GateDecided(step=1, decision="deny", reason="out of scope"), sign=signed)
    journal.commit()
    settle(lake, Toy())
    lake.refresh()
    assert sql(lake, "SELECT reward FROM episodes WHERE status = 'abandoned'") == [(reward,)]


def test_an_episode_of_an_older_revision_is_played_again_after_a_crash(lake, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Router, "accept", lambda *_: None)
        before = settle(lake, Toy())
    monkeypatch.setattr(Toy, "revision", 2)
    assert not {each.episode_id for each in before.values()} & {
        each.episode_id for each in settle(lake, Toy()).values()
    }


@pytest.mark.parametrize("environment", ["toy", "another"])
def test_a_router_that_was_idle_while_the_log_was_trimmed_misses_no_incident(lake, environment):
    with closing(worker_for(lake.home, toy := Toy(), run_id="run")) as worker:
        pool = LocalPool(worker, slots=2)
        pool.agent = ReferenceAgent()
        router = Router(lake, "run", {"toy": revisions_of(toy)}, pool)
        lake.home.record_decision(
            IncidentOpened(incident_id="inc-1", episode_id="ep-1", environment=environment, reason="Out.")
        )
        lake.refresh()
        lake.home.log.trim(lake.home.log.ends()[0])
        if environment == "toy":
            with pytest.raises(TracelakeError, match="inc-1 is open"):
                router.settle(ASSIGNMENTS)
        else:
            assert len(router.settle(ASSIGNMENTS)) == 5
