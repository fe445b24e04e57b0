"""One pass's attention: store the new keys and values, then attend within each sequence's slot."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tracelake.policy.kernels.attention import Scoring, attention, causal_mask, fold, unfold

# Long rows are cut, so that their early queries do not go over keys that they cannot see.
_CHUNK_TOKENS = 128
_BATCHED_WIDTHS = (1, 8, 32)
_KEY_STEP, _MAX_SCORES = 16, 2**24


class Span(NamedTuple):
    """Tokens of one sequence that lie side by side in the pass."""

    slot: int
    position: int
    place: int
    size: int


class CachedAttention:
    def __init__(self, pools: Sequence[Tensor], spans: Sequence[Span], writes: Tensor, *, gathers: bool) -> None:
        """`writes` is [slot, position or place, token]. To gather is to copy rows so that one call attends in all."""
        self._pools, self._writes = pools, writes.unbind()
        by_width: dict[int, list[Span]] = defaultdict(list)
        for span in spans:
            by_width[next((width for width in _BATCHED_WIDTHS if width >= span.size), 0)].append(span)
        self._blocks: list[_Alone | _Batched] = []
        chunk = _CHUNK_TOKENS if writes.is_cpu else 8 * _CHUNK_TOKENS
        for width, alike in by_width.items():
            in_place = len(alike) > 1 and _filled_share(alike) > (0.25 if gathers else 0.75)
            if in_place or (width and gathers):
                self._blocks.append(_Batched(alike, writes.device, in_place=in_place))
            else:
                self._blocks += [
                    _Alone(Span(span.slot, span.position + done, span.place + done, min(chunk, span.size - done)))
                    for span in alike
                    for done in range(0, span.size, chunk)
                ]

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        slots, positions, places = self._writes
        key_pool, value_pool = self._pools[2 * layer : 2 * layer + 2]
        key_pool[slots, :, positions] = keys.index_select(0, places)
        value_pool[slots, :, positions] = values.index_select(0, places)
        queries = fold(queries, keys.shape[1])
        outputs = queries.new_zeros(*queries.shape[:-1], values.shape[-1])
        for block in self._blocks:
            block.attend(queries, key_pool, value_pool, outputs, scoring)
        return unfold(outputs)


class _Alone:
    def __init__(self, span: Span) -> None:
        self._span = span
        self._masks: dict[tuple[int, int | None], Tensor] = {}

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, outputs: Tensor, scoring: Scoring) -> None:
        (slot, position, place, size), window = self._span, scoring.window
        first, end = max(0, position + 1 - window) if window else 0, position + size
        heads, _, folded, width = queries.shape
        if size > 1 and (folded, window) not in self._masks:
            positions = torch.arange(position, end, device=queries.device)
            self._masks[folded, window] = causal_mask(positions, range(first, end), folded, window, queries.dtype)
        attended = attention(
            queries.narrow(1, place, size).view(1, heads, -1, width),
            keys[slot : slot + 1, :, first:end],
            values[slot : slot + 1, :, first:end],
            self._masks.get((folded, window)),
            scoring,
        )
        outputs.narrow(1, place, size).view_as(attended).copy_(attended)


class _Batched:
    """One call for many rows: on the slots as they lie, with those between them, or else on a copy."""

    def __init__(self, spans: Sequence[Span], device: torch.device, *, in_place: bool) -> None:
        self._end = -(-max(span.position + span.size for span in spans) // _KEY_STEP) * _KEY_STEP
        rows, own = list(spans), list(range(len(spans)))
        if in_place:
            by_slot = {span.slot: span for span in spans}
            rows = [by_slot.get(slot, spans[0]) for slot in range(min(by_slot), max(by_slot) + 1)]
            own = [span.slot - min(by_slot) for span in spans]
        slots, positions, places, sizes = torch.tensor(rows).to(device, non_blocking=True).T
        self._slots = slice(rows[0].slot, rows[-1].slot + 1) if in_place else slots
        # A short row repeats its last query.
        offsets = torch.arange(max(span.size for span in spans), device=device).minimum(sizes[:, None] - 1)
        self._positions, self._places = positions[:, None] + offsets, places[:, None] + offsets
        self._own = slice(None) if len(own) == len(rows) else torch.tensor(own).to(device, non_blocking=True)
        self._masks: dict[tuple[int, int | None], Tensor] = {}

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, outputs: Tensor, scoring: Scoring) -> None:
        folded, window = queries.shape[2], scoring.window
        if (folded, window) not in self._masks:
            mask = causal_mask(self._positions, range(self._end), folded, window, queries.dtype)
            self._masks[folded, window] = mask[:, None]
        attended = attention(
            queries[:, self._places].transpose(0, 1).flatten(2, 3),
            keys[self._slots, :, : self._end],
            values[self._slots, :, : self._end],
            self._masks[folded, window],
            scoring,
        )
        outputs[:, self._places[self._own]] = attended[self._own].unflatten(2, (-1, folded)).transpose(0, 1)


def _filled_share(spans: Sequence[Span]) -> float:
    """Of the scores that one call on their range of slots would compute. 0 if its mask would be too large."""
    slots = max(span.slot for span in spans) + 1 - min(span.slot for span in spans)
    scores = slots * max(span.size for span in spans) * max(span.position + span.size for span in spans)
    return sum(span.size * (span.position + span.size) for span in spans) / scores if scores < _MAX_SCORES else 0
