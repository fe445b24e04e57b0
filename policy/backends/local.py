"""Sampling in this process. Episodes with the same tokens share their passes, and each pass checks a draft."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from tracelake.core.errors import TracelakeError
from tracelake.policy.backends.base import Completion, Generator, Request
from tracelake.policy.backends.decoders import open_decoder
from tracelake.policy.backends.drafts import Drafter
from tracelake.policy.backends.sampling import sample
from tracelake.policy.backends.sequences import Read, Tokens, as_tokens
from tracelake.policy.checkpoints import load_weights
from tracelake.policy.config import Dtype, Precision
from tracelake.policy.model import Policy, resolve_dtype

# After this many passes, episodes whose turns have ended go on without waiting for the longest.
_PATIENCE_PASSES = 16
_MAX_DRAFT, _MAX_DRAFTED_IN_A_PASS = 32, 1024
# A smaller model computes a token in less time than it takes to guess one.
_DRAFTS_FROM_WEIGHTS = 5_000_000


@dataclass
class _Row:
    request: Request
    tokens: Tokens
    rng: random.Random
    completion: Completion
    draws: list[float] = field(default_factory=list)
    done: bool = False

    def next_draws(self, count: int) -> list[float]:
        """Each place in a turn has its own seeded draw, so neither the batch nor a draft changes what is sampled."""
        start = len(self.completion.ids)
        self.draws += [self.rng.random() for _ in range(start + count - len(self.draws))]
        return self.draws[start : start + count]

    @property
    def room(self) -> int:
        return self.request.max_tokens - len(self.completion.ids)


class LocalGenerator(Generator):
    """If the policy's weights are changed in place, make a new one."""

    dtype: Precision

    def __init__(
        self, policy: Policy, version: str, temperature: float, dtype: Dtype = "float32", cache_bytes: int | None = None
    ) -> None:
        self.chat, self.context_limit = policy.chat, policy.context_limit
        self.version, self.temperature, self.dtype = version, temperature, resolve_dtype(dtype, policy.device)
        self._policy, self._cache_bytes = policy, cache_bytes
        self._rows: dict[str, _Row] = {}
        self._decoder = open_decoder(policy, self.dtype, cache_bytes)
        is_large = sum(each.numel() for each in policy.model.parameters()) >= _DRAFTS_FROM_WEIGHTS
        self._drafter = Drafter() if is_large and self._decoder.takes_drafts else None

    def submit(self, request: Request) -> None:
        tokens, rng = as_tokens(request.context), random.Random(request.seed)
        self._rows[request.key] = _Row(request, tokens, rng, Completion(self.version))

    def advance(self) -> dict[str, Completion | TracelakeError]:
        passes, patience = 0, _PATIENCE_PASSES if self._decoder.keeps_states else self.context_limit
        while (passes < patience or not any(row.done for row in self._rows.values())) and self._step():
            passes += 1
        return {key: self._rows.pop(key).completion for key, row in list(self._rows.items()) if row.done}

    def switch(self, folder: Path, version: str) -> None:
        while self._step():
            pass
        del self._decoder
        load_weights(self._policy, folder)
        self.version, self._decoder = version, open_decoder(self._policy, self.dtype, self._cache_bytes)

    def forget(self, key: str) -> None:
        self._rows.pop(key, None)
        self._decoder.forget(key)

    def expect(self, turns: Iterable[tuple[list[int], list[int]]]) -> None:
        if self._drafter:
            for context, completion in turns:
                self._drafter.learn(as_tokens(context + completion), len(context))

    @torch.inference_mode()
    def _step(self) -> bool:
        """One pass. False if there was nothing to do."""
        alike: dict[Tokens, list[_Row]] = {}
        for row in self._rows.values():
            if not row.done:
                alike.setdefault(row.tokens, []).append(row)
        if not alike:
            return False
        # The oldest go first, and the others wait until the cache has room.
        chosen = sorted(list(alike)[: self._decoder.room(max(map(len, alike)) + _MAX_DRAFT)])
        drafts = [self._draft(alike[tokens], len(chosen)) for tokens in chosen]
        reads, places, draws, first = [], list[int](), [], 0
        for tokens, draft in zip(chosen, drafts, strict=True):
            reads.append(Read(tokens + draft, wanted := len(draft) + 1, [row.request.key for row in alike[tokens]]))
            for row in alike[tokens]:
                places += range(first, first + wanted)
                draws += row.next_draws(wanted)
            first += wanted
        ids, logprobs = sample(self._decoder.read(reads), places, draws, self.temperature)
        first = 0
        for tokens, draft in zip(chosen, drafts, strict=True):
            for row in alike[tokens]:
                end = first + len(draft) + 1
                self._accept(row, draft, ids[first:end], logprobs[first:end])
                first = end
        return True

    def _draft(self, rows: list[_Row], sequences: int) -> Tokens:
        if self._drafter is None:
            return ""
        most = min(_MAX_DRAFT, _MAX_DRAFTED_IN_A_PASS // sequences, *(row.room - 1 for row in rows))
        draft = self._drafter.draft(rows[0].tokens, most, sequences)
        return draft[: next((place for place, token in enumerate(draft) if ord(token) in self.chat.stop_ids), most)]

    def _accept(self, row: _Row, draft: Tokens, ids: list[int], logprobs: list[float]) -> None:
        """A token counts if all before it came out as drafted."""
        for place, (token, logprob) in enumerate(zip(ids, logprobs, strict=True)):
            row.tokens += chr(token)
            row.completion.ids.append(token)
            row.completion.logprobs.append(logprob)
            row.done = row.room <= 0 or token in self.chat.stop_ids
            if row.done or draft[place : place + 1] != chr(token):
                break
        if row.done and self._drafter:
            self._drafter.learn(row.tokens, len(row.request.context))
