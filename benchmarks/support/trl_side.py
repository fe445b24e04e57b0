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
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

calls = itertools.count()


def look(key: str) -> str:
    """Look a record up.

    Args:
        key: Its key.
    """
    next(calls)
    return lookup_text.record(key)


def noise(completions, **_):
    return [lookup_text.reward(str(each)) for each in completions]


class Clock(TrainerCallback):
    began = ended = None

    def on_train_begin(self, *_, **__):
        self.began = time.perf_counter()

    def on_step_end(self, *_, **__):
        self.ended = time.perf_counter()


def main(model, turns, batch, group, updates, microbatch, threads, max_tokens, dtype, lora):
    torch.set_num_threads(threads)
    # The allocator settings that tracelake makes for itself.
    ctypes.CDLL(None).mallopt(-1, -1)
    ctypes.CDLL(None).mallopt(-4, 0)
    tokenizer = AutoTokenizer.from_pretrained(model)
    policy = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    layers = range(policy.config.num_hidden_layers)[-lora["layers"] :]
    linear = sorted({name.rpartition(".")[2] for name, _ in policy.named_modules() if name.endswith("_proj")})
    adapter = LoraConfig(
        r=lora["rank"],
        lora_alpha=lora["alpha"],
        target_modules=linear,
        layers_to_transform=[*layers],
        task_type="CAUSAL_LM",
    )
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
            bf16=dtype == "bfloat16",
            gradient_checkpointing=False,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            policy,
            noise,
            config,
            Dataset.from_dict({"prompt": prompts}),
            processing_class=tokenizer,
            tools=[look],
            peft_config=adapter,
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
