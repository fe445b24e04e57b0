"""Choosing the fastest decoder that agrees with plain Transformers, and the decoders for models that need care."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from tracelake.policy.backends.flat_decoder import FlatDecoder
from tracelake.policy.backends.sequences import Decoder, Read, as_tokens
from tracelake.policy.config import Precision
from tracelake.policy.kernels.attention import FlatModel
from tracelake.policy.kernels.llama import FusedLlama
from tracelake.policy.kernels.stock import StockModel, counts_padding, reaching, with_dtype
from tracelake.policy.model import Policy

_PADDED_TOKENS = 2**17


class PaddedDecoder(Decoder):
    """The model's own cache and attention. A batch is read from its start whenever a row joins it."""

    def __init__(self, model: Any, *, alone: bool) -> None:
        """Some models count padding as positions, so that each row must go `alone`."""
        self._model, self._alone = model, alone
        self._rows: dict[str, int] = {}
        self._mask = torch.empty(0)
        self._cache: Any = None

    def room(self, length: int) -> int:
        return 1 if self._alone else max(1, _PADDED_TOKENS // length)

    def forget(self, key: str) -> None:
        pass

    def read(self, reads: Sequence[Read]) -> Tensor:
        rows = [self._rows.get(read.tokens[:-1], -1) for read in reads]
        if -1 in rows:
            width = max(len(read.tokens) for read in reads)
            given = [[-1] * (width - len(read.tokens)) + [*map(ord, read.tokens)] for read in reads]
            self._mask, self._cache = torch.empty(len(rows), 0, dtype=torch.bool, device=self._model.device), None
        else:
            given = [[ord(read.tokens[-1])] for read in reads]
            if rows != list(range(len(self._mask))):
                self._mask = self._mask[rows]
                self._cache.reorder_cache(torch.tensor(rows, device=self._model.device))
        ids = torch.tensor(given, device=self._model.device)
        self._mask = torch.cat([self._mask, ids >= 0], 1)
        positions = (self._mask.cumsum(1)[:, -ids.shape[1] :] - 1).clamp(min=0)
        more = {"attention_mask": self._mask, "position_ids": positions, "use_cache": True, "logits_to_keep": 1}
        output = self._model(input_ids=ids.clamp(min=0), cache=self._cache, **more)
        self._cache, self._rows = output.cache, {read.tokens: row for row, read in enumerate(reads)}
        logits: Tensor = output.logits[:, -1]
        return logits


class SplitDecoder(Decoder):
    """LongRoPE rotates a whole pass in another way once it is past a length, so the two kinds must never meet."""

    def __init__(self, short: Decoder, long: Decoder, boundary: int) -> None:
        self._sides, self._boundary, self.keeps_states = (short, long), boundary, short.keeps_states

    def room(self, length: int) -> int:
        return min(side.room(length) for side in self._sides)

    def forget(self, key: str) -> None:
        for side in self._sides:
            side.forget(key)

    def read(self, reads: Sequence[Read]) -> Tensor:
        logits: dict[int, Tensor] = {}
        for is_long, side in enumerate(self._sides):
            if own := [place for place, read in enumerate(reads) if (len(read.tokens) > self._boundary) == is_long]:
                logits.update(zip(own, side.read([reads[place] for place in own]), strict=True))
        return torch.stack([logits[place] for place in range(len(reads))])


def open_decoder(policy: Policy, precision: Precision, cache_bytes: int | None = None) -> Decoder:
    dtype, model, boundary = getattr(torch, precision), policy.model, policy.rope_boundary

    def flat(kernel: FlatModel) -> Decoder:
        return FlatDecoder(kernel, policy.device, cache_bytes if policy.decoder else None)

    def stock() -> Decoder:
        kernel = StockModel(model, dtype)
        return SplitDecoder(flat(kernel), flat(reaching(kernel, boundary)), boundary) if boundary else flat(kernel)

    def padded(*, alone: bool) -> Decoder:
        short, long = (PaddedDecoder(cast, alone=alone) for cast in [with_dtype(model, dtype)] * 2)
        return SplitDecoder(short, long, boundary) if boundary else short

    ways: dict[str, tuple[bool, Callable[[], Decoder]]] = {
        "fused": (FusedLlama.fits(model), lambda: flat(policy.fused(precision))),
        "stock": (StockModel.fits(model), stock),
        "padded": (not counts_padding(model), lambda: padded(alone=False)),
        "alone": (True, lambda: padded(alone=True)),
    }
    if policy.decoder is None:
        sound = (name for name, (fits, make) in ways.items() if fits and _agrees(policy, make, dtype))
        policy.decoder = next(sound, "alone")
    return ways[policy.decoder][1]()


@torch.inference_mode()
def _agrees(policy: Policy, make: Callable[[], Decoder], dtype: torch.dtype) -> bool:
    """On two sequences of different lengths, and on one more token of each."""
    sequences = sorted(policy.probe_ids(length) for length in (4, 9))
    expected = torch.cat([policy.plain_logits(ids)[-2:] for ids in sequences])
    with suppress(AttributeError, KeyError, RuntimeError, TypeError, ValueError):
        decoder = make()
        steps = [
            decoder.read([Read(as_tokens(ids[:end]), 1, [str(key)]) for key, ids in enumerate(sequences)])
            for end in (-1, None)
        ]
        return policy.is_close(torch.stack(steps, 1).flatten(0, 1), expected, dtype)
    return False
