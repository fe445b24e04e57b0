"""One learner routing for a simulated fleet on a real one-node Kafka, and what an event costs each role.

docs/cluster.md plans a cluster with these costs. Episodes have the real-sized turns of support/long_episodes.py, with
sampled tokens and log-probs. The router, its pool and the choice of groups are the learner's own. Another process
stands in for all the workers; it takes their orders as one member of the consumer group, so rebalances are not tried.
Times are processor time. Routing is timed while the fleet runs, and the lake's work on the same events afterwards.
`kept_up` is the share of the slots that held an episode at the end. `ratio` is 1 over the cores that routing took.
"""

import multiprocessing
import tempfile
import time
from itertools import count
from pathlib import Path

from support import common, simulated_fleet
from support.long_episodes import BUDGET, Readings, group_of

from tracelake.core.process import tune_for_models
from tracelake.fleet.remote_pool import Briefing, RemotePool
from tracelake.fleet.router import Router
from tracelake.ingest.lakes import open_lake
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.materializer.events_to_tables import derive
from tracelake.lakehouse.materializer.log_to_events import ingest
from tracelake.rollout.config import PlaySettings
from tracelake.stream.control_events import PublishedPolicy
from tracelake.stream.home import Home, Locations
from tracelake.stream.log.broker import Broker
from tracelake.stream.reward import RewardWeights
from tracelake.training.config import RlConfig
from tracelake.training.stages.group_queue import GroupQueue

GROUP_SIZE = 8
NOWHERE = {"weights_hash": "0" * 64, "tokenizer_hash": "none", "path": "runs/run/checkpoints/000000-1", "attempt": 1}


def route(lake: Lake, chosen) -> tuple[dict, list[str]]:
    """The figures, and the episodes that the updates took."""
    playing = {"environments": ("readings",), "revisions": {}, "temperature": 1, "vllm": None}
    settings, warnings, taken = PlaySettings(budget=BUDGET, reward=RewardWeights(), **playing), [], []
    pool = RemotePool(lake, "run", 1, BUDGET, [Readings()], warnings.append)
    slots, shape = chosen.workers * chosen.slots, {"group_size": GROUP_SIZE, "replay": {"share": 0}}
    config = RlConfig(updates=10**6, batch_size=chosen.batch, staleness=2 * slots // chosen.batch + 3, **shape)
    groups = ((number, group_of(number, chosen.turns, GROUP_SIZE)) for number in count())
    queue = GroupQueue(router := Router(lake, "run", {}, pool), config, {}, 0, groups, common.note)
    router.wait_until(lambda: pool.size == chosen.workers)
    common.note("all workers have joined")
    marks, began, groups_a_batch = [], time.monotonic(), config.fresh_groups(0)
    with router.in_background():
        for update in count():
            policy = PublishedPolicy(policy_version=str(update), parent=None, step=update, stage="rl", **NOWHERE)
            pool.publish("rl", Briefing(policy, settings))
            is_steady = bool(marks) or (update > 0 and len(router.ended_groups) < groups_a_batch)
            router.accept("rl", settled := queue.take(groups_a_batch, update))
            taken += [each.episode_id for each in settled.values()]
            # Timing begins once every slot has been filled, and the episodes that ended meanwhile have been taken.
            if is_steady:
                marks.append((time.monotonic(), time.process_time(), sum(lake.home.log.ends().values())))
            common.note(f"update {update + 1} after {time.monotonic() - began:.0f} s")
            if len(marks) > chosen.updates:
                break
    seconds, processor, events = (last - first for first, last in zip(marks[0], marks[-1], strict=True))
    drawn = next(groups)[0]
    names = (each.assignment_id for n in range(drawn) for each in group_of(n, 0, GROUP_SIZE))
    return {
        "cores": round(processor / seconds, 3),
        "microseconds_an_event": round(1e6 * processor / events),
        "events_a_second": round(events / seconds),
        "episodes_a_second": round(chosen.updates * chosen.batch / seconds, 1),
        "kept_up": round(sum(map(pool.is_playing, names)) / slots, 3),
        "workers_lost": sum("is lost" in each for each in warnings),
    }, taken


def read(lake: Lake, episode_ids: list[str]) -> None:
    for episode_id, record in lake.each_record(episode_ids):
        assert record and record.segments(), episode_id


def main() -> None:
    sizes = {"workers": 1000, "slots": 32, "turns": 20, "episode_seconds": 600.0, "batch": 1024, "updates": 6}
    chosen, spawning = common.options(__doc__, **sizes, lease_seconds=30), multiprocessing.get_context("spawn")
    tune_for_models()
    with tempfile.TemporaryDirectory() as folder, Broker(Path(folder, "broker"), 0) as broker:
        Path(folder, "home").mkdir()
        settings = f"[kafka]\ntask_partitions = {chosen.workers}\ntimeout_seconds = 300\n"
        Path(folder, "home/settings.toml").write_text(f"{settings}[fleet]\nlease_seconds = {chosen.lease_seconds}\n")
        with Home(Path(folder, "home")) as home:
            home.remember(Locations(kafka=broker.address))
            lake = open_lake(home)
            playing, played = simulated_fleet.play(home, chosen.turns)
            episodes = [[event for _, event in each] for each in lake.streams(played).values()]
            # Before the fleet's copies, which would compress better than real episodes do.
            lake.refresh()
            logged = sum(len(event.encode()) for each in episodes for event in each)
            stored = sum(file.stat().st_size for file in home.tables.path.rglob("*.parquet"))
            ready, leaving = spawning.Event(), spawning.Event()
            fleet = spawning.Process(target=simulated_fleet.serve, args=[home.path, chosen, episodes, ready, leaving])
            fleet.start()
            try:
                while not ready.wait(1):
                    assert fleet.is_alive()
                common.note("the fleet has its topic")
                before = sum(home.log.ends().values())
                routing, taken = route(lake, chosen)
            finally:
                leaving.set()
                fleet.join()
            events, length = sum(home.log.ends().values()), len(episodes[0])
            costs = {
                "worker": playing / len(played) / length,
                "ingesting": common.processor_seconds(lambda: ingest(lake)) / (events - before),
                "reading": common.processor_seconds(lambda: read(lake, taken)) / (len(taken) * length),
                "deriving": common.processor_seconds(lambda: derive(lake)) / (events - before),
            }
            figures = {
                "work": vars(chosen),
                "routing": routing,
                "events_an_episode": length,
                "microseconds_an_event": {name: round(1e6 * each) for name, each in costs.items()},
                "bytes_an_event": {"log": logged // (len(played) * length), "tables": stored // (len(played) * length)},
            }
    common.report(chosen, figures | {"ratio": round(1 / routing["cores"], 2)})


if __name__ == "__main__":
    main()
