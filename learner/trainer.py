"""A policy with its optimizer and critic. Under torchrun, every rank has one, and all do as the first does."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from tracelake.core.files import make_folder
from tracelake.learner.config import ObjectiveConfig, OptimizerConfig
from tracelake.learner.network.fused_head import logprobs_head
from tracelake.learner.network.heads import Values, clone_model
from tracelake.learner.network.optimized_model import Loss, OptimizedModel
from tracelake.learner.network.ranks import ALONE, Ranks
from tracelake.learner.reinforcement import LearningRates, TokenFigures, Update, step_metrics
from tracelake.learner.samples import TRAINING_COST, Sample, equal_parts, segments_of
from tracelake.policy.checkpoints import load_checkpoint
from tracelake.policy.config import Device, Dtype, LoraConfig
from tracelake.policy.model import Policy, use_threads
from tracelake.stream.control_events import UpdateMetrics

OPTIMIZER_FILE, CRITIC_FILE = "optimizer.pt", "critic.pt"


@dataclass(frozen=True)
class Start:
    """All that a rank needs to make the same trainer as the others."""

    folder: Path
    device: Device
    lora: LoraConfig | None
    seed: int
    optimizer: OptimizerConfig
    objective: ObjectiveConfig | None
    """None for SFT."""
    threads: int | None = None
    dtype: Dtype = "float32"

    def weights_dtype(self, ranks: Ranks) -> Dtype:
        """Weights that are trained stay in float32, and so do all that are sharded with them."""
        return self.dtype if self.lora and self.optimizer.precision != "float32" and ranks.size == 1 else "float32"


class Trainer:
    def __init__(
        self, policy: Policy, optimizer: OptimizerConfig, objective: ObjectiveConfig | None, ranks: Ranks = ALONE
    ) -> None:
        self.policy = policy
        """Whole, and as of the last `save` when the ranks train shards of a copy."""
        self._objective, self._ranks, self.critic = objective, ranks, None
        sharded = ranks.size > 1
        if objective and objective.has_critic:
            model, frozen = clone_model(policy.model, share_frozen=not sharded), objective.critic.freeze_attention
            self.critic = OptimizedModel(Values(policy, model, optimizer, freeze_attention=frozen), ranks)
        model = clone_model(policy.model, share_frozen=False) if sharded else policy.model
        temperature = objective.temperature if objective else 1
        self.actor = OptimizedModel(
            logprobs_head(policy, model, optimizer, temperature, repeats=objective is None), ranks
        )
        if ranks.rank:
            policy.model.to("meta")

    @classmethod
    def open(cls, start: Start, ranks: Ranks) -> Self:
        _lead(ranks, "open", start)
        use_threads(start.threads)
        policy = load_checkpoint(start.folder, start.device, start.weights_dtype(ranks))
        if start.lora and not policy.has_adapter:
            policy.add_lora(start.lora, start.seed)
        return cls(policy, start.optimizer, start.objective, ranks)

    def imitate(self, samples: Sequence[Sample], rates: Sequence[float]) -> UpdateMetrics:
        """SFT: one optimizer step for each learning rate."""
        _lead(self._ranks, "imitate", samples, rates)
        parts = zip(equal_parts(samples, len(rates)), rates, strict=True)
        steps = [self.actor.step(segments_of(part), _supervised(part), rate) for part, rate in parts]
        return step_metrics(steps, samples, rates[-1], TRAINING_COST * sum(each.token_count for each in samples))

    def reinforce(
        self, samples: Sequence[Sample], rates: LearningRates, max_tokens: int
    ) -> tuple[UpdateMetrics, TokenFigures]:
        _lead(self._ranks, "reinforce", samples, rates, max_tokens)
        assert self._objective is not None
        update = Update(self.actor, self.critic, self._objective, max_tokens)
        return update.run(samples, rates), update.figures

    def save(self, folder: Path) -> None:
        """Write what training needs, beside the policy, to go on."""
        _lead(self._ranks, "save", folder)
        if self._ranks.size > 1:
            weights = {name.removeprefix("model."): each for name, each in self.actor.weights().items()}
            if self._ranks.rank == 0:
                self.policy.model.load_state_dict(weights, strict=False)
        files: dict[str, Any] = {OPTIMIZER_FILE: self.actor.optimizer_state()}
        if self.critic:
            files[CRITIC_FILE] = {"weights": self.critic.weights(), "optimizer": self.critic.optimizer_state()}
        if self._ranks.rank == 0:
            make_folder(folder)
            for name, content in files.items():
                torch.save(content, folder / name)

    def restore(self, folder: Path) -> None:
        _lead(self._ranks, "restore", folder)
        self.actor.load_optimizer_state(_load(folder / OPTIMIZER_FILE))
        if self.critic:
            state = _load(folder / CRITIC_FILE)
            self.critic.load_weights(state["weights"])
            self.critic.load_optimizer_state(state["optimizer"])


def follow(ranks: Ranks) -> None:
    """Repeat the first rank's calls until it dismisses the others."""
    trainer = None
    while call := ranks.broadcast():
        name, *arguments = call
        if name == "open":
            trainer = None
            trainer = Trainer.open(arguments[0], ranks)
        else:
            getattr(trainer, name)(*arguments)


def dismiss(ranks: Ranks) -> None:
    ranks.broadcast(None)


def _supervised(samples: Sequence[Sample]) -> Loss:
    count = sum(sample.action_count for sample in samples)
    return lambda logprobs, _: -logprobs / count


def _lead(ranks: Ranks, *call: object) -> None:
    if ranks.rank == 0:
        ranks.broadcast(call)


def _load(file: Path) -> Any:
    return torch.load(file, map_location="cpu", weights_only=True)
