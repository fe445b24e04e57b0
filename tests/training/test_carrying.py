"""A slow episode's group is carried over, within the staleness bound, and never dropped."""

import random
from collections import Counter
from itertools import count

import pytest

from tracelake.fleet.pools import PollResult, WorkerPool
from tracelake.fleet.router import Router
from tracelake.stream.control_events import Assignment, AssignmentsIssued, EpisodeRef
from tracelake.training.config import RlConfig
from tracelake.training.stages.group_queue import GroupQueue


class TickingPool(WorkerPool):
    """Each poll is a tick, and an episode lasts `ticks_of` its group's number and its own."""

    rest_seconds, version = 0, 0

    def __init__(self, ticks_of, slots):
        self.ticks_of, self.slots, self.now, self.due, self.versions = ticks_of, slots, 0, {}, {}

    def room(self):
        return (self.slots - len(self.due), self.slots) if len(self.due) < self.slots else None

    def give(self, assignments, control):
        issued = {"policy_version": str(self.version), "deadline": "2030-01-01T00:00:00Z"}
        control.add(AssignmentsIssued(assignments=tuple(assignments), **issued))
        for name in (each.assignment_id for each in assignments):
            self.due[name] = self.now + self.ticks_of(*map(int, name.split("/")))
            self.versions[name] = self.version

    def collect(self):
        self.now += 1
        ended = [name for name, due in self.due.items() if due <= self.now]
        self.due = {name: due for name, due in self.due.items() if due > self.now}
        return PollResult({name: EpisodeRef(episode_id="ep-1", hash="0" * 64) for name in ended})

    def is_playing(self, assignment_id):
        return assignment_id in self.due


def group(number):
    task = {"environment": "toy", "task_id": "train-0", "group_id": str(number), "seed": 0}
    return [Assignment(assignment_id=f"{number}/{member}", **task) for member in range(2)]


def updates(lake, pool, staleness, total, refill=lambda: 0):
    """For each, the lag of each group that it took."""
    config = RlConfig(updates=total, batch_size=4, group_size=2, staleness=staleness, replay={"share": 0})
    queue = GroupQueue(Router(lake, "run", {}, pool), config, {}, 0, ((n, group(n)) for n in count()), print)
    for update in range(total):
        pool.version = update
        reserved = queue.reserve(1 + update % 2, update)
        taken = queue.take(2, update)
        assert len(taken) == 4 and all(each[0].assignment_id in taken for each in reserved)
        taken |= queue.take(more, update) if (more := refill()) else {}
        yield queue, {int(name.split("/")[0]): update - pool.versions[name] for name in taken}


def test_updates_go_on_past_a_slow_group_until_it_reaches_the_bound(lake, capsys):
    pool = TickingPool(lambda *name: 1000 if name == (0, 1) else 1, slots=4)
    seen = [(pool.now >= 1000, queue.carried, lags.get(0)) for queue, lags in updates(lake, pool, 3, 6)]
    assert seen == [(False, [0], None)] * 3 + [(True, [], 3)] + [(True, [], None)] * 2
    assert capsys.readouterr().out.startswith("update 4 waits for slow episodes")


@pytest.mark.parametrize(("staleness", "slots"), [(0, 4), (1, 2), (2, 64), (5, 8), (12, 16)])
def test_however_long_episodes_take_each_group_is_used_once_and_within_the_bound(lake, staleness, slots):
    rng, used = random.Random(slots), Counter()
    pool = TickingPool(lambda *_: rng.choice([1, 2, 3, 4, 60]), slots)
    for _, lags in updates(lake, pool, staleness, 30, refill=lambda: rng.choice([0, 0, 1, 2])):
        used.update(lags.keys())
        assert max(lags.values()) <= staleness
    assert used == Counter(range(len(used))) and not pool.due
