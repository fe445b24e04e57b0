"""Checks and times the sampler and the trainer on random weights, on a GPU or, with `--size small`, on the CPU.

It needs only torch, Transformers, PEFT and Pydantic, and runs from a checkout with nothing installed. Groups of 8
share a prompt, and each episode takes turns of a fixed length with random tokens between them. `ratio` is the lower of
two: sampled tokens a second against `generate` with its cache kept, and trained tokens a second against a plain PEFT
loop with its best microbatch. It exits 1 if a check fails.
"""

import argparse
import gc
import importlib.util
import json
import random
import sys
import time
import types
import warnings
from pathlib import Path

import torch
import transformers
from support.generate_peer import generate_turns
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

if importlib.util.find_spec("tracelake") is None:
    sys.modules["tracelake"] = types.ModuleType("tracelake")
    sys.modules["tracelake"].__path__ = [str(Path(__file__).parents[1])]

from tracelake.learner.config import ObjectiveConfig, OptimizerConfig
from tracelake.learner.reinforcement import LearningRates, current_gaps
from tracelake.learner.samples import Sample
from tracelake.learner.trainer import Trainer
from tracelake.policy.backends.base import Request
from tracelake.policy.backends.local import LocalGenerator
from tracelake.policy.config import LoraConfig
from tracelake.policy.model import Policy
from tracelake.stream.episode_record import Segment

GROUP = 8
SHAPE = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
# The large one has the shape of Qwen3-1.7B.
SIZES = {
    "large": {"shape": (2048, 6144, 28, 16, 8), "vocabulary": 151_936, "episodes": 64, "lengths": (1024, 64, 192)},
    "small": {"shape": (64, 128, 2, 4, 2), "vocabulary": 512, "episodes": 16, "lengths": (40, 4, 9)},
}
TURNS = 4
TEMPLATE = """{% for each in messages %}{{ each.role + ": " + each.content + "<end>" }}{% endfor %}
{%- if add_generation_prompt %}assistant: {% endif %}"""
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def random_policy(size: dict, dtype: torch.dtype, architecture: str = "qwen3") -> Policy:
    bytes_only = Tokenizer(
        models.BPE({each: n for n, each in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    bytes_only.pre_tokenizer, bytes_only.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytes_only, eos_token="<end>", chat_template=TEMPLATE
    )
    shape = dict(zip(SHAPE, size["shape"], strict=True), vocab_size=size["vocabulary"])
    shape["head_dim"] = shape["hidden_size"] // shape["num_attention_heads"]
    torch.manual_seed(0)
    with torch.device(DEVICE):
        config = transformers.AutoConfig.for_model(architecture, **shape)
        policy = Policy(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype), tokenizer)
    policy.chat.stop_ids = frozenset()
    return policy


def scripts_for(size: dict, episodes: int, seed: int) -> list[list[tuple[list[int], int]]]:
    """For each episode's turns, the new prompt ids and how many tokens to sample."""
    prompt, sampled, between = size["lengths"]

    def ids(count: int, *name: int) -> list[int]:
        return random.Random(str((seed, *name))).choices(range(size["vocabulary"]), k=count)

    return [
        [(ids(between, number, turn) if turn else ids(prompt, number // GROUP), sampled) for turn in range(TURNS)]
        for number in range(episodes)
    ]


def play(generator: LocalGenerator, scripts: list) -> list[Segment]:
    segments = [Segment() for _ in scripts]
    for turn in range(TURNS):
        for number, (segment, script) in enumerate(zip(segments, scripts, strict=True)):
            segment.extend(script[turn][0], [])
            generator.submit(Request(str(number), list(segment.token_ids), script[turn][1], number * TURNS + turn))
        while ended := generator.advance():
            for key, completion in ended.items():
                segments[int(key)].extend([], completion.ids)
                segments[int(key)].logprobs += completion.logprobs
    return segments


def plain_logprobs(model, segments: list[Segment]) -> torch.Tensor:
    """All segments have their actions at the same places."""
    ids = torch.tensor([each.token_ids for each in segments], device=DEVICE)
    actions = torch.tensor(segments[0].action_mask, device=DEVICE).nonzero()[:, 0]
    logits = model(input_ids=ids, logits_to_keep=actions - 1, use_cache=False).logits
    return logits.float().log_softmax(-1).gather(2, ids[:, actions, None]).flatten()


def as_samples(segments: list[Segment]) -> list[Sample]:
    return [Sample([each], advantage=(-1) ** number) for number, each in enumerate(segments)]


def timed(work) -> float:
    torch.accelerator.synchronize() if DEVICE == "cuda" else None
    began = time.perf_counter()
    work()
    torch.accelerator.synchronize() if DEVICE == "cuda" else None
    return time.perf_counter() - began


def gaps(size: dict, architecture: str, dtype: str, lora: LoraConfig | None = None, **generating) -> dict:
    """Weights in float32, sampled and scored in `dtype`."""
    policy = random_policy(size, torch.float32, architecture)
    if lora:
        policy.add_lora(lora, 0)
    segments = play(LocalGenerator(policy, "v", 1.0, dtype, **generating), scripts_for(size, GROUP, 0))
    with torch.no_grad():
        plain = torch.cat([plain_logprobs(policy.model, [each]) for each in segments]).cpu()
    trainer = Trainer(policy, OptimizerConfig(precision=dtype), ObjectiveConfig())
    figures = trainer.reinforce(samples := as_samples(segments), LearningRates(1e-5), 1)[1]
    with torch.no_grad():
        moved = torch.cat([plain_logprobs(policy.model, [each]) for each in segments]).cpu() - plain
    return {
        "decoder": policy.decoder,
        "sampler_to_plain": float((torch.cat([each.behaviour_logprobs for each in samples]) - plain).abs().max()),
        "sampler_to_trainer": float(current_gaps(figures.logprobs).abs().max()),
        "gain": float(moved.view(GROUP, -1).sum(1) @ torch.tensor([float(each.advantage) for each in samples])),
    }


def host_syncs_for_a_token(policy: Policy, size: dict) -> float:
    generator, tokens = LocalGenerator(policy, "v", 1.0, "bfloat16"), size["lengths"][1]
    for number in range(GROUP):
        generator.submit(Request(str(number), [number + 1] * 9, tokens, number))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        generator.advance()
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(each.message) for each in caught) / tokens


def plain_training(model, segments: list[Segment], microbatch: int) -> None:
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-6, fused=True)
    for first in range(0, len(segments), microbatch):
        with torch.autocast(DEVICE, torch.bfloat16):
            logprobs = plain_logprobs(model, segments[first : first + microbatch])
        logprobs.mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def speeds(size: dict) -> dict:
    """In bfloat16, with LoRA. Each side is timed twice, on other prompts, and the second counts."""
    policy = random_policy(size, torch.bfloat16)
    policy.add_lora(LoraConfig(), 0)
    found, segments = {}, []
    for seed in (1, 2):
        scripts = scripts_for(size, size["episodes"], seed)
        sampled, segments[:] = sum(count for script in scripts for _, count in script), []
        seconds = timed(lambda s=scripts: segments.extend(play(LocalGenerator(policy, "v", 1.0, "bfloat16"), s)))
        found["sampler"] = sampled / seconds
        # With the adapter off, as if it had been merged at no cost.
        with policy.model.disable_adapter():
            found["generate_cached"] = sampled / timed(lambda s=scripts: generate_turns(policy.model, s))
    tokens = sum(len(each.token_ids) for each in segments)
    trainer = Trainer(policy, OptimizerConfig(precision="bfloat16"), ObjectiveConfig())
    for _ in range(2):
        found["trainer"] = tokens / timed(lambda: trainer.reinforce(as_samples(segments), LearningRates(1e-6), 1))
        found["plain_training"] = max(
            tokens / timed(lambda n=n: plain_training(policy.model, segments, n)) for n in (2, 4)
        )
    found = {name: round(each, 1) for name, each in found.items()}
    return found | {"host_syncs_for_a_token": host_syncs_for_a_token(policy, size) if DEVICE == "cuda" else None}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true", help="Print the figures on one line.")
    parser.add_argument("--size", choices=SIZES, default="large" if DEVICE == "cuda" else "small")
    chosen = parser.parse_args()
    size = SIZES[chosen.size]
    shallow = size | {"shape": (*size["shape"][:2], min(4, size["shape"][2]), *size["shape"][3:])}
    cases = {
        "float32": (gaps(shallow, "qwen3", "float32"), 1e-3),
        "bfloat16": (gaps(shallow, "qwen3", "bfloat16"), 0.2),
        "LoRA in float32": (gaps(shallow, "qwen3", "float32", LoraConfig()), 1e-3),
        "LoRA in bfloat16": (gaps(shallow, "qwen3", "bfloat16", LoraConfig()), 0.2),
        "a cache with room for one": (gaps(shallow, "qwen3", "float32", cache_bytes=1), 1e-3),
        "stock layers": (gaps(shallow, "gemma2", "float32"), 1e-3),
    }
    checks = {
        name: max(each["sampler_to_plain"], each["sampler_to_trainer"]) < limit
        and each["gain"] > 0
        and each["decoder"] in ("fused", "stock")
        for name, (each, limit) in cases.items()
    }
    figures = {"device": DEVICE, "gaps": {name: each for name, (each, _) in cases.items()}}
    figures["tokens_a_second"] = speed = speeds(size)
    figures["host_syncs_for_a_token"] = syncs = speed.pop("host_syncs_for_a_token")
    if DEVICE == "cuda":
        gc.collect()
        figures["device"], figures["peak_gib"] = torch.cuda.get_device_name(), torch.cuda.max_memory_allocated() / 2**30
        checks |= {"one sync a token": syncs <= 1, "memory is freed": torch.cuda.memory_allocated() < 2**28}
    ratios = {
        "sampler": speed["sampler"] / speed["generate_cached"],
        "trainer": speed["trainer"] / speed["plain_training"],
    }
    figures |= {"checks": checks, "ratios": ratios, "ratio": round(min(ratios.values()), 2)}
    print(json.dumps(figures, indent=None if chosen.json else 2))
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
