"""What the benchmarks share."""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tracelake.core.process import tune_for_models
from tracelake.ingest.lakes import open_lake
from tracelake.lakehouse.lake import Lake
from tracelake.replay.sources import Sources
from tracelake.stream.home import Home
from tracelake.training.config import ExperimentConfig

# The benchmarks' environments are found by entry point, like anyone else's.
sys.path.append(str(Path(__file__).parent))
THREADS = 2


def options(description: str, **defaults: object) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true", help="Print the figures on one line.")
    for name, default in defaults.items():
        kind = {"type": type(default[0]), "nargs": "+"} if isinstance(default, list) else {"type": type(default)}
        parser.add_argument(f"--{name.replace('_', '-')}", default=default, help=f"default: {default}", **kind)
    return parser.parse_args()


def report(chosen: argparse.Namespace, figures: dict[str, object]) -> None:
    print(json.dumps(figures, indent=None if chosen.json else 2))


def note(*words: object) -> None:
    print(*words, file=sys.stderr, flush=True)


def in_turn(repeats: int, **sides: Callable[[], float]) -> dict[str, dict[str, object]]:
    """The sides alternate, so that a drift in the machine's speed meets them alike."""
    found: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(repeats):
        for name, measure in sides.items():
            found[name].append(round(measure(), 3))
            note(name, found[name][-1])
    return {name: {"median": statistics.median(each), "repeats": each} for name, each in found.items()}


def processor_seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def ratio(figures: dict, ours: str, theirs: str) -> float:
    return round(figures[ours]["median"] / figures[theirs]["median"], 2)


@contextmanager
def temporary_lake() -> Iterator[Lake]:
    with tempfile.TemporaryDirectory() as folder, Home(Path(folder)) as home:
        yield open_lake(home)


def run(lake: Lake, config: ExperimentConfig | dict, run_id: str = "run", progress=lambda *_: None) -> None:
    # The trace store benchmarks need no torch.
    from tracelake.training.runner import Runner

    tune_for_models()
    Runner(lake, progress, Sources(lake)).start(run_id, ExperimentConfig.model_validate(config))


def last_checkpoint(lake: Lake) -> str:
    return str(lake.home.path / lake.query("SELECT path FROM policies ORDER BY step DESC LIMIT 1")[0]["path"])


def lookup_model(lake: Lake, layers: int, width: int, steps: int) -> str:
    """The folder of a small Llama that has learned the form of a lookup."""
    note("teaching a small model to call the tool")
    sft = {"demonstrations": 200, "updates": 1, "steps_per_update": steps, "batch_size": 2, "learning_rate": 3e-3}
    config = {
        "environment": "lookups",
        "stages": "sft",
        "threads": THREADS,
        "tiny": {"layers": layers, "width": width, "initial_scale": 0.03},
        "budget": {"turns": 4},
        "sft": sft | {"warmup_steps": 10, "final_learning_rate_share": 0.1},
    }
    run(lake, config)
    return last_checkpoint(lake)


def trained_episodes_a_second(lake: Lake) -> float:
    """From the first episode's start to the commit of the last update."""
    query = """SELECT (SELECT count(*) FROM samples)
               / epoch((SELECT max(time) FROM updates) - (SELECT min(started_at) FROM episodes)) AS rate"""
    return lake.query(query)[0]["rate"]
