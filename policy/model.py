"""A causal language model with its chat format, ready to sample and to train."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D
from transformers.utils import logging

from tracelake.core.errors import BadInput
from tracelake.core.types import fingerprint
from tracelake.policy.chat.detection import detect_format
from tracelake.policy.chat.format import ChatFormat
from tracelake.policy.config import Device, Dtype, LoraConfig, Precision
from tracelake.policy.kernels.llama import FusedLlama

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


def use_threads(count: int | None) -> None:
    if count:
        torch.set_num_threads(count)


@contextmanager
def threads_restored() -> Iterator[None]:
    """The number is the whole process's, which may be a user's."""
    before = torch.get_num_threads()
    try:
        yield
    finally:
        use_threads(before)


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


def load_model(name: str, dtype: torch.dtype = torch.float32) -> Any:
    with blamed_on_model(name):
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False)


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

        self.decoder: str | None = None
        """Which way of decoding suits this architecture, once that has been tried."""

    @property
    def model(self) -> Any:
        return self._model

    @model.setter
    def model(self, model: Any) -> None:
        self._model = model
        self._fused: dict[Precision, FusedLlama] = {}

    @classmethod
    def load(cls, name: str, device: Device = "auto", dtype: Dtype = "float32") -> "Policy":
        """From a folder or a hub name. Code that comes with a model is never run."""
        with blamed_on_model(name):
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        return cls(load_model(name, getattr(torch, resolve_dtype(dtype, device_named(device)))), tokenizer, device)

    def add_lora(self, config: LoraConfig, seed: int) -> None:
        import peft

        torch.manual_seed(seed)
        where: dict[str, Any] = {"target_modules": "all-linear"}
        if config.layers:
            where = {"target_modules": _linear_names(self.model), "layers_to_transform": self._upper(config.layers)}
        lora = peft.LoraConfig(r=config.rank, lora_alpha=config.alpha, task_type="CAUSAL_LM", **where)
        self.model = peft.get_peft_model(self.model, lora).eval()

    def _upper(self, count: int) -> list[int]:
        layers = self.model.config.get_text_config().num_hidden_layers
        if count > layers:
            raise BadInput(f"lora.layers: the model has {layers} layers, not {count}")
        return list(range(layers - count, layers))

    def fused(self, precision: Precision) -> FusedLlama:
        """With the weights as they are now. Only those that can have changed are merged and packed again."""
        if precision in self._fused:
            self._fused[precision].refresh()
        else:
            self._fused[precision] = FusedLlama(self.model, getattr(torch, precision))
        return self._fused[precision]

    def probe_ids(self, length: int) -> list[int]:
        """Arbitrary ordinary tokens. A fixed one may be padding, whose embedding of zeros hides every fault."""
        return random.Random(length).choices(range(self.vocabulary_size // 2), k=length)

    @torch.no_grad()
    def plain_logits(self, ids: list[int]) -> Tensor:
        """[token, vocabulary], from Transformers alone: no batch, padding or cache."""
        logits: Tensor = self.model(input_ids=torch.tensor([ids], device=self.device), use_cache=False).logits[0]
        return logits

    def is_close(self, logits: Tensor, plain: Tensor, dtype: torch.dtype) -> bool:
        """Whether rounding explains the difference."""
        tolerance = 1e-3 if dtype == plain.dtype == torch.float32 else 0.2
        found, expected = (each.float() - each.float().mean(-1, keepdim=True) for each in (logits, plain))
        return bool(torch.dist(found, expected) <= tolerance * expected.norm())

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
        return "external-" + fingerprint({name: hashlib.sha256(_as_bytes(each)).hexdigest() for name, each in weights})

    @property
    def vocabulary_size(self) -> int:
        return int(self.model.get_input_embeddings().num_embeddings)

    @cached_property
    def context_limit(self) -> int:
        return context_limit(self.model.config)

    @cached_property
    def rope_boundary(self) -> int | None:
        """Under LongRoPE, the length past which all of a sequence is rotated in another way."""
        rope = getattr(self.model.config.get_text_config(), "rope_parameters", None) or {}
        return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def _linear_names(model: Any) -> list[str]:
    head, kinds = model.get_output_embeddings(), (torch.nn.Linear, Conv1D)
    found = (name for name, each in model.named_modules() if isinstance(each, kinds) and each is not head)
    return sorted({name.rpartition(".")[2] for name in found})


def _as_bytes(weight: Tensor) -> Any:
    """NumPy has no bfloat16."""
    return weight.cpu().contiguous().flatten().view(torch.uint8).numpy()
