"""The supervised stages: record the reference solution, then imitate what the lake holds of it."""

import random
from collections import Counter
from collections.abc import Iterator
from itertools import count, islice

from tracelake.experiment import tasks
from tracelake.experiment.run import Run
from tracelake.learner.batches import check_samples
from tracelake.learner.samples import TRAINING_COST, Sample
from tracelake.policy.conversation import tokenize_demonstration
from tracelake.rollout.scripted import ReferenceAgent
from tracelake.stream.control_events import SampleUse
from tracelake.stream.errors import TracelakeError
from tracelake.stream.recording import Recording

DEMONSTRATION_PREFIX = "demonstration/"


class Demonstrations:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.left_out: Counter[str] = Counter()
        config = run.config.sft
        drawn = tasks.demonstrated(
            run.environments, run.config.environment_weights, config.tag_shares, run.seed("demonstrations")
        )
        numbered = enumerate(islice(drawn, config.demonstrations))
        assignments = [run.assignment(f"{DEMONSTRATION_PREFIX}{index}", *task) for index, task in numbered]
        episodes = run.play(ReferenceAgent(), assignments, "demonstrations")
        self.recordings: list[Recording] = list(run.admission().read([*episodes.values()], self.left_out).values())
        if not self.recordings:
            cause = f"all were left out: {dict(self.left_out)}" if episodes else "sft.tag_shares keeps no task"
            raise TracelakeError(f"there is no demonstration to learn from; {cause}")
        run.router.accept(episodes)
        if self.left_out:
            run.progress(f"warning: demonstrations were left out: {dict(self.left_out)}", 0, 0)
        self._samples: list[Sample] = []

    def imitate(self, stage: str, compute_tokens: int | None = None) -> None:
        """Train for the configured steps, or until at least `compute_tokens` have been spent."""
        run, config = self._run, self._run.config.sft
        trainer = run.store.trainer(stage, run.history.latest("sft", stage), config, None)
        policy = trainer.policy
        self._samples = self._samples or [Sample(tokenize_demonstration(policy.chat, each)) for each in self.recordings]
        steps = (
            config.updates * config.steps_per_update
            if compute_tokens is None
            else self._steps_for(stage, compute_tokens)
        )
        first_step = len(run.history.of_stage(stage)) * config.steps_per_update
        order = islice(self._order(stage), first_step * config.batch_size, None)
        for first in range(first_step, steps, config.steps_per_update):
            rates = [config.rate_at(step, step / steps) for step in range(first, steps)[: config.steps_per_update]]
            picked = list(islice(order, len(rates) * config.batch_size))
            uses, samples = (
                [_use(self.recordings[index]) for index in picked],
                [self._samples[index] for index in picked],
            )
            check_samples(uses, samples, policy.vocabulary_size)
            metrics = trainer.imitate(samples, rates)
            run.commit_update(
                stage, trainer, uses, metrics, self.left_out, optimizer_steps=len(rates), learning_rates=rates
            )
            run.tables.keep_up()
            run.progress(stage, first + len(rates), steps, f"loss {metrics.loss:.3f}")

    def _order(self, stage: str) -> Iterator[int]:
        for epoch in count():
            indices = range(len(self.recordings))
            yield from random.Random(self._run.seed(stage, "epoch", epoch)).sample(indices, len(indices))

    def _steps_for(self, stage: str, compute_tokens: int) -> int:
        order, steps = self._order(stage), 0
        while compute_tokens > 0:
            batch = [self._samples[index] for index in islice(order, self._run.config.sft.batch_size)]
            compute_tokens -= TRAINING_COST * sum(sample.token_count for sample in batch)
            steps += 1
        return steps


def _use(recording: Recording) -> SampleUse:
    return SampleUse(
        episode_id=recording.id,
        hash=recording.last.hash,
        origin="demonstration",
        reward=recording.ended.reward,
    )
