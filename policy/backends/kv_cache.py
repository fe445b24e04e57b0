"""A key-value cache that is written in place, and whose rows can be kept from one turn to the next."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer


def probe_states(model: nn.Module, device: torch.device) -> Tensor | None:
    """An empty row of this model's cache, as [layer, key or value, head, token, width].

    None unless every layer attends to all earlier tokens and has keys and values of one shape. Sliding
    windows and recurrent layers count padding as tokens, so their caches cannot be cut and joined.
    """
    with torch.no_grad():
        output = model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=device), use_cache=True)
    cache = getattr(output, "cache", None)
    if not isinstance(cache, DynamicCache) or any(type(layer) is not DynamicLayer for layer in cache.layers):
        return None
    states: list[Any] = [getattr(layer, name) for layer in cache.layers for name in ("keys", "values")]
    if any(state is None or state.shape != states[0].shape for state in states):
        return None
    return torch.unflatten(torch.cat(states), 0, (-1, 2))[..., :0, :]


class _InPlaceLayer(DynamicLayer):
    """The stock layer copies all of its past at every token, which costs as much as the model does."""

    def __init__(self, room: Tensor, length: int) -> None:
        DynamicLayer.__init__(self)
        self._room = room
        self.is_initialized = True
        self.keys, self.values = room[..., :length, :]
        self._length = length

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start, self._length = self._length, self._length + key_states.shape[-2]
        self._room[0, ..., start : self._length, :] = key_states
        self._room[1, ..., start : self._length, :] = value_states
        keys, values = self._room[..., : self._length, :]
        self.keys, self.values = keys, values
        return keys, values

    def get_seq_length(self) -> int:
        return self._length


class BatchCache:
    """Rows of different lengths, aligned on the right, with room for `spare` more tokens."""

    def __init__(self, rows: Sequence[Tensor], spare: int) -> None:
        layers, _, heads, _, width = rows[0].shape
        lengths = [row.shape[-2] for row in rows]
        length = max(lengths)
        self._starts = [length - each for each in lengths]
        self._room = rows[0].new_empty(layers, 2, len(rows), heads, length + spare, width)
        self._room[..., : max(self._starts), :] = 0
        self._rows = self._room.unbind(2)
        for room, start, row in zip(self._rows, self._starts, rows, strict=True):
            room[..., start:length, :] = row
        self.cache = Cache(layers=[_InPlaceLayer(room, length) for room in self._room])
        places = torch.arange(length + spare, device=self._room.device)
        self._positions = places - places.new_tensor(self._starts)[:, None]

    def inputs(self, count: int) -> dict[str, Any]:
        """What the model needs, beside the ids, to read `count` more tokens in each row."""
        start = self.cache.get_seq_length()
        return {
            "cache": self.cache,
            "use_cache": True,
            "attention_mask": self._positions[:, : start + count] >= 0,
            "position_ids": self._positions[:, start : start + count],
        }

    def row(self, index: int, length: int) -> Tensor:
        """The first tokens of one row, without its padding. It is a view, which keeps the whole batch alive."""
        return self._rows[index].narrow(-2, self._starts[index], length)
