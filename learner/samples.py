"""Episodes as the trainer takes them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from tracelake.stream.episode_record import Segment

Item = TypeVar("Item")
# A backward pass costs about two forward passes.
TRAINING_COST = 3


@dataclass(frozen=True, eq=False)
class Sample:
    segments: Sequence[Segment]
    advantage: float = 0.0
    """Against its group. A critic's advantages take its place."""
    reward: float = 0.0
    """Less its penalties."""
    weight: float = 1.0
    replayed: bool = False
    lag: int = 0
    teacher_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None

    @cached_property
    def token_count(self) -> int:
        return sum(len(segment.token_ids) for segment in self.segments)

    @cached_property
    def action_count(self) -> int:
        return sum(sum(segment.action_mask) for segment in self.segments)

    @cached_property
    def behaviour_logprobs(self) -> Tensor:
        return torch.tensor([logprob for segment in self.segments for logprob in segment.logprobs])


def segments_of(samples: Iterable[Sample]) -> list[Segment]:
    return [segment for sample in samples for segment in sample.segments]


def for_each_token(values: Sequence[float] | Tensor, samples: Sequence[Sample]) -> Tensor:
    """From [episode] to [action token]."""
    counts = torch.tensor([sample.action_count for sample in samples], dtype=torch.long)
    return torch.as_tensor(values, dtype=torch.float32).repeat_interleave(counts)


def by_episode(tokens: Tensor, samples: Sequence[Sample]) -> dict[Sample, Tensor]:
    return dict(zip(samples, tokens.split([sample.action_count for sample in samples]), strict=True))


def equal_parts(items: Sequence[Item], count: int) -> list[Sequence[Item]]:
    """Empty ones are left out."""
    parts = (items[len(items) * part // count : len(items) * (part + 1) // count] for part in range(count))
    return [part for part in parts if part]
