"""Reading prompts into the cache, each different one once."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tracelake.policy.backends.kv_cache import BatchCache
from tracelake.policy.model import Policy

# A pass through the model has a fixed cost of about this many tokens.
_PASS_TOKENS = 64
_MAX_PASS_TOKENS = 8192


@dataclass(frozen=True)
class Past:
    """Tokens that the model has read, and its states for them."""

    ids: list[int]
    states: Tensor

    def usable_for(self, context: list[int]) -> Tensor:
        """At least one token stays unread, since its logits are wanted."""
        if len(self.ids) < len(context) and context[: len(self.ids)] == self.ids:
            return self.states
        return self.states[..., : shared_length([self.ids, context[:-1]]), :]


class Prefill:
    """Valid until the weights change."""

    def __init__(self, policy: Policy, empty: Tensor) -> None:
        self._policy = policy
        self._opening = Past([], empty)
        """What the last new episodes began with: a system prompt, or a whole task."""

    def read(self, contexts: Sequence[list[int]], pasts: Sequence[Past | None]) -> tuple[list[Tensor], Tensor]:
        """Each context's states, and the logits of its next token."""
        keys = [tuple(context) for context in contexts]
        firsts = {key: index for index, key in reversed(list(enumerate(keys)))}
        self._read_opening([contexts[index] for index in firsts.values() if pasts[index] is None])
        known = {index: (pasts[index] or self._opening).usable_for(contexts[index]) for index in firsts.values()}
        results: dict[int, tuple[Tensor, Tensor]] = {}
        for batch in _alike({index: len(contexts[index]) - states.shape[-2] for index, states in known.items()}):
            read = self._forward([contexts[index] for index in batch], [known[index] for index in batch])
            results.update(zip(batch, read, strict=True))
        ordered = [results[firsts[key]] for key in keys]
        return [states for states, _ in ordered], torch.stack([logits for _, logits in ordered])

    def _read_opening(self, contexts: list[list[int]]) -> None:
        shared = contexts[0][: shared_length([context[:-1] for context in contexts])] if contexts else []
        known = self._opening.usable_for([*shared, -1])
        if len(shared) - known.shape[-2] >= _PASS_TOKENS or (shared and not self._opening.ids):
            [(states, _)] = self._forward([shared], [known])
            self._opening = Past(shared, states)

    def _forward(self, contexts: list[list[int]], known: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        unread = [context[states.shape[-2] :] for context, states in zip(contexts, known, strict=True)]
        width, device = max(map(len, unread)), self._policy.device
        # Padding goes on the right, where causal attention hides it.
        ids = torch.tensor([each + [0] * (width - len(each)) for each in unread], device=device)
        last = torch.arange(len(unread), device=device), torch.tensor([len(each) - 1 for each in unread], device=device)
        batch = BatchCache(known, width)
        inputs = batch.inputs(width)
        inputs["position_ids"] = inputs["position_ids"].clamp(max=self._policy.context_limit - 1)
        head = self._policy.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, hidden: (hidden[0][last][None],)):
            logits = self._policy.model(input_ids=ids, **inputs).logits[0]
        return [(batch.row(index, len(context)), logits[index]) for index, context in enumerate(contexts)]


def shared_length(sequences: list[list[int]]) -> int:
    return len(os.path.commonprefix(sequences))  # noqa: RUF071


def _alike(lengths: dict[int, int]) -> Iterator[list[int]]:
    """The keys, in batches that spend little on padding."""
    order = sorted(lengths, key=lambda key: -lengths[key])
    batch: list[int] = []
    for place, key in enumerate(order):
        width = lengths[batch[0]] if batch else 0
        padding = (width - lengths[key]) * (len(order) - place)
        if (3 * lengths[key] < 2 * width and padding > _PASS_TOKENS) or len(batch) * width >= _MAX_PASS_TOKENS:
            yield batch
            batch = []
        batch.append(key)
    if batch:
        yield batch
