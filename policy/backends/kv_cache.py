"""The keys and values of many sequences, in a pool of bounded size. What several begin with is computed once."""

import math
import mmap
from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tracelake.core.sequences import shared_length
from tracelake.policy.backends.sequences import Read, Tokens

_LENGTH_STEP = 256
# A copy from another slot is not worth the search for fewer tokens than this.
_COPIED_FROM = 4
_MAPPED_FROM_BYTES = 2**23


@dataclass(eq=False)
class Slot:
    index: int
    tokens: Tokens = ""
    owners: set[str] = field(default_factory=set)
    """The episodes that will go on from it. Without any it may be taken, and until then it can be copied from."""
    used_at: int = 0


class KvCache:
    def __init__(self, examples: Sequence[Tensor], max_bytes: int) -> None:
        """`examples` has one token's keys, then its values, as [head, width] for each layer in turn."""
        self.pools = [each.new_empty(0, each.shape[0], 0, each.shape[1]) for each in examples]
        """[slot, head, position, width]"""
        self._max_tokens = max_bytes // sum(each.nbytes for each in examples)
        self._clock = 0
        self._slots: list[Slot] = []
        self._owned: dict[str, Slot] = {}

    def room(self, length: int) -> int:
        """How many sequences of this length it can hold at once. One is always let in."""
        return max(1, self._max_tokens // self._width_for(length))

    def forget(self, key: str) -> None:
        if slot := self._owned.pop(key, None):
            slot.owners.remove(key)

    def claim(self, reads: Sequence[Read]) -> Iterator[Slot]:
        """For each read in turn a slot of its own, cut to the longest start of it that any slot holds."""
        self._reserve(len(self._slots), max(len(read.tokens) for read in reads))
        self._clock += 1
        order = sorted(self._slots, key=lambda slot: slot.tokens)
        held = [slot.tokens for slot in order]
        for read in reads:
            usable = read.tokens[: -read.wanted]
            source = own = self._owned.get(read.keys[0])
            known = shared_length(own.tokens, usable) if own else 0
            if len(usable) - known >= (_COPIED_FROM if known else 1):
                place = bisect(held, usable)
                for other in order[max(place - 1, 0) : place + 1]:
                    if (length := shared_length(other.tokens, usable)) > known:
                        source, known = other, length
            for key in read.keys:
                self.forget(key)
            slot = own if own and not own.owners else self._vacant()
            slot.tokens, slot.used_at = usable[: shared_length(slot.tokens, usable)], self._clock
            self.extend(slot, source or slot, usable)
            slot.owners.update(read.keys)
            self._owned.update(dict.fromkeys(read.keys, slot))
            yield slot

    def extend(self, slot: Slot, source: Slot, tokens: Tokens) -> None:
        """Copy what `source` has of these tokens, beyond the start that `slot` has."""
        if (end := shared_length(source.tokens, tokens)) > (start := len(slot.tokens)):
            for pool in self.pools:
                pool[slot.index, :, start:end] = pool[source.index, :, start:end]
            slot.tokens = tokens[:end]

    def _vacant(self) -> Slot:
        """A free slot, else a new one, else the one that has waited longest."""
        slot = min(self._slots, key=lambda slot: (bool(slot.owners), slot.used_at), default=None)
        if slot is None or (slot.owners and len(self._slots) < self.room(0)):
            self._reserve(len(self._slots) + 1, 0)
            self._slots.append(slot := Slot(len(self._slots)))
        self._evict(slot)
        return slot

    def _evict(self, slot: Slot) -> None:
        for key in list(slot.owners):
            self.forget(key)

    def _width_for(self, length: int) -> int:
        width = self.pools[0].shape[2]
        return width if length <= width else -(-(length + length // 4) // _LENGTH_STEP) * _LENGTH_STEP

    def _reserve(self, count: int, length: int) -> None:
        allocated, width = len(self.pools[0]), self._width_for(length)
        if count <= allocated and width == self.pools[0].shape[2]:
            return
        allocated = min(allocated if count <= allocated else max(8, 2 * allocated), self.room(length))
        while len(self._slots) > allocated:
            self._evict(self._slots.pop())
        kept, used = len(self._slots), max((len(slot.tokens) for slot in self._slots), default=0)
        for place, old in enumerate(self.pools):
            # Batched attention reads the unused ends of slots too, and no mask hides a NaN.
            self.pools[place] = new = _zeros(old, allocated, old.shape[1], width, old.shape[3])
            new[:kept, :, :used] = old[:kept, :, :used]


def _zeros(like: Tensor, *shape: int) -> Tensor:
    """A mapping takes memory only where it is written, and returns it. The heap would keep each outgrown pool."""
    if like.device.type != "cpu" or (size := math.prod(shape) * like.element_size()) < _MAPPED_FROM_BYTES:
        return like.new_zeros(shape)
    return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=like.dtype).view(shape)
