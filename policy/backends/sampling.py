"""Drawing tokens by their cumulative probabilities, from uniform numbers that the caller supplies."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from tracelake.core.errors import TracelakeError

_BLOCK = 128


def sample(logits: Tensor, rows: list[int], draws: list[float], temperature: float) -> tuple[list[int], list[float]]:
    """A token and its log-prob for each draw, from that row of the logits. It waits for the device once."""
    probabilities = (logits if temperature in (0, 1) else logits.float() / temperature).softmax(-1, torch.float32)
    given = torch.tensor([rows, draws], dtype=torch.float64).to(logits.device, non_blocking=True)
    places = given[0].long()
    tokens = _drawn(probabilities, places, given[1]) if temperature else probabilities.argmax(-1)[places]
    ids, logprobs = torch.stack([tokens.float(), probabilities[places, tokens].log()]).tolist()
    if not math.isfinite(sum(logprobs)):
        raise TracelakeError("the model's output is not finite: its weights have diverged")
    return [*map(int, ids)], logprobs


def _drawn(probabilities: Tensor, rows: Tensor, draws: Tensor) -> Tensor:
    """First a block of the vocabulary and then a token in it, as a running sum over all of it is slow."""
    size = probabilities.shape[1]
    blocks = (pad(probabilities, (0, -size % _BLOCK)) if size % _BLOCK else probabilities).unflatten(1, (-1, _BLOCK))
    block, rest = _search(blocks.sum(-1)[rows], draws)
    return (block * _BLOCK + _search(blocks[rows, block], rest)[0]).clamp(max=size - 1)


def _search(weights: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """The part that each draw falls into, and how far into it."""
    ends = pad(weights.cumsum(-1, dtype=torch.float64), (1, 0))
    targets = draws[:, None].clamp(max=1 - 1e-12) * ends[:, -1:]
    after = torch.searchsorted(ends, targets, right=True).clamp(1, weights.shape[1])
    low, high = ends.gather(1, after - 1), ends.gather(1, after)
    return after[:, 0] - 1, ((targets - low) / (high - low))[:, 0]
