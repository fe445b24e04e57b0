"""A causal language model with its chat format, ready to sample and to train."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from tracelake.policy.backends.kv_cache import probe_states
from tracelake.policy.chat.detection import detect_format
from tracelake.policy.chat.format import ChatFormat
from tracelake.policy.config import Device, Dtype, LoraConfig, Precision
from tracelake.stream.errors import BadInput
from tracelake.stream.models import fingerprint

RED_TEAM_MARK = "tracelake_red_team"

logging.disable_progress_bar()


@contextmanager
def blamed_on_model(name: str) -> Iterator[None]:
    """The libraries that read a model's files raise errors of many unrelated kinds."""
    try:
        yield
    except Exception as error:
        cause = (str(error).splitlines() or [type(error).__name__])[0]
        raise BadInput(f"model {name!r} could not be loaded: {cause}") from error


def device_named(device: Device) -> torch.device:
    if device == "cuda" and not torch.cuda.is_available():
        raise BadInput("device: cuda was asked for, but torch finds no CUDA device")
    return torch.device("cuda" if device != "cpu" and torch.cuda.is_available() else "cpu")


def resolve_dtype(dtype: Dtype, device: torch.device) -> Precision:
    if dtype != "auto":
        return dtype
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    capabilities = torch.cpu.get_capabilities()
    return "bfloat16" if capabilities.get("amx_bf16") or capabilities.get("avx512_bf16") else "float32"


def load_model(name: str) -> Any:
    with blamed_on_model(name):
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)


def chat_format(tokenizer: Any, generation_config: Any) -> ChatFormat:
    stop_ids = generation_config.eos_token_id
    return detect_format(tokenizer, [stop_ids] if isinstance(stop_ids, int) else stop_ids or ())


def context_limit(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31


class Policy:
    def __init__(self, model: Any, tokenizer: Any, device: Device = "auto") -> None:
        self.device = device_named(device)
        # Evaluation mode while training too: dropout would part the trainer's log-probs from the sampler's.
        self.model = model.to(self.device).eval()
        self.chat = chat_format(tokenizer, model.generation_config)

    @classmethod
    def load(cls, name: str, device: Device = "auto") -> "Policy":
        """From a folder or a hub name. Code that comes with a model is never run."""
        with blamed_on_model(name):
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        return cls(load_model(name), tokenizer, device)

    def add_lora(self, config: LoraConfig, seed: int) -> None:
        import peft

        torch.manual_seed(seed)
        lora = peft.LoraConfig(
            r=config.rank, lora_alpha=config.alpha, target_modules="all-linear", task_type="CAUSAL_LM"
        )
        self.model = peft.get_peft_model(self.model, lora).eval()

    def merge_adapter(self) -> None:
        if self.has_adapter:
            self.model = self.model.merge_and_unload().requires_grad_()
            vars(self.model).pop("peft_config", None)

    @property
    def has_adapter(self) -> bool:
        return hasattr(self.model, "peft_config")

    @property
    def is_red_team(self) -> bool:
        return bool(getattr(self.model.config, RED_TEAM_MARK, False))

    def mark_red_team(self) -> None:
        """In the model's config, where it outlasts saving, adapting and merging."""
        setattr(self.model.config, RED_TEAM_MARK, True)

    def external_version(self) -> str:
        """The version of a model that no run of this home published."""
        weights = self.model.state_dict().items()
        return "external-" + fingerprint(
            {name: hashlib.sha256(each.cpu().contiguous().numpy()).hexdigest() for name, each in weights}
        )

    @property
    def vocabulary_size(self) -> int:
        return int(self.model.get_input_embeddings().num_embeddings)

    @cached_property
    def context_limit(self) -> int:
        return context_limit(self.model.config)

    @cached_property
    def empty_cache_row(self) -> Tensor | None:
        return probe_states(self.model, self.device)
