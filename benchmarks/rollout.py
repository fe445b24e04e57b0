"""Sampled tokens a second on multi-turn episodes of SmolLM2-135M, against `generate`, llama.cpp's server and vLLM.

`pilot` is the pilot's policy on training tasks, in groups of 8 at temperature 1. `random` is the base model on random
digits, in groups of 4, with 4 turns of 32 tokens. Ours is a whole worker: chat template, gate, tools, verifier and a
durable log, and for `pilot` the real jails, nginx and sshd. The peers only generate, with the adapter merged and
without log-probs. They get the prompt ids that ours recorded, and sample as many tokens in each turn. All use two
threads and one dtype, except that llama.cpp gets float32, where it is fastest, and each side is warmed up on other
tasks. `ratio` is the lowest for `pilot`, against the fastest peer at each size. vLLM has no CPU package, so `--vllm`
names a build of your own. So should `--llama-cpp`: conda-forge's, the default, uses no AVX and is far slower.
"""

import functools
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import torch
from support import common, model_servers
from support.generate_peer import Script, generate_turns
from support.lookup_text import KEY_DIGITS, digits

from tracelake.core.process import tune_for_models
from tracelake.policy.backends.factory import open_generator
from tracelake.policy.checkpoints import load_checkpoint
from tracelake.policy.model import Policy, device_named, load_model, resolve_dtype, use_threads
from tracelake.rollout.agents.model import ModelAgent
from tracelake.rollout.config import Budget
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.gateway.agent import driven_by
from tracelake.rollout.scheduler import EpisodeScheduler
from tracelake.sandbox.registry import load_environment
from tracelake.sandbox.tools import call
from tracelake.stream.control_events import Assignment
from tracelake.training.config_files import load_config

PILOT = load_config("pilot")
ADAPTER = Path(__file__).parents[1] / "examples" / "pilot" / "rl"


class AlwaysLooks(ModelAgent):
    def act(self, episodes):
        def look(episode):
            return (call("look", key=digits(f"{episode.assignment.seed}/{episode.turns}", KEY_DIGITS)),)

        actions = zip(episodes, super().act(episodes), strict=True)
        return [action and action.model_copy(update={"calls": look(episode)}) for episode, action in actions]


WORK = {
    "pilot": ("service-config", 8, PILOT.budget, ModelAgent),
    "random": ("lookups", 4, Budget(turns=4, tokens_per_turn=32), AlwaysLooks),
}


def play(
    policy: Policy, work: str, episodes: int, first_task: int, dtype: str, program=None
) -> tuple[float, list[Script]]:
    name, group, budget, agent = WORK[work]
    assignments = [
        Assignment(assignment_id=str(n), environment=name, task_id=f"train-{first_task + n // group}", seed=n)
        for n in range(episodes)
    ]
    with common.temporary_lake() as lake:
        worker = EpisodeScheduler(EpisodeContext(lake.home, common.note, budget=budget), {name: load_environment(name)})
        began = time.perf_counter()
        ended = worker.play(
            driven_by(program, agent(open_generator(policy, "benchmark", 1.0, dtype=dtype))), assignments
        )
        seconds = time.perf_counter() - began
        records = lake.records([each.id for each in ended.values()]).values()
    assert all(each.ended.error is None and (program or len(each.segments()) == 1) for each in records)
    turns = ([turn.action.tokens for turn in each.turns if turn.action.tokens] for each in records)
    return seconds, [[(list(each.prompt_ids), len(each.completion_ids)) for each in own] for own in turns]


def measure(work: str, chosen, dtype: str) -> dict[int, dict]:
    if work == "pilot":
        policy = load_checkpoint(Path(chosen.adapter), "cpu", dtype)
    else:
        policy = Policy.load(PILOT.model, "cpu", dtype)
        policy.chat.stop_ids = frozenset()
    warm_up = [each[:2] for each in play(policy, work, 2, 0, dtype)[1]]
    # Small batches are played several times over, each on other tasks, so that no one task decides the figure.
    rounds = {size: range(max(1, chosen.at_least // size)) for size in chosen.episodes}
    played = {size: [play(policy, work, size, 1 + size + 3 * n, dtype) for n in rounds[size]] for size in rounds}
    seconds = {size: {"tracelake": sum(taken for taken, _ in own)} for size, own in played.items()}
    common.note(work, seconds)
    policy.merge_adapter()
    with tempfile.TemporaryDirectory() as scratch:
        policy.model.save_pretrained(folder := Path(scratch, "model"))
        policy.chat.tokenizer.save_pretrained(folder)
        for peer in chosen.peers:
            with ExitStack() as cleanup:
                if peer == "generate_cached":
                    run = functools.partial(generate_turns, load_model(str(folder), getattr(torch, dtype)))
                elif peer == "llama.cpp":
                    run = cleanup.enter_context(model_servers.llama_cpp(chosen.llama_cpp, folder, max(rounds)))
                else:
                    run = cleanup.enter_context(model_servers.vllm(chosen.vllm, folder, dtype))
                run(warm_up)
                for size, own in played.items():
                    began = time.perf_counter()
                    for _, scripts in own:
                        run(scripts)
                    seconds[size][peer] = time.perf_counter() - began
                    common.note(work, size, peer, seconds[size][peer])
    return {
        size: summary([each for _, scripts in own for each in scripts], seconds[size]) for size, own in played.items()
    }


def summary(scripts: list[Script], seconds: dict[str, float]) -> dict:
    sampled = sum(count for script in scripts for _, count in script)
    fastest = min(taken for side, taken in seconds.items() if side != "tracelake")
    return {
        "episodes": len(scripts),
        "prompt_tokens": sum(len(ids) for script in scripts for ids, _ in script),
        "sampled_tokens": sampled,
        "tokens_a_second": {side: round(sampled / taken, 1) for side, taken in seconds.items()},
        "ratio": round(fastest / seconds["tracelake"], 2),
    }


def main() -> None:
    peers = {"peers": ["generate_cached", "llama.cpp", "vllm"], "llama_cpp": "", "vllm": ""}
    work = {"work": list(WORK), "episodes": [8, 64], "at_least": 24, "adapter": str(ADAPTER)}
    chosen = common.options(__doc__, **work, **peers, dtype=PILOT.dtype)
    left_out = [peer for peer in chosen.peers if peer == "vllm" and not chosen.vllm]
    chosen.peers = [peer for peer in chosen.peers if peer not in left_out]
    tune_for_models()
    use_threads(common.THREADS)
    dtype = resolve_dtype(chosen.dtype, device_named("cpu"))
    figures = {work: measure(work, chosen, dtype) for work in chosen.work}
    ratio = min(each["ratio"] for each in figures[chosen.work[0]].values())
    common.report(chosen, figures | {"dtype": dtype, "threads": common.THREADS, "not_run": left_out, "ratio": ratio})


if __name__ == "__main__":
    main()
