"""Frozen models that score the student's tokens: teachers, and the reference for the KL penalty."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from tracelake.core.errors import BadInput
from tracelake.learner.config import OptimizerConfig, TeacherConfig
from tracelake.learner.network.fused_head import logprobs_head
from tracelake.learner.network.optimized_model import infer
from tracelake.learner.network.ranks import ALONE
from tracelake.learner.samples import Sample, by_episode, segments_of
from tracelake.policy.model import Policy
from tracelake.stream.episode_events import EpisodeStarted


class Scorer:
    def __init__(self, policy: Policy, config: OptimizerConfig, temperature: float) -> None:
        self.tokenizer_hash = policy.chat.tokenizer_hash
        self._head = logprobs_head(policy, policy.model, config, temperature)

    def logprobs(self, samples: Sequence[Sample]) -> dict[Sample, Tensor]:
        return by_episode(infer(self._head, segments_of(samples), ALONE), samples) if samples else {}


@dataclass(frozen=True)
class Teacher:
    config: TeacherConfig
    version: str
    scorer: Scorer

    def check_tokenizer(self, student_hash: str) -> None:
        if self.scorer.tokenizer_hash != student_hash:
            raise BadInput(f"teacher {self.config.model} has another tokenizer than the student, so ids would differ")


def teacher_for(started: EpisodeStarted, teachers: Sequence[Teacher]) -> Teacher | None:
    fitting = (
        each
        for each in teachers
        if each.config.environment in (None, started.environment) and set(each.config.tags) <= set(started.tags)
    )
    return next(fitting, None)
