"""What the sampler's and the trainer's attention share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention


class Scoring(NamedTuple):
    scale: float
    window: int | None = None
    softcap: float | None = None


class Attend(Protocol):
    """From queries, keys and values as [token, head, width] to outputs as [token, head times width]."""

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor: ...


FlatModel = Callable[[Tensor, Tensor, Attend, Tensor], Tensor]
"""From ids, positions, attention and the places to read, to the logits at those places."""


def attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scoring: Scoring) -> Tensor:
    if not scoring.softcap:
        return scaled_dot_product_attention(queries, keys, values, mask, scale=scoring.scale)
    scores = (queries @ keys.mT * (scoring.scale / scoring.softcap)).tanh() * scoring.softcap
    return torch.softmax(scores if mask is None else scores + mask, -1) @ values


@contextmanager
def without_cudnn() -> Iterator[None]:
    """cuDNN plans its attention anew for each shape, which takes longer than a pass, and ours hardly ever repeat."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        yield


def fold(queries: Tensor, key_heads: int) -> Tensor:
    """To [key head, token, its query heads, width]. Heads that share keys then go through one matrix product."""
    return torch.unflatten(queries, 1, (key_heads, -1)).transpose(0, 1).contiguous()


def unfold(outputs: Tensor) -> Tensor:
    return outputs.transpose(0, 1).flatten(1)


def causal_mask(positions: Tensor, keys: range, folded: int, window: int | None, dtype: torch.dtype) -> Tensor:
    """[..., query times `folded`, key], to add to the scores."""
    distance = positions[..., None] - torch.arange(keys.start, keys.stop, device=positions.device)
    hidden = (distance < 0) | (distance >= window) if window else distance < 0
    mask = torch.zeros_like(distance, dtype=dtype).masked_fill_(hidden, -torch.inf)
    return mask.repeat_interleave(folded, -2)
