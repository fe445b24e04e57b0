"""Log-probs of an adapted Llama through the sampler's fused layers, which is faster and rounds as the sampler does."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tracelake.core.recent import Recent
from tracelake.learner.config import OptimizerConfig
from tracelake.learner.network.heads import Logprobs
from tracelake.learner.network.packing import Microbatch
from tracelake.learner.network.path_attention import path_attention, piece_attention
from tracelake.policy.kernels.llama import FusedLlama
from tracelake.policy.model import Policy, resolve_dtype

_KEPT_VALUES = 2**27


def logprobs_head(
    policy: Policy, model: Any, config: OptimizerConfig, temperature: float, *, repeats: bool = False
) -> Logprobs:
    """With `repeats`, the same episodes will come again. Shards and checkpointing need the model's own layers."""
    fits = model is policy.model and policy.has_adapter and FusedLlama.fits(model)
    if fits and not config.activation_checkpointing:
        head = FusedLogprobs(policy, config, temperature, keeps=repeats and policy.device.type == "cpu")
        if head.agrees():
            return head
    return Logprobs(policy, model, config, temperature)


class FusedLogprobs(Logprobs):
    def __init__(self, policy: Policy, config: OptimizerConfig, temperature: float, *, keeps: bool) -> None:
        """With `keeps`, what the frozen lower layers make of an episode is computed once."""
        self._keeps, self._streams = keeps, Recent[bytes, tuple[Tensor]](_KEPT_VALUES)
        self._policy, self._fused = policy, policy.fused(resolve_dtype(config.precision, policy.device))
        super().__init__(policy, policy.model, config, temperature)
        self.reads_trees = True

    @torch.no_grad()
    def agrees(self) -> bool:
        ids = self._policy.probe_ids(8)
        logits = self._read(Microbatch.probe(ids, self.device), len(ids))[1]
        return self._policy.is_close(logits, self._policy.plain_logits(ids), logits.dtype)

    def refresh(self) -> None:
        self._fused.refresh()

    def _read(self, batch: Microbatch, finished: int) -> tuple[Tensor, Tensor]:
        positions = batch.tree[0][0] if batch.tree else torch.arange(batch.ids.shape[1], device=self.device)
        pieces = batch.tree[1].pieces if batch.tree else None
        attend = piece_attention(pieces) if pieces else path_attention(batch.paths, self.device)
        if self._keeps and self._fused.frozen_layers and not pieces:
            own = pairwise([-1, *(path[-1] for path in batch.paths)])
            streams = (self._kept_stream(batch.ids[0, path]) for path in batch.paths)
            stream = torch.cat([each[before - last :] for each, (before, last) in zip(streams, own, strict=True)])
        else:
            stream = self._fused.lower(batch.ids[0], positions, attend)
        hidden = self._fused.upper(stream, positions, attend, batch.reads)
        return hidden, self._logits(hidden[:finished])

    def _kept_stream(self, ids: Tensor) -> Tensor:
        """Each path is computed alone, so that its rounding does not depend on when it was first met."""
        if (kept := self._streams.get(key := ids.numpy().tobytes())) is None:
            kept = (
                self._fused.lower(ids, torch.arange(len(ids)), path_attention([list(range(len(ids)))], ids.device)),
            )
            self._streams.add(key, kept, kept[0].numel())
        return kept[0]

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._fused.head(hidden)
