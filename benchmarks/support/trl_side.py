"""TRL's GRPO on the lookup task. It runs in TRL's own virtual environment, and prints its figures as JSON."""

import ctypes
import itertools
import json
import sys
import tempfile
import time

import lookup_text
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|assistant|>",
    "fields": {
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": "<|end|>", "content": "text"},
    },
}
calls = itertools.count()


def look(key: str) -> str:
    """Look a record up.

    Args:
        key: Its key.
    """
    next(calls)
    return f"step 1: {lookup_text.record(key)}"


def noise(completions, **_):
    return [lookup_text.reward(str(each)) for each in completions]


class Clock(TrainerCallback):
    began = ended = None

    def on_train_begin(self, *_, **__):
        self.began = time.perf_counter()

    def on_step_end(self, *_, **__):
        self.ended = time.perf_counter()


def main(model, turns, batch, group, updates, microbatch, threads, max_tokens):
    torch.set_num_threads(threads)
    # The allocator settings that tracelake makes for itself.
    ctypes.CDLL(None).mallopt(-1, -1)
    ctypes.CDLL(None).mallopt(-4, 0)
    tokenizer = AutoTokenizer.from_pretrained(model, pad_token="<|end|>")
    tokenizer.response_template = RESPONSE_TEMPLATE
    system = {"role": "system", "content": lookup_text.INSTRUCTIONS}
    prompts = [[system, {"role": "user", "content": lookup_text.prompt(f"train-{n}")}] for n in range(1000)]
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            per_device_train_batch_size=microbatch,
            gradient_accumulation_steps=batch // microbatch,
            num_generations=group,
            max_steps=updates,
            max_completion_length=max_tokens,
            max_tool_calling_iterations=turns - 1,
            learning_rate=1e-6,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
            noise,
            config,
            Dataset.from_dict({"prompt": prompts}),
            processing_class=tokenizer,
            tools=[look] if turns > 1 else None,
            callbacks=[clock := Clock()],
        )
        trainer.train()
    episodes = batch * updates
    figures = {
        "rate": episodes / (clock.ended - clock.began),
        "turns": 1 + next(calls) / episodes,
        "tokens": trainer.state.num_input_tokens_seen / episodes,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
