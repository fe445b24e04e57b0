"""What one event costs each role of a fleet, which docs/cluster.md plans a cluster with.

Another process plays reference episodes of four lookups, so that this one has seen none of their events before, as
in a fleet. Times are processor time. `ratio` is the events that one learner takes in for each that a worker's log
can write.
"""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from support import common

from tracelake.core.process import tune_for_models
from tracelake.ingest.lakes import open_lake
from tracelake.lakehouse.materializer.events_to_tables import derive
from tracelake.lakehouse.materializer.log_to_events import ingest
from tracelake.policy.model import use_threads
from tracelake.rollout.agents.scripted import ReferenceAgent
from tracelake.rollout.config import Budget
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.scheduler import EpisodeScheduler
from tracelake.sandbox.registry import load_environment
from tracelake.stream.control_events import Assignment
from tracelake.stream.home import Home
from tracelake.stream.watch import Watch

SLOTS = 32


def seconds_of(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def play(folder: Path, episodes: int) -> tuple[float, list[str]]:
    tune_for_models()
    use_threads(1)
    assignments = [
        Assignment(assignment_id=str(n), environment="lookups", task_id=f"train-{n // 8}", seed=n)
        for n in range(episodes)
    ]
    ended, began = {}, time.process_time()
    with Home(folder) as home:
        worker = EpisodeScheduler(
            EpisodeContext(home, common.note, budget=Budget(turns=4)), {"lookups": load_environment("lookups")}
        )
        for first in range(0, episodes, SLOTS):
            ended |= worker.play(ReferenceAgent(), assignments[first : first + SLOTS])
    return time.process_time() - began, [each.id for each in ended.values()]


def main() -> None:
    chosen = common.options(__doc__, episodes=2000)
    tune_for_models()
    use_threads(1)
    with common.temporary_lake() as plain, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        lake = open_lake(plain.home)
        watch = Watch(lake.home, ["episode.started", "episode.ended"])
        playing, episode_ids = pool.submit(play, lake.home.path, chosen.episodes).result()
        learner = {
            "routing": seconds_of(watch.news),
            "ingesting": seconds_of(lambda: ingest(lake)),
            "reading": seconds_of(lambda: lake.records(episode_ids)),
            "deriving": seconds_of(lambda: derive(lake)),
        }
        events = sum(lake.home.log.ends().values())
        logged = sum(len(record.value) for batch in lake.home.log.scan({0: 0}) for record in batch.records)
        stored = sum(file.stat().st_size for file in lake.home.tables.path.rglob("*.parquet"))
    figures = {
        "events_an_episode": events / chosen.episodes,
        "microseconds_an_event": {
            name: round(1e6 * each / events) for name, each in ({"worker": playing} | learner).items()
        },
        "bytes_an_event": {"log": logged // events, "tables": stored // events},
    }
    common.report(chosen, figures | {"ratio": round(playing / sum(learner.values()), 2)})


if __name__ == "__main__":
    main()
