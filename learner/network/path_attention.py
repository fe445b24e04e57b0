"""The fused layers' attention along the paths of a tree."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from tracelake.learner.network.tree_attention import Pieces, added_by
from tracelake.policy.kernels.attention import Attend, Scoring, causal_mask, fold, unfold

_CHUNK_TOKENS = 128


class _Chunk(NamedTuple):
    queries: slice
    """Among the row's folded queries."""
    keys: slice
    """Among the keys of all paths, laid end to end."""
    mask: Tensor


def path_attention(paths: list[list[int]], device: torch.device) -> Attend:
    return _OnCpu(paths) if device.type == "cpu" else _OnGpu(paths, device)


def piece_attention(pieces: Pieces) -> Attend:
    def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        query, key, value = (each.transpose(0, 1)[None] for each in (queries, keys, values))
        return unfold(pieces.attend(query, key, value, scoring.scale, scoring.window)[0])

    return attend


class _OnGpu:
    """One call for each path. Its kernels skip the masked keys by themselves."""

    def __init__(self, paths: list[list[int]], device: torch.device) -> None:
        self._places = torch.tensor([place for path in paths for place in path], device=device)
        self._lengths = [len(path) for path in paths]
        self._added = added_by(paths)

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        folded, outputs = queries.shape[1] // keys.shape[1], []
        seen = (each.index_select(0, self._places).repeat_interleave(folded, 1) for each in (keys, values))
        for states in zip(queries.split(self._added), *(each.split(self._lengths) for each in seen), strict=True):
            added, length = len(states[0]), len(states[1])
            mask: Tensor = causal_lower_right(added, length)
            if scoring.window and scoring.window < length:
                positions = torch.arange(length - added, length, device=queries.device)
                mask = causal_mask(positions, range(length), 1, scoring.window, queries.dtype)
            query, key, value = (each.transpose(0, 1)[None] for each in states)
            outputs.append(unfold(scaled_dot_product_attention(query, key, value, mask, scale=scoring.scale)[0]))
        return torch.cat(outputs)


class _OnCpu:
    """A chunk at a time, so that little goes into masked keys, and with a backward pass twice as fast as torch's."""

    def __init__(self, paths: list[list[int]]) -> None:
        self._paths, self._places = paths, torch.tensor([place for path in paths for place in path])
        self._chunks: dict[int | None, list[_Chunk]] = {}

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        queries = fold(queries, keys.shape[1])
        if (window := scoring.window) not in self._chunks:
            self._chunks[window] = self._cut(queries.shape[2], window, queries.dtype)
        keys, values = (each.transpose(0, 1).index_select(1, self._places) for each in (keys, values))
        outputs = _Chunked.apply(queries.flatten(1, 2), keys, values, self._chunks[window], scoring.scale)
        return unfold(outputs.view_as(queries))

    def _cut(self, folded: int, window: int | None, dtype: torch.dtype) -> list[_Chunk]:
        longest = max(map(len, self._paths))
        # Every chunk's mask is a part of this one, moved along the diagonal.
        ahead = torch.arange(longest, longest + _CHUNK_TOKENS)
        mask = causal_mask(ahead, range(longest + _CHUNK_TOKENS), folded, window, dtype)
        chunks, first_key = [], 0
        for path, (before, last) in zip(self._paths, pairwise([-1, *(path[-1] for path in self._paths)]), strict=True):
            for start in range(len(path) - (last - before), len(path), _CHUNK_TOKENS):
                size = min(_CHUNK_TOKENS, len(path) - start)
                queries = slice(path[start] * folded, (path[start] + size) * folded)
                own_mask = mask[: size * folded, longest - start : longest + size]
                chunks.append(_Chunk(queries, slice(first_key, first_key + start + size), own_mask))
            first_key += len(path)
        return chunks


class _Chunked(torch.autograd.Function):
    """Queries, keys and values are [key head, token, width]."""

    @staticmethod
    def forward(context: Any, queries: Tensor, keys: Tensor, values: Tensor, *settings: Any) -> Tensor:
        context.save_for_backward(queries, keys, values)
        context.settings = chunks, scale = settings
        attended = [
            scaled_dot_product_attention(
                queries[None, :, own], keys[None, :, seen], values[None, :, seen], mask, scale=scale
            )
            for own, seen, mask in chunks
        ]
        return torch.cat(attended, 2)[0]

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        [gradient], (queries, keys, values), (chunks, scale) = gradients, context.saved_tensors, context.settings
        # Softmax ignores what all keys have in common, and bfloat16 rounds the scores less without it.
        keys, values = (each - each.mean(1, keepdim=True) for each in (keys, values))
        to_queries = torch.empty_like(queries)
        to_keys, to_values = (torch.zeros(each.mT.shape) for each in (keys, values))
        for own, seen, mask in chunks:
            for head, asking in enumerate(queries[:, own] * scale):
                head_keys, head_values, to_outputs = keys[head, seen], values[head, seen], gradient[head, own]
                weights = (asking @ head_keys.T).add_(mask).softmax(-1)
                to_scores = torch._softmax_backward_data(to_outputs @ head_values.T, weights, -1, weights.dtype)
                to_queries[head, own] = to_scores @ head_keys
                to_keys[head, :, seen].add_(asking.T @ to_scores)
                to_values[head, :, seen].add_(to_outputs.T @ weights)
        return to_queries.mul_(scale), to_keys.mT.to(keys.dtype), to_values.mT.to(values.dtype), None, None
