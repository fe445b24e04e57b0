"""Decoding with the new tokens of all sequences in one row, so that none is padding and none is computed twice."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from tracelake.core.sequences import shared_length
from tracelake.policy.backends.cached_attention import CachedAttention, Span
from tracelake.policy.backends.kv_cache import KvCache, Slot
from tracelake.policy.backends.sequences import Decoder, Read
from tracelake.policy.kernels.attention import FlatModel, Scoring, without_cudnn

_PASS_TOKENS = 1024
_GPU_PASS_TOKENS = 8192
# With fewer values than this for a token in a layer, copying a row costs less than a call for it.
_GATHERED_BELOW = 128


class FlatDecoder(Decoder):
    takes_drafts = keeps_states = True

    def __init__(self, model: FlatModel, device: torch.device, cache_bytes: int | None = None) -> None:
        self._model, self._device = model, device
        self._pass_tokens = _PASS_TOKENS if device.type == "cpu" else _GPU_PASS_TOKENS
        examples = _one_token_s_states(model, device)
        self._gathers = device.type != "cpu" or examples[0].numel() < _GATHERED_BELOW
        self._cache = KvCache(examples, cache_bytes or _spare_bytes(device))

    def room(self, length: int) -> int:
        return self._cache.room(length)

    def forget(self, key: str) -> None:
        self._cache.forget(key)

    def read(self, reads: Sequence[Read]) -> Tensor:
        # Every copy between slots is made before any slot is written to.
        claimed = list(zip(reads, self._cache.claim(reads), strict=True))
        logits, batch, finished = [], _Pass(), None
        for place, (read, slot) in enumerate(claimed):
            if len(batch.ids) >= self._pass_tokens:
                logits.append(self._run(batch))
                batch, finished = _Pass(), claimed[place - 1][1]
            if finished:
                self._cache.extend(slot, finished, read.tokens[: -read.wanted])
            while len(read.tokens) - read.wanted - len(slot.tokens) > 2 * self._pass_tokens:
                (part := _Pass()).add(Read(read.tokens[: len(slot.tokens) + self._pass_tokens], 1, ()), slot)
                self._run(part)
            batch.add(read, slot)
        logits.append(self._run(batch))
        return torch.cat(logits) if len(logits) > 1 else logits[0]

    def _run(self, batch: "_Pass") -> Tensor:
        def sent(*rows: list[int]) -> Tensor:
            return torch.tensor(rows).to(self._device, non_blocking=True)

        attend = CachedAttention(self._cache.pools, batch.spans, sent(*batch.writes), gathers=self._gathers)
        ids, positions = sent(_padded(batch.ids), _padded(batch.positions))
        with without_cudnn():
            return self._model(ids, positions, attend, sent(_padded(batch.reads))[0])[: len(batch.reads)]


class _Pass:
    def __init__(self) -> None:
        self.ids: list[int] = []
        self.positions: list[int] = []
        self.reads: list[int] = []
        self.spans: list[Span] = []
        self.writes: tuple[list[int], list[int], list[int]] = [], [], []
        self._last: tuple[str, int, list[int]] = "", 0, []

    def add(self, read: Read, slot: Slot) -> None:
        tokens, known = read.tokens, len(slot.tokens)
        last_tokens, last_known, last_places = self._last
        places: list[int] = []
        if last_known <= known and tokens[: known + 1] == last_tokens[: known + 1]:
            places = last_places[known - last_known : shared_length(tokens, last_tokens) - last_known]
        start, place = known + len(places), len(self.ids)
        if start < len(tokens):
            self.spans.append(Span(slot.index, start, place, len(tokens) - start))
        self.ids += map(ord, tokens[start:])
        self.positions += range(start, len(tokens))
        places += range(place, len(self.ids))
        self.reads += places[-read.wanted :]
        for column, more in zip(
            self.writes, ([slot.index] * len(places), range(known, len(tokens)), places), strict=True
        ):
            column.extend(more)
        slot.tokens, self._last = tokens, (tokens, known, places)


def _padded(row: list[int]) -> list[int]:
    """oneDNN compiles a kernel for each new number of rows, so only some numbers are used."""
    step = 1 << max(0, len(row).bit_length() - 5)
    return row + [0] * (-len(row) % step)


@torch.inference_mode()
def _one_token_s_states(model: FlatModel, device: torch.device) -> list[Tensor]:
    states: list[Tensor] = []

    def note(layer: int, queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring) -> Tensor:
        if layer != len(states) // 2:
            raise ValueError("the layers do not attend once each, in order")
        states.extend([keys[0], values[0]])
        return queries.new_zeros(len(queries), queries.shape[1] * values.shape[-1])

    zero = torch.zeros(1, dtype=torch.long, device=device)
    model(zero, zero, note, zero)
    return states


def _spare_bytes(device: torch.device) -> int:
    """The trainer and its activations need the rest."""
    if device.type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + unused) // 3
