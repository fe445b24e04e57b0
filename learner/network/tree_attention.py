"""Attention over a tree of tokens that is laid out as one row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# A path that adds more than this share of its own tokens is cheaper under the causal kernel than under a mask.
_MOSTLY_NEW = 0.7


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


class TreeMask(Tensor):
    """Given as the attention mask, it has torch attend along each path of the tree apart.

    A real mask would cost the square of the whole row. Its own values mean nothing.
    """

    blocks: list[_Block]
    homes: Tensor
    """[place]: one of the blocks' queries, counted through all of them, that stands for it."""

    @classmethod
    def of(cls, paths: Sequence[list[int]], device: torch.device) -> Self:
        """The paths must be in the order that made the row, so that each adds the next places."""
        added = [last - before for before, last in pairwise([-1, *(path[-1] for path in paths)])]
        whole = [path for path, count in zip(paths, added, strict=True) if count > _MOSTLY_NEW * len(path)]
        tails = [(path, count) for path, count in zip(paths, added, strict=True) if count <= _MOSTLY_NEW * len(path)]
        mask = torch.zeros(1, 1, 1, 1, device=device).as_subclass(cls)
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
