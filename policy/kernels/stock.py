"""Transformers' own code for a model, with our attention in place of its own."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from tracelake.policy.kernels.attention import Attend, FlatModel, Scoring

_NAME = "tracelake"


class StockModel:
    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self._model = with_dtype(model, dtype)
        self._model.config.get_text_config()._attn_implementation = _NAME

    @staticmethod
    def fits(model: Any) -> bool:
        """Recurrent layers would run from one sequence into the next, and chunked ones count places in the row."""
        config = model.config.get_text_config()
        return (
            model._supports_attention_backend
            and set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
            and {type(each) for each in DynamicCache(config=config).layers} <= {DynamicLayer, DynamicSlidingWindowLayer}
            and not counts_padding(model)
        )

    def __call__(self, ids: Tensor, positions: Tensor, attend: Attend, reads: Tensor) -> Tensor:
        more = {"use_cache": False, "logits_to_keep": reads, "attend": attend}
        logits: Tensor = self._model(input_ids=ids[None], position_ids=positions[None], **more).logits[0]
        return logits


def counts_padding(model: Any) -> bool:
    """Llama 4 scales its queries by their place in the row, and only far into it, where no probe goes."""
    return bool(getattr(model.config.get_text_config(), "attn_temperature_tuning", False))


def reaching(model: FlatModel, position: int) -> FlatModel:
    """Every pass gets one more token, at this position."""

    def extended(ids: Tensor, positions: Tensor, attend: Attend, reads: Tensor) -> Tensor:
        return model(pad(ids, (0, 1)), pad(positions, (0, 1), value=position), attend, reads)

    return extended


def with_dtype(model: nn.Module, dtype: torch.dtype) -> Any:
    """A copy that shares the weights which have that dtype already. Buffers keep theirs, as rotations need."""
    weights = {id(each): nn.Parameter(each.detach().to(dtype), requires_grad=False) for each in model.parameters()}
    return copy.deepcopy(model, weights)


def _attention(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, *_: Any, **named: Any
) -> tuple[Tensor, None]:
    if named.get("s_aux") is not None:
        raise ValueError("attention sinks need the model's own attention")
    if getattr(module.config, "sliding_window", None) and "sliding_window" not in named:
        raise ValueError("only the model's own mask has its window")
    scale = named.get("scaling") or queries.shape[-1] ** -0.5
    states = (each[0].transpose(0, 1) for each in (queries, keys, values))
    outputs = named["attend"](
        module.layer_idx, *states, Scoring(scale, named.get("sliding_window"), named.get("softcap"))
    )
    return outputs.unflatten(1, (queries.shape[1], -1))[None], None


AttentionInterface.register(_NAME, _attention)
