"""Attention over a tree of tokens that is laid out as one row."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


class TreeMask(Tensor):
    """Given as the attention mask, it has torch attend along each path of the tree apart, with its causal kernel.

    A real mask would cost the square of the whole row. Its own values mean nothing.
    """

    paths: Tensor
    """[path, position]: places in the row. Padding is on the right, where causal attention hides it."""
    homes: Tensor
    """[place]: where it first lies among the paths' tokens, flattened."""

    @classmethod
    def of(cls, paths: Sequence[list[int]], device: torch.device) -> Self:
        """The paths must be in the order that made the row, so that each adds the next places."""
        width, homes = max(map(len, paths)), list[int]()
        for number, path in enumerate(paths):
            end = number * width + len(path)
            homes += range(end - (path[-1] + 1 - len(homes)), end)
        mask = torch.zeros(1, 1, 1, 1, device=device).as_subclass(cls)
        mask.paths = torch.tensor([path + [0] * (width - len(path)) for path in paths], device=device)
        mask.homes = torch.tensor(homes, device=device)
        return mask

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, given: tuple[Any, ...] = (), named: dict[str, Any] | None = None
    ) -> Any:
        named = named or {}
        with torch._C.DisableTorchFunctionSubclass():
            if function is not scaled_dot_product_attention:
                return function(*given, **named)
            mask = named["attn_mask"]
            # From [1, head, place, width] to [path, head, position, width].
            spread = (
                each[0]
                .transpose(0, 1)
                .index_select(0, mask.paths.flatten())
                .unflatten(0, mask.paths.shape)
                .transpose(1, 2)
                for each in given
            )
            attended = function(*spread, **named | {"attn_mask": None, "is_causal": True})
            return attended.transpose(1, 2).flatten(0, 1).index_select(0, mask.homes).transpose(0, 1)[None]
