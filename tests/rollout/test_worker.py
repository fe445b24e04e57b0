import threading
from contextlib import closing

import pytest
from playing import assignments_for, logged, play, worker_for
from toy_environment import Toy

from tracelake.core.errors import TracelakeError
from tracelake.rollout.agents.scripted import ReferenceAgent


def test_a_slow_tool_holds_up_no_other_episode_and_free_slots_can_be_refilled(lake):
    first, released = threading.Lock(), threading.Event()
    toy = Toy(on_call=lambda: first.acquire(blocking=False) and released.wait(60))
    toy.threaded, toy.threads = True, 4
    agent, assignments, ended = ReferenceAgent(), assignments_for(toy, [f"train-{n}" for n in range(6)]), {}
    with closing(worker_for(lake.home, toy)) as worker:
        for wave, goal in ((assignments[:3], 2), (assignments[3:], 5)):
            worker.start(agent, wave)
            while len(ended) < goal:
                ended |= worker.step(agent)
        assert worker.playing == 1
        released.set()
        while worker.playing:
            ended |= worker.step(agent)
    assert (len(ended), toy.teardowns) == (6, 6)


def test_a_key_that_cannot_sign_scopes_plays_nothing(lake):
    trust = lake.home.path / "trust.toml"
    trust.write_text(trust.read_text().replace(', "scope"', ""))
    lake.home.reload()
    with pytest.raises(TracelakeError, match="key as a scope"):
        play(lake)
    assert not logged(lake.home.log)
