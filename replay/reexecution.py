"""Running recorded actions again through the gate, the environment and the verifier."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache

from pydantic import BaseModel

from tracelake.core.files import validated
from tracelake.lakehouse.lake import Lake
from tracelake.replay.corrections.rescoring import current_scores
from tracelake.replay.differences import Difference, first_difference
from tracelake.replay.sources import Missing, Sources, Unavailable
from tracelake.replay.unmasking import secrets_of
from tracelake.rollout.config import Budget
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.episode import Episode
from tracelake.rollout.incidents import Announcer, refuse_if_open
from tracelake.rollout.provenance import Player
from tracelake.rollout.rehearsal import Rehearsal, rehearse
from tracelake.rollout.scheduler import Agent
from tracelake.rollout.scoring import Stop
from tracelake.sandbox.environment import Environment, Task
from tracelake.sandbox.gate import APPROVED, Gate
from tracelake.sandbox.scope import SignedScope
from tracelake.stream.control_events import Assignment, NewScore
from tracelake.stream.episode_events import ActionProposed, ObservationReturned
from tracelake.stream.episode_record import EpisodeRecord
from tracelake.stream.reward import RewardWeights


@dataclass
class ReplayReport:
    same: int = 0
    differences: list[Difference] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    external_calls: int = 0
    """Calls whose recorded result was used, because their tool reaches outside its session."""


def _recorded_setting(context: EpisodeContext, record: EpisodeRecord, rescored: NewScore | None) -> EpisodeContext:
    started = record.started
    weights = {"evidence": rescored.evidence_weight} if rescored else started.reward_weights
    return context.changed(
        budget=validated(Budget, started.budget or {}, record.id),
        weights=validated(RewardWeights, weights or {}, record.id),
        scope=validated(SignedScope, started.scope, record.id),
    )


class _Replayed(Rehearsal):
    def __init__(self, context: EpisodeContext, record: EpisodeRecord, environment: Environment, task: Task) -> None:
        assignment = Assignment(assignment_id=record.id, environment=environment.name, task_id=task.id, seed=0)
        player = Player(record.started.source, record.first.versions.policy or "unknown")
        super().__init__(context, environment, task, assignment, player)
        self.record, self.external_calls, self._recorded_output = record, 0, False
        turns = record.turns
        self._times = {r.step: at for turn in turns for r, at in zip(turn.rulings, turn.decided_at, strict=True)}
        self._results = {each.step: each for turn in turns for each in turn.observations}
        approved = {each.step for turn in turns for each in turn.rulings if each.reason == APPROVED}
        self._gate = Gate(context.scope, context.home.trust, lambda _: self._step in approved)

    @property
    def _step(self) -> int:
        return len(self.steps) + 1

    def _decision_time(self) -> datetime:
        return self._times.get(self._step, self.record.last.time)

    def _run_tool(self, name: str, arguments: BaseModel) -> tuple[str | bytes, bool]:
        if not self.environment.session_type.is_external(self._tools[name]):
            return super()._run_tool(name, arguments)
        self.external_calls += 1
        self._recorded_output = True
        recorded = self._results.get(self._step, ObservationReturned(step=None, text=""))
        return recorded.text, recorded.is_error

    def _masked_output(self, text: str) -> str:
        is_masked, self._recorded_output = self._recorded_output, False
        return self.placeholders.mask_written(text) if is_masked else super()._masked_output(text)


class _RecordedAgent(Agent):
    def player(self, environment: Environment) -> Player:
        raise AssertionError("a replayed episode has its own")

    def act(self, episodes: Sequence[Episode]) -> list[ActionProposed | Stop]:
        return [self._next(each) for each in episodes]

    def _next(self, episode: Episode) -> ActionProposed | Stop:
        assert isinstance(episode, _Replayed)
        turns, ended = episode.record.turns, episode.record.ended
        return turns[episode.turns].action if episode.turns < len(turns) else Stop(ended.status, ended.stop_reason)


def replay(lake: Lake, episode_ids: Sequence[str], sources: Sources, announce: Announcer) -> ReplayReport:
    report, context, rescored = ReplayReport(), EpisodeContext(lake.home, announce), current_scores(lake)

    @cache
    def make_ready(environment: Environment) -> None:
        environment.check_machine()
        refuse_if_open(lake, [environment.name])

    def episodes() -> Iterator[_Replayed]:
        for episode_id, found in lake.each_record(episode_ids):
            try:
                record, environment, task = sources.of(found)
                secrets = secrets_of(record, lake.home.key)
            except Missing as error:
                report.differences.append(Difference(episode_id, "its start", str(error), {}))
                continue
            except Unavailable as error:
                report.skipped[str(error)] += 1
                continue
            make_ready(environment)
            recorded = _recorded_setting(context, record, rescored.get(episode_id))
            (replayed := _Replayed(recorded, record, environment, task)).placeholders.recall(secrets)
            yield replayed

    for each in rehearse(lake, context, _RecordedAgent(), episodes()):
        report.external_calls += each.external_calls
        if not (difference := first_difference(each.record, rescored.get(each.id), each, lake.home)):
            report.same += 1
        else:
            report.differences.append(difference)
    return report
