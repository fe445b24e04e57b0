"""Many workers in one process. They send real heartbeats, take real orders, and write one played episode again."""

import heapq
import random
import time
from contextlib import closing
from pathlib import Path

from support import common
from support.long_episodes import BUDGET, Readings, Writer, group_of

from tracelake.rollout.agents.model import ModelAgent
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.scheduler import EpisodeScheduler
from tracelake.stream.control_events import ORDER_PROTOCOL, AssignmentsIssued, WorkerReported
from tracelake.stream.home import Home
from tracelake.stream.journal import Journal
from tracelake.stream.payloads import read_payload
from tracelake.stream.watch import trusted_records

PLAYED = 32


def play(home: Home, turns: int) -> tuple[float, list[str]]:
    """The processor time that some real episodes take, and their ids."""
    worker, ended = EpisodeScheduler(EpisodeContext(home, common.note, budget=BUDGET), {"readings": Readings()}), {}
    agent = ModelAgent(Writer())
    # Imports, and the trial of the template, are paid once.
    worker.play(agent, group_of(0, turns, 1))
    seconds = common.processor_seconds(lambda: ended.update(worker.play(agent, group_of(1, turns, PLAYED))))
    return seconds, [each.id for each in ended.values()]


def serve(folder: Path, chosen, episodes: list, ready, leaving) -> None:
    """An episode's start is written when its order comes, and the rest when its time is up."""
    rng, due, first_wave = random.Random(0), [], chosen.workers * chosen.slots
    with Home(folder) as home, closing(home.log.inbox("fleet", home.settings.fleet.lease_seconds)) as inbox:
        journal, beat_at = home.journal(), 0.0
        scripts = [[read_payload(event, home.blobs) for event in events] for events in episodes]
        beats = Journal(home.heartbeats, home.blobs, home.key)
        workers = [beats.new_stream("ctl", None) for _ in range(chosen.workers)]
        while inbox.lane() is None:
            time.sleep(0.1)
        while not leaving.is_set():
            if (now := time.monotonic()) > beat_at:
                beat_at = now + home.settings.fleet.heartbeat_seconds
                for lane, worker in enumerate(workers):
                    worker.add(WorkerReported(lane=str(lane), slots=chosen.slots, playing=0, protocol=ORDER_PROTOCOL))
                beats.commit()
            for event, issued in trusted_records(inbox.take(0.02), [AssignmentsIssued.type], home):
                for each in issued.assignments:
                    started, *rest = rng.choice(scripts)
                    named = each.model_dump(exclude_none=True) | {"worker": workers[int(issued.orders.lane)].id}
                    (stream := journal.new_stream("ep", event.run_id)).add(started.model_copy(update=named))
                    # The first ones are part of the way through, so that the load is steady from the start.
                    first_wave -= 1
                    ends = random.Random(each.group_id).random() if first_wave >= 0 else 1
                    heapq.heappush(due, (now + ends * chosen.episode_seconds, stream.id, stream, rest))
            for _ in range(64):
                if due and due[0][0] < now:
                    _, _, stream, rest = heapq.heappop(due)
                    for payload in rest:
                        stream.add(payload)
            journal.commit()
            ready.set()
