"""One RL update: advantages for each token, then the policy's steps, then the critic's."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from tracelake.core.errors import TracelakeError
from tracelake.learner.config import ObjectiveConfig
from tracelake.learner.methods import distillation, off_policy, ppo, sao
from tracelake.learner.methods.tokens import TokenLosses, Tokens, effective_sample_share, episode_scales, kl_estimate
from tracelake.learner.network.optimized_model import OptimizedModel, Step
from tracelake.learner.objectives import load_objective
from tracelake.learner.samples import TRAINING_COST, Sample, by_episode, equal_parts, for_each_token, segments_of
from tracelake.stream.control_events import UpdateMetrics

PerToken = dict[Sample, Tensor]


@dataclass(frozen=True)
class LearningRates:
    policy: float
    """0 while the critic warms up."""
    critic: float = 0.0


@dataclass
class TokenFigures:
    """What was computed for each episode's action tokens. An episode is missing where nothing was."""

    logprobs: PerToken = field(default_factory=dict)
    """Under the weights at the start of the update."""
    weights: PerToken = field(default_factory=dict)
    advantages: PerToken = field(default_factory=dict)
    values: PerToken = field(default_factory=dict)
    targets: PerToken = field(default_factory=dict)


class Update:
    def __init__(
        self, actor: OptimizedModel, critic: OptimizedModel | None, config: ObjectiveConfig, max_tokens: int
    ) -> None:
        self._actor, self._critic, self._config, self._max_tokens = actor, critic, config, max_tokens
        self._objective = load_objective(config)
        self.figures = TokenFigures()
        self._steps: list[Step] = []
        self._value_losses: list[float] = []
        self._clipped = self._compute_tokens = 0

    def run(self, samples: Sequence[Sample], rates: LearningRates) -> UpdateMetrics:
        config, figures = self._config, self.figures
        parts = equal_parts(samples, config.optimizer_steps)
        if self._critic:
            figures.values = self._infer(self._critic, samples)
        if config.correction == "vtrace":
            figures.logprobs = self._infer(self._actor, samples)
        for part in parts:
            figures.advantages |= self._advantages(part)
        if rates.policy:
            if config.objective or config.correction in ("decoupled_ppo", "ppo_clip"):
                # The first step's own pass is made with the starting weights.
                later = [each for part in parts[1:] for each in self._moving(part) if each not in figures.logprobs]
                figures.logprobs |= self._infer(self._actor, later)
            for part in filter(self._moving, parts):
                self._train_policy(part, rates.policy)
        for part in equal_parts(samples, config.optimizer_steps * config.critic.steps) if self._critic else ():
            self._train_critic(part, rates.critic)
        return self._metrics(samples, rates.policy)

    def _advantages(self, part: Sequence[Sample]) -> PerToken:
        if self._critic:
            estimates = {sample: self._estimate(sample) for sample in part}
            self.figures.targets |= {sample: torch.tensor(each.targets) for sample, each in estimates.items()}
            advantages = torch.tensor([advantage for each in estimates.values() for advantage in each.advantages])
            advantages = ppo.whiten(advantages) if self._config.critic.whiten else advantages
        else:
            advantages = for_each_token([sample.advantage for sample in part], part)
        found = by_episode(advantages, part)
        for sample in part:
            if sample.teacher_logprobs is not None:
                found[sample] = found[sample] + distillation.teacher_advantages(
                    sample.behaviour_logprobs, sample.teacher_logprobs, self._config.teacher_weight
                )
        return found

    def _estimate(self, sample: Sample) -> ppo.Estimate:
        critic, values = self._config.critic, self.figures.values[sample].tolist()
        if self._config.correction == "vtrace":
            ratios = (self.figures.logprobs[sample] - sample.behaviour_logprobs).exp().tolist()
            return off_policy.vtrace(values, sample.reward, ratios, critic.gamma, critic.rho_cap, critic.c_cap)
        if critic.length_alpha:
            return sao.length_adaptive_gae(values, sample.reward, critic.gamma, critic.length_alpha, critic.gae_lambda)
        return ppo.gae(values, sample.reward, critic.gamma, critic.gae_lambda)

    def _moving(self, part: Sequence[Sample]) -> list[Sample]:
        """An episode with no advantage counts in the denominator but has no gradient, so it needs no pass."""
        always = self._config.objective or self._config.kl_weight
        return [sample for sample in part if always or self.figures.advantages[sample].any()]

    def _train_policy(self, part: Sequence[Sample], rate: float) -> None:
        config, figures, moving = self._config, self.figures, self._moving(part)
        scales = dict(zip(part, episode_scales(_counts(part), config.reduction, self._max_tokens), strict=True))
        scale = for_each_token([scales[sample] * sample.weight for sample in moving], moving)
        losses_of = self._token_losses(moving)
        step = self._train(self._actor, moving, lambda outputs, at: losses_of(outputs, at).losses * scale[at], rate)
        if not self._steps:
            figures.logprobs = by_episode(step.outputs, moving) | figures.logprobs
        self._steps.append(step)
        result = losses_of(step.outputs, torch.arange(len(scale)))
        self._clipped += 0 if result.clipped is None else int(result.clipped.sum())
        figures.weights |= by_episode(torch.ones_like(scale) if result.weights is None else result.weights, moving)

    def _token_losses(self, samples: Sequence[Sample]) -> Callable[[Tensor, Tensor], TokenLosses]:
        config, figures = self._config, self.figures
        behaviour = torch.cat([sample.behaviour_logprobs for sample in samples])
        advantages = torch.cat([figures.advantages[sample] for sample in samples])
        old = torch.cat([figures.logprobs[sample] for sample in samples]) if samples[0] in figures.logprobs else None
        references = [sample.reference_logprobs for sample in samples if sample.reference_logprobs is not None]
        reference = torch.cat(references) if references else None
        sums = None
        if config.objective or config.correction == "topr":
            # An episode's segments may fall into different microbatches, so this takes a pass of its own.
            # TOPR weighs only the episodes with a negative advantage.
            current = self._infer(self._actor, [each for each in samples if config.objective or each.advantage < 0])
            ratios = {each: float((logprobs - each.behaviour_logprobs).sum()) for each, logprobs in current.items()}
            sums = for_each_token([ratios.get(each, 0.0) for each in samples], samples)

        def token_losses(logprobs: Tensor, at: Tensor) -> TokenLosses:
            start = logprobs.detach() if old is None else old[at]
            result = self._call(
                Tokens(logprobs, start, behaviour[at], advantages[at], None if sums is None else sums[at])
            )
            if reference is None:
                return result
            penalty = config.kl_weight * kl_estimate(logprobs, reference[at])
            return TokenLosses(result.losses + penalty, result.weights, result.clipped)

        return token_losses

    def _call(self, tokens: Tokens) -> TokenLosses:
        result = self._objective(tokens, self._config)
        if not isinstance(result, TokenLosses) or result.losses.shape != tokens.logprobs.shape:
            raise TracelakeError(
                f"objective {self._config.objective} must return TokenLosses, with a loss for each token"
            )
        return result

    def _train_critic(self, part: Sequence[Sample], rate: float) -> None:
        assert self._critic is not None
        targets = torch.cat([self.figures.targets[sample] for sample in part])
        scale = for_each_token([sample.weight / len(targets) for sample in part], part)
        step = self._train(
            self._critic, part, lambda values, at: ppo.value_losses(values, targets[at]) * scale[at], rate
        )
        self._value_losses.append(step.loss)

    def _infer(self, network: OptimizedModel, samples: Sequence[Sample]) -> PerToken:
        self._compute_tokens += sum(sample.token_count for sample in samples)
        return by_episode(network.infer(segments_of(samples)), samples) if samples else {}

    def _train(
        self, network: OptimizedModel, samples: Sequence[Sample], loss: Callable[[Tensor, Tensor], Tensor], rate: float
    ) -> Step:
        self._compute_tokens += TRAINING_COST * sum(sample.token_count for sample in samples)
        return network.step(segments_of(samples), loss, rate)

    def _metrics(self, samples: Sequence[Sample], rate: float) -> UpdateMetrics:
        metrics = step_metrics(self._steps, samples, rate, self._compute_tokens)
        more = {
            "clipped_share": self._clipped / max(metrics.action_tokens, 1),
            "value_loss": statistics.fmean(self._value_losses) if self._value_losses else None,
            "teacher_kl": _distance({each: each.teacher_logprobs for each in samples}),
            "reference_kl": _distance({each: each.reference_logprobs for each in samples}),
        }
        return metrics.model_copy(update=more | _drift(self.figures.logprobs))


def step_metrics(steps: Sequence[Step], samples: Sequence[Sample], rate: float, compute_tokens: int) -> UpdateMetrics:
    return UpdateMetrics(
        loss=statistics.fmean([step.loss for step in steps] or [0]),
        gradient_norm=statistics.fmean([step.gradient_norm for step in steps] or [0]),
        learning_rate=rate,
        action_tokens=sum(_counts(samples)),
        compute_tokens=compute_tokens,
        entropy=float(torch.cat([step.entropies for step in steps]).mean()) if steps else None,
    )


def _counts(samples: Sequence[Sample]) -> list[int]:
    return [sample.action_count for sample in samples]


def _distance(others: dict[Sample, Tensor | None]) -> float | None:
    """The KL divergence from the samplers to another model, on the episodes that it scored."""
    gaps = [sample.behaviour_logprobs - logprobs for sample, logprobs in others.items() if logprobs is not None]
    return float(torch.cat(gaps).mean()) if gaps else None


def current_gaps(starting: PerToken) -> Tensor:
    """Trainer less sampler, on the tokens that the update's starting weights sampled."""
    return _gaps(starting, lambda sample: not sample.replayed and sample.lag == 0)


def _gaps(starting: PerToken, chosen: Callable[[Sample], bool]) -> Tensor:
    found = [logprobs - sample.behaviour_logprobs for sample, logprobs in starting.items() if chosen(sample)]
    return torch.cat(found or [torch.zeros(0)]).double()


def _drift(starting: PerToken) -> dict[str, float]:
    """How far the learner's starting weights are from the policies that sampled the tokens."""
    gaps = partial(_gaps, starting)
    figures = {}
    if len(every := gaps(lambda _: True)):
        figures["kl"] = float(kl_estimate(torch.zeros_like(every), every).mean())
    if len(current := current_gaps(starting)):
        figures["sampler_trainer_gap"] = float(current.abs().max())
    if len(fresh := gaps(lambda sample: not sample.replayed)):
        figures["effective_sample_size"] = effective_sample_share(fresh.exp())
    if len(replayed := gaps(lambda sample: sample.replayed)):
        figures["replay_effective_sample_size"] = effective_sample_share(replayed.exp())
    return figures
