"""Batched sampling with a Transformers model, keeping each episode's cache between its turns."""

import random
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import torch
from torch import Tensor

from tracelake.policy.backends.base import Completion, Generator, Request
from tracelake.policy.backends.kv_cache import BatchCache
from tracelake.policy.backends.prefill import Past, Prefill
from tracelake.policy.checkpoints import load_weights
from tracelake.policy.config import Dtype
from tracelake.policy.model import Policy, resolve_dtype
from tracelake.stream.errors import TracelakeError

# After this many tokens, episodes whose turns have ended go on without waiting for the longest.
_PATIENCE_TOKENS = 16


@dataclass
class _Row:
    request: Request
    rng: random.Random
    completion: Completion
    done: bool = False

    @property
    def ids(self) -> list[int]:
        return self.request.context + self.completion.ids


class LocalGenerator(Generator):
    """If the policy's weights are changed in place, make a new one."""

    def __init__(self, policy: Policy, version: str, temperature: float, dtype: Dtype = "float32") -> None:
        self.dtype = resolve_dtype(dtype, policy.device)
        self.chat, self.context_limit = policy.chat, policy.context_limit
        self.version, self.temperature = version, temperature
        self._policy = policy
        self._rows: dict[str, _Row] = {}
        self._forget_states()

    def submit(self, request: Request) -> None:
        self._rows[request.key] = _Row(request, random.Random(request.seed), Completion(self.version))

    def advance(self) -> dict[str, Completion | TracelakeError]:
        self._write(_PATIENCE_TOKENS)
        return {key: self._rows.pop(key).completion for key, row in list(self._rows.items()) if row.done}

    def switch(self, folder: Path, version: str) -> None:
        self._write(patience=self.context_limit)
        load_weights(self._policy, folder)
        self.version = version
        self._forget_states()

    def forget(self, key: str) -> None:
        self._rows.pop(key, None)
        self._kept.pop(key, None)

    def _forget_states(self) -> None:
        empty = self._policy.empty_cache_row
        self._prefill = None if empty is None else Prefill(self._policy, empty)
        self._kept: dict[str, Past] = {}

    @torch.inference_mode()
    def _write(self, patience: int) -> None:
        if not (rows := [row for row in self._rows.values() if not row.done]):
            return
        if self._prefill is None:
            self._write_without_keeping(rows)
            return
        pasts = [self._kept.pop(row.request.key, None) for row in rows]
        states, logits = self._prefill.read([row.ids for row in rows], pasts)
        del pasts
        self._sample(rows, logits)
        while patience > 0 and (live := [index for index, row in enumerate(rows) if not row.done]):
            self._keep([(row, each) for row, each in zip(rows, states, strict=True) if row.done])
            rows, states = [rows[index] for index in live], [states[index] for index in live]
            patience -= self._decode(rows, states)
        self._keep(list(zip(rows, states, strict=True)))

    def _decode(self, rows: list[_Row], states: list[Tensor]) -> int:
        """Sample until half of the rows have ended, and put their new states in place. Returns the steps taken."""
        longest = max(len(row.request.context) + len(row.completion.ids) for row in rows)
        room = max(row.request.max_tokens - len(row.completion.ids) for row in rows)
        batch = BatchCache(states, room)
        states.clear()
        ids = torch.tensor([row.completion.ids[-1:] for row in rows], device=self._policy.device)
        for steps in count(1):
            inputs = batch.inputs(1)
            if longest + steps > self.context_limit:
                inputs["position_ids"] = inputs["position_ids"].clamp(max=self.context_limit - 1)
            ids = self._sample(rows, self._policy.model(input_ids=ids, **inputs).logits[:, -1])
            if sum(not row.done for row in rows) <= len(rows) // 2:
                break
        states += [batch.row(index, len(row.ids) - 1) for index, row in enumerate(rows)]
        return steps

    def _keep(self, rows: list[tuple[_Row, Tensor]]) -> None:
        for row, states in rows:
            self._kept[row.request.key] = Past(row.ids[:-1], states.clone())

    def _write_without_keeping(self, rows: list[_Row]) -> None:
        width = max(len(row.ids) for row in rows)
        ids = torch.tensor([[-1] * (width - len(row.ids)) + row.ids for row in rows], device=self._policy.device)
        mask, ids, cache = ids >= 0, ids.clamp(min=0), None
        while not all(row.done for row in rows):
            positions = (mask.cumsum(1)[:, -ids.shape[1] :] - 1).clamp(min=0)
            more = {"attention_mask": mask, "position_ids": positions, "use_cache": True, "logits_to_keep": 1}
            output = self._policy.model(input_ids=ids, cache=cache, **more)
            cache, ids = output.cache, self._sample(rows, output.logits[:, -1])
            mask = torch.cat([mask, mask.new_tensor([not row.done for row in rows])[:, None]], 1)

    def _sample(self, rows: list[_Row], logits: Tensor) -> Tensor:
        logprobs = (logits.float() / (self.temperature or 1)).log_softmax(-1)
        if logprobs.isnan().any():
            raise TracelakeError("the model's output is not finite: its weights have diverged")
        if self.temperature:
            # One seeded draw for each row makes an episode independent of what it is batched with.
            cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
            draws = cumulative.new_tensor([[0.0 if row.done else row.rng.random()] for row in rows])
            tokens = torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)
        else:
            tokens = logprobs.argmax(-1, keepdim=True)
        chosen = zip(rows, tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist(), strict=True)
        for row, token, logprob in chosen:
            if not row.done:
                row.completion.ids.append(token)
                row.completion.logprobs.append(logprob)
                row.done = len(row.completion.ids) >= row.request.max_tokens or token in self.chat.stop_ids
        return tokens
