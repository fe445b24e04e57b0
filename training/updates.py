"""One update of the weights. A run and its reproduction both come here, with what the log records of the update."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tracelake.learner.batches import check_samples, samples_of
from tracelake.learner.reinforcement import LearningRates, TokenFigures
from tracelake.learner.samples import Sample
from tracelake.learner.teachers import Scorer
from tracelake.learner.trainer import Trainer
from tracelake.stream.control_events import TrainingSample, UpdateMetrics
from tracelake.stream.episode_record import EpisodeRecord
from tracelake.training.config import ExperimentConfig, RlConfig, SftConfig


def sft_rates(config: SftConfig, update: int, steps: int) -> list[float]:
    """For each optimizer step of that update, in a stage of so many steps."""
    own = range(update * config.steps_per_update, steps)[: config.steps_per_update]
    return [config.rate_at(step, step / steps) for step in own]


def imitate(
    trainer: Trainer, uses: Sequence[TrainingSample], samples: Sequence[Sample], rates: Sequence[float]
) -> UpdateMetrics:
    check_samples(uses, samples, trainer.policy.vocabulary_size)
    return trainer.imitate(samples, rates)


@dataclass(frozen=True)
class Reinforced:
    samples: list[Sample]
    metrics: UpdateMetrics
    figures: TokenFigures


@dataclass(frozen=True)
class Learner:
    trainer: Trainer
    config: ExperimentConfig
    teachers: Mapping[str, Scorer]
    """By policy version."""
    reference: Scorer | None

    def reinforce(
        self, update: int, uses: Sequence[TrainingSample], records: Mapping[str, EpisodeRecord]
    ) -> Reinforced:
        samples = samples_of(uses, records, self.config.rl, self.teachers, self.reference)
        check_samples(uses, samples, self.trainer.policy.vocabulary_size)
        rates = rates_at(self.config.rl, update)
        return Reinforced(samples, *self.trainer.reinforce(samples, rates, self.config.max_action_tokens))


def rates_at(config: RlConfig, update: int) -> LearningRates:
    if not config.has_critic:
        return LearningRates(config.rate_at(update, update / config.updates))
    since = update - config.critic.warmup_updates
    policy = config.rate_at(since, update / config.updates) if since >= 0 else 0.0
    return LearningRates(policy, config.learning_rate * config.critic.learning_rate_factor)
