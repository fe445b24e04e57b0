"""Drawing episodes that earlier policy versions played.

The sampler keeps a few figures for each episode within the age limit, taken from signed updates. Tokens stay in the
lake until an episode is drawn.
"""

import math
import random
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tracelake.replay.buffer.admission import Admission
from tracelake.replay.buffer.config import ReplayConfig
from tracelake.replay.buffer.priorities import PRIORITY_FLOOR, draw_weights, probabilities
from tracelake.stream.control_events import TrainingSample
from tracelake.stream.episode_record import EpisodeRecord

TaskKey = tuple[str | None, str | None]


@dataclass(slots=True)
class Candidate:
    use: TrainingSample
    played_at: int
    """The number of RL updates behind the policy that played it."""
    priority: float
    task: TaskKey
    is_recovery: bool
    failure: tuple[object, ...] | None


def replay_count(batch: int, share: float, available: int) -> int:
    return min(available, math.floor(share * batch))


def task_key(record: EpisodeRecord) -> TaskKey:
    return record.started.environment, record.started.task_id


class Sampler:
    def __init__(self, admission: Admission, config: ReplayConfig, *, needs_advantage: bool) -> None:
        """`needs_advantage` is for stored baselines, under which a group that all scored alike teaches nothing."""
        self._admission, self._config, self._needs_advantage = admission, config, needs_advantage
        self._candidates: dict[str, Candidate] = {}
        self._left_out: Counter[str] = Counter()

    def offer(
        self, uses: Sequence[TrainingSample], update: int, read: Mapping[str, EpisodeRecord] | None = None
    ) -> None:
        """Take in what an update used. `read` holds its episodes, if the caller has just had them admitted."""
        for use in uses:
            if use.origin == "replay" and use.episode_id in self._candidates:
                self._candidates[use.episode_id].priority = _priority(use)
        fresh = [use for use in uses if use.origin == "fresh"]
        new = [use for use in fresh if (use.baseline_std and use.advantage) or not self._needs_advantage]
        self._left_out["no_advantage"] += len(fresh) - len(new)
        if self._config.where and new:
            matching = set(self._admission.lake.matching(self._config.where, [use.episode_id for use in new]))
            self._left_out["not_where"] += len(new) - len(matching)
            new = [use for use in new if use.episode_id in matching]
        read = read or self._admission.read(new, self._left_out)
        for use in (each for each in new if each.episode_id in read):
            self._candidates[use.episode_id] = _candidate(use, update - (use.lag or 0), read[use.episode_id])
        if (excess := len(self._candidates) - self._config.capacity) > 0:
            self._drop(sorted(self._candidates, key=lambda name: self._candidates[name].played_at)[:excess], "no_room")

    def pool(self, update: int, tasks: Collection[TaskKey] | None = None) -> list[Candidate]:
        """What the update may draw from."""
        oldest = update - self._config.max_lag
        self._drop([name for name, each in self._candidates.items() if each.played_at < oldest], "too_old")
        (standing := self._admission.standing).update()
        for name, reason in [(name, reason) for name in self._candidates if (reason := standing.bar(name))]:
            self._drop([name], reason)
        return [each for each in self._candidates.values() if tasks is None or each.task in tasks]

    def draw(
        self, pool: Sequence[Candidate], count: int, update: int, seed: int, progress: float
    ) -> list[TrainingSample]:
        """The quotas first, as far as they can be filled. They are to tilt the batch, so no weight undoes them."""
        config, rng = self._config, random.Random(seed)
        failures = Counter(each.failure for each in pool)
        rare = [each for each in pool if each.failure and failures[each.failure] <= config.rare_below * len(pool)]
        drawn: list[tuple[Candidate, float]] = []
        for share, members in (
            (config.recoveries, [each for each in pool if each.is_recovery]),
            (config.rare_failures, rare),
        ):
            drawn += self._pick(members, min(round(share * count), count - len(drawn)), rng, progress)
        taken = {each.use.episode_id for each, _ in drawn}
        drawn += self._pick(
            [each for each in pool if each.use.episode_id not in taken], count - len(drawn), rng, progress
        )
        replayed = {"origin": "replay", "teacher": None}
        return [
            each.use.model_copy(update=replayed | {"lag": update - each.played_at, "weight": weight})
            for each, weight in drawn
        ]

    def read(self, drawn: Sequence[TrainingSample]) -> dict[str, EpisodeRecord]:
        """The drawn episodes that still pass every check."""
        records = self._admission.read(drawn, self._left_out)
        for use in drawn:
            if use.episode_id not in records:
                self._candidates.pop(use.episode_id, None)
        return records

    def left_out(self) -> Counter[str]:
        """By reason, since the last call."""
        counts, self._left_out = +self._left_out, Counter()
        return counts

    def _pick(
        self, members: Sequence[Candidate], count: int, rng: random.Random, progress: float
    ) -> list[tuple[Candidate, float]]:
        config, count = self._config, min(count, len(members))
        if not config.priority_exponent or not count:
            return [(each, 1.0) for each in rng.sample(members, count)]
        chances = probabilities([each.priority for each in members], config.priority_exponent)
        weights = draw_weights(chances, config.first_weight_exponent + progress * (1 - config.first_weight_exponent))
        return rng.choices(list(zip(members, weights, strict=True)), chances, k=count)

    def _drop(self, episode_ids: Iterable[str], reason: str) -> None:
        for episode_id in episode_ids:
            del self._candidates[episode_id]
            self._left_out[reason] += 1


def _priority(use: TrainingSample) -> float:
    return PRIORITY_FLOOR + (abs(use.advantage or 0) if use.priority is None else use.priority)


def _candidate(use: TrainingSample, played_at: int, record: EpisodeRecord) -> Candidate:
    ended, checks = record.ended, record.verdict.checks if record.verdict else ()
    met_error = any(each.is_error for turn in record.turns for each in turn.observations)
    failed_checks = tuple(check.name for check in checks if not check.passed)
    kind = record.started.environment, ended.authorized, ended.stop_reason, ended.outcome, failed_checks
    recovered = met_error and bool(ended.success)
    return Candidate(use, played_at, _priority(use), task_key(record), recovered, None if ended.success else kind)
