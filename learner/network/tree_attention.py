"""Attention over a tree of tokens that is laid out as one row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from tracelake.policy.kernels.attention import causal_mask

# A path that adds more than this share of its own tokens is cheaper under the causal kernel than under a mask.
_MOSTLY_NEW = 0.7
_PIECE_TOKENS = 512


@dataclass(frozen=True)
class _Block:
    """Paths that go through attention together. Places in the row are [path, position], and -1 is padding."""

    queries: Tensor
    keys: Tensor
    mask: Tensor | None

    @classmethod
    def whole(cls, paths: Sequence[list[int]], device: torch.device) -> Self:
        width = max(map(len, paths))
        places = torch.tensor([path + [-1] * (width - len(path)) for path in paths], device=device)
        return cls(places, places, None)

    @classmethod
    def tails(cls, paths: Sequence[list[int]], length: int, device: torch.device) -> Self:
        """Only the last tokens ask. Along a path the places rise, so they tell what a token may see."""
        width = max(map(len, paths))
        keys = torch.tensor([[-1] * (width - len(path)) + path for path in paths], device=device)
        asking, seen = keys[:, None, -length:, None], keys[:, None, None, :]
        return cls(keys[:, -length:], keys, (seen <= asking) & ((seen >= 0) | (asking < 0)))


class Pieces:
    """For a tree with too many long paths to spread out at once. The backward pass gathers each piece's keys again."""

    def __init__(self, paths: Sequence[list[int]], device: torch.device) -> None:
        self._seen, self._sizes = list[Tensor](), list[int]()
        for path, added in zip(paths, added_by(paths), strict=True):
            places = torch.tensor(path, device=device)
            for start in range(len(path) - added, len(path), _PIECE_TOKENS):
                self._seen.append(places[: start + _PIECE_TOKENS])
                self._sizes.append(len(self._seen[-1]) - start)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float | None, window: int | None) -> Tensor:
        """All are [1, head, place, width]."""

        def piece(asking: Tensor, keys: Tensor, values: Tensor, seen: Tensor) -> Tensor:
            positions = torch.arange(len(seen) - asking.shape[2], len(seen), device=seen.device)
            mask = causal_mask(positions, range(len(seen)), 1, window, asking.dtype)
            folded = asking.shape[1] // keys.shape[1]
            keys, values = (each.index_select(2, seen).repeat_interleave(folded, 1) for each in (keys, values))
            return scaled_dot_product_attention(asking, keys, values, mask, scale=scale)

        pieces = zip(queries.split(self._sizes, 2), self._seen, strict=True)
        return torch.cat([checkpoint(piece, own, keys, values, seen, use_reentrant=False) for own, seen in pieces], 2)


def added_by(paths: Sequence[list[int]]) -> list[int]:
    """How many places each path adds to the row, if they are in the order that made it."""
    return [last - before for before, last in pairwise([-1, *(path[-1] for path in paths)])]


class TreeMask(Tensor):
    """Given as the attention mask, it has torch attend along each path of the tree apart.

    A real mask would cost the square of the whole row. Its own values mean nothing.
    """

    blocks: list[_Block]
    homes: Tensor
    """[place]: one of the blocks' queries, counted through all of them, that stands for it."""
    pieces: Pieces | None = None
    """In place of those two."""

    @classmethod
    def of(cls, paths: Sequence[list[int]], device: torch.device, *, wide: bool = False) -> Self:
        mask, added = torch.zeros(1, 1, 1, 1, device=device).as_subclass(cls), added_by(paths)
        if wide:
            mask.pieces = Pieces(paths, device)
            return mask
        whole = [path for path, count in zip(paths, added, strict=True) if count > _MOSTLY_NEW * len(path)]
        tails = [(path, count) for path, count in zip(paths, added, strict=True) if count <= _MOSTLY_NEW * len(path)]
        mask.blocks = [_Block.whole(whole, device)]
        if tails:
            mask.blocks.append(_Block.tails([path for path, _ in tails], max(count for _, count in tails), device))
        queries = torch.cat([block.queries.flatten() for block in mask.blocks])
        homes = queries.new_zeros(paths[-1][-1] + 2)
        mask.homes = homes.scatter_reduce(0, queries + 1, torch.arange(len(queries), device=device), "amax")[1:]
        return mask

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, given: tuple[Any, ...] = (), named: dict[str, Any] | None = None
    ) -> Any:
        named = named or {}
        with torch._C.DisableTorchFunctionSubclass():
            if function is not scaled_dot_product_attention:
                return function(*given, **named)
            (queries, keys, values), tree = given, named["attn_mask"]
            if tree.pieces:
                return tree.pieces.attend(queries, keys, values, named.get("scale"), None)
            attended = [
                function(
                    _spread(queries, block.queries),
                    _spread(keys, block.keys),
                    _spread(values, block.keys),
                    **named | {"attn_mask": block.mask, "is_causal": block.mask is None},
                )
                for block in tree.blocks
            ]
            answers = torch.cat([each.transpose(1, 2).flatten(0, 1) for each in attended])
            return answers.index_select(0, tree.homes).transpose(0, 1)[None]


def _spread(states: Tensor, places: Tensor) -> Tensor:
    """From [1, head, place, width] to [path, head, position, width]."""
    picked: Tensor = states[0].transpose(0, 1).index_select(0, places.clamp(min=0).flatten()).unflatten(0, places.shape)
    return picked.transpose(1, 2)
