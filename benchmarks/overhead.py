"""The share of a recipe's RL stage that goes to the log, the gate and the lake.

Timers wrap each of their entry points, and the stage ends with all tables up to date. `ratio` is the time of the
rest over the whole, for the first recipe. pilot plays one update after a short SFT, since its updates are all alike.
"""

import functools
import sys
import time
from collections import Counter

from support import common

from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.materializer import events_to_tables as materializer
from tracelake.lakehouse.materializer import log_to_events as ingestion
from tracelake.rollout import provenance
from tracelake.sandbox.gate import Gate
from tracelake.sandbox.scope import SignedScope
from tracelake.stream.blobs import Blobs
from tracelake.stream.journal import Journal, Stream
from tracelake.stream.watch import Watch
from tracelake.training.config_files import load_config
from tracelake.training.stages import rl

ENTRY_POINTS = {
    "log": [(Stream, "add"), (Journal, "commit"), (Blobs, "put"), (Watch, "news"), (provenance, "versions_of")],
    "gate": [(Gate, "__init__"), (Gate, "rule_on"), (Gate, "outside_scope"), (SignedScope, "issue")],
    "lake": [
        *((materializer, name) for name in ("materialize", "derive")),
        (ingestion, "ingest"),
        *((Lake, name) for name in ("table", "rows", "records", "trusted", "matching")),
    ],
}
SHORTER = {"pilot": ["sft.updates=1", "rl.updates=1"]}
seconds: Counter[str] = Counter()
open_timers: list[str] = []


def timed(part: str, function):
    """Only within the stage, and a call inside another timed call counts as the outer one."""

    @functools.wraps(function)
    def wrapper(*arguments, **named):
        if open_timers != ([] if part == "stage" else ["stage"]):
            return function(*arguments, **named)
        open_timers.append(part)
        began = time.perf_counter()
        try:
            return function(*arguments, **named)
        finally:
            seconds[part] += time.perf_counter() - began
            open_timers.pop()

    return wrapper


def install(part: str, owner: object, name: str) -> None:
    original = getattr(owner, name)
    importers = [module for module in list(sys.modules.values()) if vars(module).get(name) is original]
    for holder in {owner, *importers}:
        setattr(holder, name, timed(part, original))


def main() -> None:
    chosen = common.options(__doc__, recipes=["quickstart", "pilot"])
    install("stage", rl, "train")
    for part, entry_points in ENTRY_POINTS.items():
        for owner, name in entry_points:
            install(part, owner, name)
    figures = {}
    for recipe in chosen.recipes:
        seconds.clear()
        with common.temporary_lake() as lake:
            common.run(lake, load_config(recipe, ["stages=sft,rl", *SHORTER.get(recipe, [])]))
        shares = {part: round(seconds[part] / seconds["stage"], 4) for part in ENTRY_POINTS}
        figures[recipe] = {"rl_seconds": round(seconds["stage"], 1), **shares, "share": round(sum(shares.values()), 4)}
        common.note(recipe, figures[recipe])
    common.report(chosen, figures | {"ratio": round(1 - figures[chosen.recipes[0]]["share"], 3)})


if __name__ == "__main__":
    main()
