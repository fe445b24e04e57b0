"""How busy the slots stay, and which episodes the updates get, when episodes of 4 and of 200 turns are mixed.

The episodes, the log, the router, the choice of groups and the learner's reading are real. The models are not: a turn
of support/long_episodes.py waits `--turn-seconds`, and an update `--update-seconds`. Every fourth group is long.
`busy` is the share of the slots that hold an episode, until the run's last episode has begun; `busy_to_the_end` takes
in the wait for that one. `ratio` is `busy` over the aim of 0.9.
"""

import statistics
import time
from collections import Counter, defaultdict
from itertools import count

from support import common
from support.long_episodes import BUDGET, Readings, Writer, group_of

from tracelake.core.process import tune_for_models
from tracelake.fleet.pools import LocalPool
from tracelake.fleet.router import Router
from tracelake.ingest.lakes import open_lake
from tracelake.rollout.agents.model import ModelAgent
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.scheduler import EpisodeScheduler
from tracelake.stream.home import Home
from tracelake.training.config import RlConfig
from tracelake.training.stages.group_queue import GroupQueue

GROUP_SIZE, LONG_EVERY = 4, 4


class Worker(LocalPool):
    rest_seconds = 0.01


def busy_share(spans: list[tuple[float, float]], slots: int, until: float) -> float:
    since = min(start for start, _ in spans)
    return round(sum(min(end, until) - start for start, end in spans) / slots / (until - since), 3)


def main() -> None:
    timing = {"turn_seconds": 0.25, "update_seconds": 4.0}
    chosen = common.options(__doc__, updates=60, batch=16, slots=32, staleness=16, short=4, long=200, **timing)
    tune_for_models()
    shape = {"batch_size": chosen.batch, "group_size": GROUP_SIZE, "replay": {"share": 0}}
    config = RlConfig(updates=chosen.updates, staleness=chosen.staleness, **shape)
    groups = ((n, group_of(n, chosen.short if n % LONG_EVERY else chosen.long, GROUP_SIZE)) for n in count())
    lags, spans, long_shares, carried, waited = defaultdict(list), [], [], 0, 0.0
    with common.temporary_lake() as lake, Home(lake.home.path) as home:
        context = EpisodeContext(home, common.note, "run", BUDGET)
        pool = Worker(EpisodeScheduler(context, {"readings": Readings()}), chosen.slots)
        pool.agent = ModelAgent(writer := Writer(chosen.turn_seconds))
        queue = GroupQueue(router := Router(open_lake(home), "run", {}, pool), config, {}, 0, groups, common.note)
        with router.in_background():
            for update in range(chosen.updates):
                writer.version, began = str(update), time.monotonic()
                taken = queue.take(config.fresh_groups(0), update)
                waited += time.monotonic() - began
                records = lake.records([each.episode_id for each in taken.values()]).values()
                for each in records:
                    assert each.ended.stop_reason == "reported" and each.segments(), each.ended
                    lags[len(each.turns)].append(update - int(each.first.versions.policy))
                    spans.append((each.first.time.timestamp(), each.last.time.timestamp()))
                long_shares.append(statistics.fmean(len(each.turns) == chosen.long for each in records))
                carried += bool(queue.carried)
                common.note(update + 1, Counter(len(each.turns) for each in records), queue.carried)
                time.sleep(chosen.update_seconds)
    busy, middle = busy_share(spans, chosen.slots, max(spans)[0]), long_shares[len(long_shares) // 4 :]
    figures = {
        "work": vars(chosen),
        "busy": busy,
        "busy_to_the_end": busy_share(spans, chosen.slots, max(end for _, end in spans)),
        "learner_waited_seconds": round(waited, 1),
        "long_share": {
            "drawn": 1 / LONG_EVERY,
            "trained": statistics.fmean(long_shares),
            "in_the_middle_half": round(statistics.fmean(middle[: max(1, len(long_shares) // 2)]), 3),
        },
        "dropped": queue.drawn * GROUP_SIZE - len(spans),
        "updates_that_carried_groups": carried,
        "lag_by_turns": {n: {"mean": round(statistics.fmean(each), 2), "most": max(each)} for n, each in lags.items()},
    }
    common.report(chosen, figures | {"ratio": round(busy / 0.9, 2)})


if __name__ == "__main__":
    main()
