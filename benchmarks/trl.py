"""Trained episodes a second against TRL's GRPO, with the same model, LoRA, tasks, batch, dtype and threads.

SmolLM2-135M, taught to call one tool, plays 4 turns in groups of 8 under the pilot's LoRA settings. Keys and records
are random digits, so attempts share only their prompt. Rewards are noise, so no episode is skipped for lack of an
advantage, and there is no replay. Ours also records everything, passes each call through the gate and writes a
checkpoint for each update. Ours has its default microbatch, and TRL is timed with each of `--microbatches` and counts
with its best. Neither checkpoints activations. `turns` and `tokens` (the first prompt's and the sampled ones) are for
each episode, and show that both sides did the same work.
"""

import json
import subprocess
from importlib.metadata import version
from pathlib import Path

from support import common, peers

from tracelake.lakehouse.lake import Lake
from tracelake.policy.model import device_named, resolve_dtype
from tracelake.training.config_files import load_config
from tracelake.training.policies.export import export_model

TRL = "trl==1.21.0"
PILOT = load_config("pilot")
TURNS, GROUP, TOKENS_PER_TURN, TOKENS_BETWEEN = 4, 8, 64, 100
SHARED = {"environment": "lookups", "threads": common.THREADS, "lora": PILOT.lora}


def taught_model(lake: Lake) -> str:
    common.note("teaching the model to call the tool")
    sft = {"demonstrations": 24, "updates": 1, "steps_per_update": 24, "batch_size": 1, "learning_rate": 2e-3}
    settings = {"model": PILOT.model, "stages": "sft", "dtype": "auto", "budget": {"turns": TURNS}, "sft": sft}
    common.run(lake, SHARED | settings)
    export_model(lake, "run", out := lake.home.path / "export")
    return str(out)


def theirs(model: str, chosen, microbatch: int) -> dict[str, float]:
    """With our versions of the libraries, so that only the trainer differs."""
    python = (
        peers.installed(TRL, *(f"{name}=={version(name)}" for name in ("torch", "transformers", "peft"))) / "python"
    )
    arguments = {"model": model, "turns": TURNS, "group": GROUP, "microbatch": microbatch, "threads": common.THREADS}
    arguments |= {"batch": chosen.batch, "updates": chosen.updates, "dtype": chosen.dtype, "lora": vars(PILOT.lora)}
    # TRL's limit is on all of an episode after its prompt.
    arguments["max_tokens"] = TURNS * TOKENS_PER_TURN + (TURNS - 1) * TOKENS_BETWEEN
    command = [python, Path(__file__).with_name("support") / "trl_side.py", json.dumps(arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def ours(model: str, chosen) -> dict[str, float]:
    rl = {"updates": chosen.updates, "batch_size": chosen.batch, "group_size": GROUP, "learning_rate": 1e-6}
    config = {"model": model, "stages": "rl", "dtype": chosen.dtype, "rl": rl | {"replay": {"share": 0}}}
    with common.temporary_lake() as lake:
        common.run(lake, SHARED | config | {"budget": {"turns": TURNS, "tokens_per_turn": TOKENS_PER_TURN}})
        work = """SELECT (SELECT avg(turns) FROM episodes) AS turns,
                         avg(list_position(action_mask, true) - 1 + len(logprobs)) AS tokens FROM trajectories"""
        assert not lake.query("SELECT 1 FROM samples WHERE advantage = 0")
        return {"rate": common.trained_episodes_a_second(lake)} | lake.query(work)[0]


def main() -> None:
    chosen = common.options(__doc__, batch=16, updates=2, microbatches=[1, 4], dtype=PILOT.dtype)
    chosen.dtype = resolve_dtype(chosen.dtype, device_named("cpu"))
    with common.temporary_lake() as lake:
        figures = {"tracelake": ours(model := taught_model(lake), chosen), "trl": {}}
        for size in chosen.microbatches:
            common.note(figures)
            figures["trl"][size] = theirs(model, chosen, size)
    ratio = figures["tracelake"]["rate"] / max(each["rate"] for each in figures["trl"].values())
    common.report(chosen, figures | {"work": vars(chosen), "ratio": round(ratio, 2)})


if __name__ == "__main__":
    main()
