"""Trained episodes a second with a staleness bound, against our own synchronous mode, when tool times are long-tailed.

Each episode has four tool calls, whose times are log-normal. Both sides play as many episodes at once as a batch
holds, and use two threads in all: the asynchronous side gives one to its worker process and one to the learner.
"""

from support import common
from support.lookups import MEDIAN_TOOL_SECONDS, TOOL_SIGMA

CONCURRENCY = 32


def rate(model: str, staleness: int, updates: int) -> float:
    config = {
        "model": model,
        "environment": "slow-lookups",
        "stages": "rl",
        "threads": 1 if staleness else 2,
        "concurrency": CONCURRENCY,
        "budget": {"turns": 4, "tokens_per_turn": 48},
        "rl": {
            "updates": updates,
            "batch_size": CONCURRENCY,
            "group_size": 4,
            "learning_rate": 1e-6,
            "staleness": staleness,
            "replay": {"share": 0},
        },
    }
    with common.temporary_lake() as lake:
        common.run(lake, config)
        [counts] = lake.query("SELECT count(*) AS trained, max(lag) AS lag FROM samples")
        assert counts["trained"] == updates * CONCURRENCY and counts["lag"] <= staleness
        return common.trained_episodes_a_second(lake)


def main() -> None:
    chosen = common.options(__doc__, staleness=4, updates=12, repeats=3)
    with common.temporary_lake() as lake:
        model = common.lookup_model(lake, layers=2, width=64, steps=300)
        figures = common.in_turn(
            chosen.repeats,
            asynchronous=lambda: rate(model, chosen.staleness, chosen.updates),
            synchronous=lambda: rate(model, 0, chosen.updates),
        )
    tools = {"median_tool_seconds": MEDIAN_TOOL_SECONDS, "tool_sigma": TOOL_SIGMA, "concurrency": CONCURRENCY}
    figures |= {"work": vars(chosen) | tools, "ratio": common.ratio(figures, "asynchronous", "synchronous")}
    common.report(chosen, figures)


if __name__ == "__main__":
    main()
