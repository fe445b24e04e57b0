"""The supervised stages: record the reference solution or select episodes, then imitate them."""

import random
from collections import Counter
from collections.abc import Iterator
from itertools import count, islice

from jinja2 import TemplateError

from tracelake.core.display import tally
from tracelake.core.errors import TracelakeError
from tracelake.lakehouse.lake import Lake
from tracelake.learner.samples import TRAINING_COST, Sample
from tracelake.policy.chat.demonstrations import tokenize_demonstration
from tracelake.policy.model import Policy
from tracelake.rollout.agents.scripted import ReferenceAgent
from tracelake.sandbox.environment import Environment
from tracelake.stream.control_events import AssignmentsAccepted, EpisodeRef, TrainingSample
from tracelake.stream.episode_record import EpisodeRecord
from tracelake.training.run import Run
from tracelake.training.stages import tasks
from tracelake.training.updates import imitate, sft_rates

_READ_AT_ONCE, _SPARE_FACTOR = 1000, 4


class Demonstrations:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.left_out: Counter[str] = Counter()
        self.records = self._select(run.config.sft.where) if run.config.sft.where else self._record()
        if not self.records:
            cause = f"all were left out: {tally(self.left_out)}" if self.left_out else "sft.tag_shares keeps no task"
            raise TracelakeError(f"there is no demonstration to learn from; {cause}")
        self._usable: list[tuple[TrainingSample, Sample]] = []

    def imitate(self, stage: str, compute_tokens: int | None = None) -> None:
        """Train for the configured steps, or until at least `compute_tokens` have been spent."""
        run, config = self._run, self._run.config.sft
        trainer = run.store.trainer(stage, run.history.latest("sft", stage), config, None)
        policy = trainer.policy
        self._usable = self._usable or self._tokenized(policy)
        steps = (
            config.updates * config.steps_per_update
            if compute_tokens is None
            else self._steps_for(stage, compute_tokens)
        )
        first_step = len(run.history.of_stage(stage)) * config.steps_per_update
        order = islice(self._order(stage), first_step * config.batch_size, None)
        for first in range(first_step, steps, config.steps_per_update):
            rates = sft_rates(config, first // config.steps_per_update, steps)
            picked = [self._usable[index] for index in islice(order, len(rates) * config.batch_size)]
            uses, samples = [use for use, _ in picked], [sample for _, sample in picked]
            metrics = imitate(trainer, uses, samples, rates)
            run.commit_update(
                stage, trainer, uses, metrics, self.left_out, optimizer_steps=len(rates), learning_rates=rates
            )
            run.progress(stage, first + len(rates), steps, f"loss {metrics.loss:.3f}")

    def _record(self) -> list[EpisodeRecord]:
        run, config = self._run, self._run.config.sft
        weights, seed = run.config.environment_weights, run.seed("demonstrations")
        drawn = tasks.demonstrated(
            run.environments, weights, config.tag_shares, seed, even_kinds=config.even_kinds, tags=run.config.tags
        )
        numbered = enumerate(islice(drawn, config.demonstrations))
        assignments = [run.assignment(f"demonstration/{index}", *task) for index, task in numbered]
        if run.fleet:
            episodes = run.fleet.play("demonstration", None, assignments, "demonstrations")
        else:
            episodes = run.play(ReferenceAgent(), assignments, "demonstrations")
        if records := list(run.admission().read([*episodes.values()], self.left_out).values()):
            run.router.accept("demonstration", episodes)
        return records

    def _select(self, condition: str) -> list[EpisodeRecord]:
        """Some are spare, as only tokenizing shows which fit. The choice is recorded, for a resumed run to keep."""
        run, config = self._run, self._run.config.sft
        admission = run.admission()
        admission.admit_foreign({(each.name, task) for each in run.environments for task in _held_out(each)})
        if earlier := accepted_demonstrations(run.lake, run.id):
            return list(admission.read(earlier, self.left_out, chosen_before=True).values())
        query = "SELECT episode_id, hash FROM episodes WHERE episode_id IN (SELECT unnest(?)) ORDER BY episode_id"
        matching = [EpisodeRef(**row) for row in run.lake.query(query, ["", *run.lake.matching(condition)])]
        random.Random(run.seed("demonstrations")).shuffle(matching)
        wanted, candidates = max(_SPARE_FACTOR * config.draws, _READ_AT_ONCE), iter(matching)
        records: list[EpisodeRecord] = []
        while some := list(islice(candidates, min(wanted - len(records), _READ_AT_ONCE))):
            records += admission.read(some, self.left_out).values()
        chosen = (each.ref for each in records)
        run.router.accept("demonstration", {f"demonstration/{index}": each for index, each in enumerate(chosen)})
        run.announce(f"{len(records)} of the {len(matching)} episodes that meet sft.where are drawn from")
        return records

    def _tokenized(self, policy: Policy) -> list[tuple[TrainingSample, Sample]]:
        config = self._run.config
        usable: list[tuple[TrainingSample, Sample]] = []
        longest = min(config.budget.context_tokens, policy.context_limit)
        for record in self.records:
            if config.sft.where and len(usable) == config.sft.draws:
                break
            try:
                segments = tokenize_demonstration(policy.chat, record)
            except (TemplateError, LookupError, TypeError, ValueError):
                if not config.sft.where:
                    raise
                segments = []
            if config.sft.where and not (segments and all(any(each.action_mask) for each in segments)):
                self.left_out["unfit_for_the_chat_template"] += 1
            elif config.sft.where and max(len(each.token_ids) for each in segments) > longest:
                self.left_out[f"over_{longest}_context_tokens"] += 1
            else:
                usable.append((_use(record), Sample(segments)))
        if not usable:
            raise TracelakeError(f"there is no demonstration to learn from; all were left out: {tally(self.left_out)}")
        if self.left_out:
            self._run.announce(f"warning: demonstrations were left out: {tally(self.left_out)}")
        return usable

    def _order(self, stage: str) -> Iterator[int]:
        for epoch in count():
            indices = range(len(self._usable))
            yield from random.Random(self._run.seed(stage, "epoch", epoch)).sample(indices, len(indices))

    def _steps_for(self, stage: str, compute_tokens: int) -> int:
        order, steps = self._order(stage), 0
        while compute_tokens > 0:
            batch = [self._usable[index][1] for index in islice(order, self._run.config.sft.batch_size)]
            compute_tokens -= TRAINING_COST * sum(sample.token_count for sample in batch)
            steps += 1
        return steps


def accepted_demonstrations(lake: Lake, run_id: str) -> list[EpisodeRef]:
    """In the order in which the run took them."""
    accepted = (each for each in lake.run_payloads(run_id, AssignmentsAccepted) if each.purpose == "demonstration")
    return list({name: episode for each in accepted for name, episode in each.episodes.items()}.values())


def _held_out(environment: Environment) -> list[str]:
    return [*environment.task_ids("validation"), *environment.task_ids("test")]


def _use(record: EpisodeRecord) -> TrainingSample:
    return TrainingSample(
        episode_id=record.id,
        hash=record.last.hash,
        origin="demonstration",
        reward=record.ended.reward,
    )
