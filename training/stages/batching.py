"""Choosing an RL update's episodes: fresh groups, and older episodes from the lake."""

import random
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tracelake.core.display import tally
from tracelake.core.errors import TracelakeError
from tracelake.lakehouse.run_history import History
from tracelake.learner.batches import compared, fresh_use
from tracelake.learner.teachers import Teacher, teacher_for
from tracelake.replay.buffer.sampler import Sampler, replay_count, task_key
from tracelake.stream.control_events import EpisodeRef, TrainingSample
from tracelake.stream.episode_record import EpisodeRecord
from tracelake.training.run import Run
from tracelake.training.stages.group_source import GroupSource


@dataclass
class Batch:
    uses: list[TrainingSample] = field(default_factory=list)
    records: dict[str, EpisodeRecord] = field(default_factory=dict)
    left_out: Counter[str] = field(default_factory=Counter)
    played: list[TrainingSample] = field(default_factory=list)
    """The fresh episodes that could be trained on, also those that a refill has replaced."""

    @property
    def reward(self) -> float:
        return statistics.fmean(use.reward or 0 for use in self.played)

    @property
    def equal_reward_share(self) -> float | None:
        groups = {self.group_of(use): use.baseline_std == 0 for use in self.played if use.baseline_std is not None}
        return statistics.fmean(groups.values()) if groups else None

    def turns(self) -> Iterator[tuple[list[int], list[int]]]:
        """Each one's prompt and completion."""
        for record in filter(None, (self.records.get(use.episode_id) for use in self.uses)):
            for tokens in filter(None, (turn.action.tokens for turn in record.turns)):
                yield list(tokens.prompt_ids), list(tokens.completion_ids)

    def group_of(self, use: TrainingSample) -> str | None:
        return self.records[use.episode_id].started.group_id


class Batcher:
    def __init__(self, run: Run, groups: GroupSource, teachers: Sequence[Teacher]) -> None:
        self._run, self._config, self._groups, self._teachers = run, run.config.rl, groups, teachers
        self._admission = run.admission(run.history.latest().policy.tokenizer_hash)
        stored = self._config.compares_groups and self._config.replay.baseline == "stored"
        self._sampler = Sampler(self._admission, self._config.replay, needs_advantage=stored)
        if self._config.replay.share:
            for earlier in (History.read(run.lake, name) for name in self._config.replay.runs):
                self._recall(earlier, first_number=-len(earlier.of_stage("rl")))
            self._recall(run.history, first_number=0)

    def batch(self, update: int) -> Batch:
        run, config, batch = self._run, self._config, Batch()
        least = config.fresh_groups(config.batch_size)
        same_tasks = None if config.replay.baseline == "stored" else self._groups.next_tasks(least, update)
        pool = self._sampler.pool(update, same_tasks) if config.replay.share else []
        self._add_fresh(batch, config.fresh_groups(len(pool)), update)
        count = replay_count(config.batch_size, config.replay.share, len(pool))
        if drawn := self._sampler.draw(
            pool, count, update, run.seed("replay", update), update / max(config.updates - 1, 1)
        ):
            self._add_replayed(batch, drawn)
        batch.left_out.update({f"replay_{reason}": count for reason, count in self._sampler.left_out().items()})
        random.Random(run.seed("rl", update)).shuffle(batch.uses)
        return batch

    def used(self, batch: Batch, update: int) -> None:
        if self._config.replay.share:
            self._sampler.offer(batch.uses, update, batch.records)

    def _recall(self, history: History, first_number: int) -> None:
        versions, now = history.of_stage("rl"), len(self._run.history.of_stage("rl"))
        numbers = {each.policy.step: number for number, each in enumerate(versions, first_number)}
        recent = [each for each in versions if numbers[each.policy.step] >= now - self._config.replay.max_lag]
        for update in history.updates(self._run.lake, recent):
            self._sampler.offer(update.samples, numbers[update.policy.step])

    def _add_fresh(self, batch: Batch, groups: int, update: int) -> None:
        config, settled = self._config, dict[str, EpisodeRef]()
        for _ in range(1 + config.max_refills):
            settled |= (taken := self._groups.take(groups, update))
            uses = self._admitted(batch, list(taken.values()))
            batch.played += uses
            idle = {batch.group_of(use) for use in uses if config.max_refills and not (use.baseline_std or use.teacher)}
            batch.uses += [use for use in uses if batch.group_of(use) not in idle]
            if not (groups := len(idle)):
                break
        if not batch.played:
            hint = f"see `tracelake sql \"SELECT error FROM episodes WHERE run_id = '{self._run.id}'\"`"
            raise TracelakeError(f"RL update {update + 1} has no group to learn from: {tally(batch.left_out)}; {hint}")
        batch.left_out += Counter(equal_rewards=len(batch.played) - len(batch.uses))
        self._groups.router.accept("rl", settled)

    def _admitted(self, batch: Batch, episodes: list[EpisodeRef]) -> list[TrainingSample]:
        config, history, uses = self._config, self._run.history, []
        recent = [history.latest("sft"), *history.of_stage("rl")[-config.staleness - 1 :]][-config.staleness - 1 :]
        lags = {each.policy.policy_version: lag for lag, each in enumerate(reversed(recent))}
        budget, longest = self._run.config.budget, self._run.config.max_action_tokens
        longest = longest if budget.compact else min(longest, budget.context_tokens)
        for record in self._admission.read(episodes, batch.left_out).values():
            if (lag := lags.get(record.first.versions.policy or "")) is None:
                batch.left_out["too_stale"] += 1
                continue
            if (teacher := teacher_for(record.started, self._teachers)) is None and config.method == "distill":
                batch.left_out["no_teacher"] += 1
                continue
            batch.records[record.id] = record
            use = fresh_use(record, lag, config, longest)
            uses.append(use.model_copy(update={"teacher": teacher.version}) if teacher else use)
        return compared(uses, batch.group_of, config, batch.left_out) if config.compares_groups else uses

    def _add_replayed(self, batch: Batch, drawn: list[TrainingSample]) -> None:
        config, read = self._config, self._sampler.read(drawn)
        batch.records |= read
        replayed = [use for use in drawn if use.episode_id in read]

        def task_of(use: TrainingSample) -> object:
            return task_key(batch.records[use.episode_id])

        if not config.compares_groups:
            batch.uses += [use.model_copy(update={"baseline_mean": None, "baseline_std": None}) for use in replayed]
        elif config.replay.baseline == "mixed":
            batch.uses = compared(batch.uses + replayed, task_of, config, batch.left_out)
        elif config.replay.baseline == "split":
            batch.uses += compared(replayed, task_of, config, batch.left_out)
        else:
            batch.uses += replayed
