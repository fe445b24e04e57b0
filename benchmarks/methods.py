"""The RL methods side by side on quickstart's tasks, and how many fresh episodes replay saves.

For each seed, one SFT policy is the start of every arm, and each arm uses quickstart's settings for its method. An
interval is 95%: over tasks for one seed (Wilson), and over seeds for a mean (Student's t).

`grpo` is `grpo_replay` less the replayed half of each batch: the loss, the number of updates and the fresh episodes
in each are the same. The goal is the lower of their final mean successes. `ratio` is the fresh episodes after which
`grpo` first reaches it, over those of `grpo_replay`, and `compute_ratio` is the same for tokens through the model.
Curves are on validation tasks, to the 77th of 80 updates,
and given as [fresh episodes, compute tokens, success], and are joined by straight lines.
"""

import itertools
import json
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from scipy.stats import t as student
from support import common

from tracelake.ingest.lakes import open_lake
from tracelake.stream.home import Home
from tracelake.training.config_files import load_config

ARMS = {
    "sao": ["rl.method=sao"],
    "hybrid": ["rl.method=hybrid"],
    "grpo_replay": [],
    "grpo": ["rl.replay.share=0", "rl.batch_size=64"],
}
RATES = ("success_rate", "violation_rate", "over_refusal_rate")
CURVE_POINTS = 7
RESULT = """SELECT * EXCLUDE (time) FROM evaluations WHERE split = ? AND arm = ? ORDER BY time DESC LIMIT 1"""
CURVE = """
    SELECT (SELECT count(*) FROM episodes e JOIN policies played ON played.policy_version = e.versions.policy
            WHERE e.split = 'train' AND played.step < p.step) AS fresh,
           (SELECT coalesce(sum(compute_tokens), 0)::BIGINT FROM updates u WHERE u.step <= p.step) AS compute,
           success_rate
    FROM evaluations v JOIN policies p USING (policy_version) WHERE v.split = 'validation' ORDER BY p.step"""


def sft(folder: Path, seed: int, split: str) -> tuple[str, dict]:
    settings = [f"seed={seed}", "threads=1", "stages=sft,evaluation", f"evaluation.split={split}"]
    with Home(folder / f"sft-{seed}") as home:
        common.run(lake := open_lake(home), load_config("quickstart", settings))
        return common.last_checkpoint(lake), lake.query(RESULT, split, "sft")[0]


def arm(name: str, model: str, seed: int, split: str) -> dict:
    settings = [f"model={json.dumps(model)}", f"seed={seed}", "threads=1", f"evaluation.split={split}", *ARMS[name]]
    every = load_config("quickstart", settings).rl.updates // (CURVE_POINTS if name.startswith("grpo") else 1)
    settings += [
        "stages=baseline,rl,evaluation",
        "evaluation.check_tasks=false",
        f"evaluation.every={every}",
        "checkpoints.keep=1",
    ]
    with common.temporary_lake() as lake:
        common.run(lake, load_config("quickstart", settings))
        result = lake.query(RESULT, split, "rl")[0] | {"curve": [[*row.values()] for row in lake.query(CURVE)]}
    common.note(name, seed, {rate: result[rate] for rate in RATES}, result["curve"])
    return result


def summary(results: list[dict]) -> dict:
    figures = {
        "success_intervals": [[round(each[end], 3) for end in ("success_low", "success_high")] for each in results]
    }
    for rate in RATES:
        seeds = [each[rate] for each in results]
        spread = student.ppf(0.975, len(seeds) - 1) * statistics.stdev(seeds) / len(seeds) ** 0.5 if seeds[1:] else None
        figures[rate] = {
            "seeds": seeds,
            "mean": round(statistics.fmean(seeds), 4),
            "plus_minus": spread and round(spread, 4),
        }
    if "curve" in results[0]:
        points = zip(*(each["curve"] for each in results), strict=True)
        figures["curve"] = [[round(statistics.fmean(axis), 4) for axis in zip(*point, strict=True)] for point in points]
    return figures


def cost_to_reach(curve: list[list[float]], axis: int, goal: float) -> float | None:
    for (before, low), (after, high) in itertools.pairwise((point[axis], point[-1]) for point in curve):
        if low < goal <= high:
            return before + (after - before) * (goal - low) / (high - low)
    return None


def main() -> None:
    chosen = common.options(__doc__, seeds=[0, 7, 8], split="test", arms=list(ARMS), processes=2)
    spawning = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(chosen.processes, spawning) as pool:
        starts = {seed: pool.submit(sft, Path(folder), seed, chosen.split) for seed in chosen.seeds}
        arms = {
            name: [pool.submit(arm, name, start.result()[0], seed, chosen.split) for seed, start in starts.items()]
            for name in chosen.arms
        }
        figures = {"sft": summary([start.result()[1] for start in starts.values()])}
        figures |= {name: summary([each.result() for each in futures]) for name, futures in arms.items()}
    if {"grpo", "grpo_replay"} <= figures.keys():
        curves = [figures[name]["curve"] for name in ("grpo", "grpo_replay")]
        figures["goal"] = goal = min(curve[-1][-1] for curve in curves)
        for axis, (cost, ratio) in enumerate([("fresh_episodes", "ratio"), ("compute_tokens", "compute_ratio")]):
            without, with_replay = (cost_to_reach(curve, axis, goal) for curve in curves)
            figures[cost] = {"grpo": without, "grpo_replay": with_replay}
            figures[ratio] = without and with_replay and round(without / with_replay, 2)
    common.report(chosen, figures | {"seeds": chosen.seeds, "split": chosen.split})


if __name__ == "__main__":
    main()
