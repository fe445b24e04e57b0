"""Passes and optimizer steps of one model. Tensors that go in and out are [action token], and the same on all ranks."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tracelake.core.errors import TracelakeError
from tracelake.learner.network.heads import Head, recompute_activations
from tracelake.learner.network.packing import Microbatch, pack
from tracelake.learner.network.ranks import Ranks, laid_out_like, whole
from tracelake.policy.kernels.attention import without_cudnn
from tracelake.stream.episode_record import Segment

Loss = Callable[[Tensor, Tensor], Tensor]
"""From some tokens' outputs and their places among all, to those tokens' parts of the step's loss."""


@dataclass(frozen=True)
class Step:
    loss: float
    gradient_norm: float
    outputs: Tensor
    entropies: Tensor


@torch.no_grad()
@without_cudnn()
def infer(head: Head, segments: Sequence[Segment], ranks: Ranks) -> Tensor:
    outputs = torch.zeros(sum(sum(segment.action_mask) for segment in segments))
    for batch in _dealt(head, segments, ranks):
        outputs[batch.places.cpu()] = head(batch)[0][batch.copies].cpu()
    return ranks.total(outputs)


class OptimizedModel:
    def __init__(self, head: Head, ranks: Ranks) -> None:
        self._head, self._ranks = head, ranks
        if head.config.activation_checkpointing:
            recompute_activations(head)
        ranks.shard(head.layers(), head, head.device)
        self._weights = {name: weight for name, weight in head.named_parameters() if weight.requires_grad}
        self.optimizer = torch.optim.AdamW(
            self._weights.values(), betas=(0.9, 0.99), weight_decay=head.config.weight_decay, fused=True
        )

    def infer(self, segments: Sequence[Segment]) -> Tensor:
        return infer(self._head, segments, self._ranks)

    @without_cudnn()
    def step(self, segments: Sequence[Segment], loss_of: Loss, rate: float) -> Step:
        figures = torch.zeros(3, sum(sum(segment.action_mask) for segment in segments))
        for batch in _dealt(self._head, segments, self._ranks):
            places = batch.places.cpu()
            outputs, entropies = (each.cpu().index_select(0, batch.copies.cpu()) for each in self._head(batch))
            losses = loss_of(outputs, places)
            # Sharded gradients are averaged over the ranks.
            (losses.sum() * self._ranks.size).backward()
            figures[:, places] = torch.stack([losses, outputs, entropies]).detach().float()
        losses, outputs, entropies = self._ranks.total(figures)
        loss, limit = float(losses.sum()), self._head.config.max_gradient_norm
        norm = float(whole(torch.nn.utils.clip_grad_norm_(self._weights.values(), limit, foreach=True)))
        if not math.isfinite(loss + norm):
            raise TracelakeError(f"training diverged: loss {loss}, gradient norm {norm}; lower the learning rate")
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return Step(loss, norm, outputs, entropies)

    def weights(self) -> dict[str, Tensor]:
        return {name: self._gathered(weight) for name, weight in self._weights.items()}

    @torch.no_grad()
    def load_weights(self, weights: dict[str, Tensor]) -> None:
        for name, weight in self._weights.items():
            weight.copy_(laid_out_like(weights[name], weight))

    def optimizer_state(self) -> dict[str, Any]:
        """As one process would hold it, so that a run can go on with any number of ranks."""
        state = self.optimizer.state_dict()
        moments = {
            index: {name: self._gathered(each) for name, each in own.items()} for index, own in state["state"].items()
        }
        return state | {"state": moments}

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        weights = list(self._weights.values())
        moments = {
            index: {name: each if name == "step" else laid_out_like(each, weights[index]) for name, each in own.items()}
            for index, own in state["state"].items()
        }
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})

    def _gathered(self, tensor: Tensor) -> Tensor:
        """Only the first rank keeps it."""
        gathered = whole(tensor)
        return gathered if self._ranks.rank == 0 else torch.empty(0)


def _dealt(head: Head, segments: Sequence[Segment], ranks: Ranks) -> Iterator[Microbatch]:
    head.refresh()
    batches = pack(segments, head.config.microbatch_tokens, trees=head.reads_trees, rope_boundary=head.rope_boundary)
    for index in range(ranks.rank, len(batches) + -len(batches) % ranks.size, ranks.size):
        yield Microbatch.of(batches[index], head.device) if index < len(batches) else Microbatch.filler(head.device)
