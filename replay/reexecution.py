"""Running recorded actions again through the gate, the environment and the verifier."""

from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile

from tracelake.core.files import validated
from tracelake.core.masking import restored_bytes
from tracelake.lakehouse.lake import Lake
from tracelake.replay.corrections.standing import Standing
from tracelake.replay.differences import Difference, first_difference
from tracelake.replay.sources import Missing, Sources, Unavailable, secrets_of
from tracelake.rollout.config import Budget
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.episode import Episode
from tracelake.rollout.incidents import Announcer, refuse_if_open
from tracelake.rollout.playing import require_ready
from tracelake.rollout.provenance import Player
from tracelake.rollout.scheduler import thread_pool
from tracelake.rollout.scoring import Stop
from tracelake.sandbox.environment import Environment, Task
from tracelake.sandbox.final_state import FinalState
from tracelake.sandbox.gate import APPROVED
from tracelake.sandbox.jail.base import UnfitFiles
from tracelake.sandbox.scope import SignedScope
from tracelake.sandbox.workspace import JailSession
from tracelake.stream.control_events import Assignment, NewScore
from tracelake.stream.episode_events import ObservationReturned
from tracelake.stream.episode_record import EpisodeRecord
from tracelake.stream.reward import RewardWeights

_AHEAD = 32


@dataclass
class ReplayReport:
    same: int = 0
    differences: list[Difference] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    external_calls: int = 0
    """Calls whose recorded result was used, because their tool reaches outside its session."""

    @property
    def passed(self) -> bool:
        return self.same > 0 and not self.differences

    def add(self, difference: Difference | None, external_calls: int = 0) -> None:
        self.same += difference is None
        self.differences += [difference] if difference else []
        self.external_calls += external_calls


def replay(lake: Lake, episode_ids: Sequence[str], sources: Sources, announce: Announcer) -> ReplayReport:
    report, rescored = ReplayReport(), Standing(lake).scores
    context = EpisodeContext(lake.home, announce, in_memory=True)
    pools: dict[str, ThreadPoolExecutor] = {}
    running: deque[Future[tuple[Difference | None, int]]] = deque()
    with ExitStack() as cleanup:
        for episode_id, found in lake.each_record(episode_ids):
            try:
                record, environment, task = sources.of(found)
                secrets = secrets_of(record, lake.home)
            except Missing as error:
                report.add(Difference(episode_id, "its start", str(error), {}))
                continue
            except Unavailable as error:
                report.skipped[str(error)] += 1
                continue
            if environment.name not in pools or context.breaches:
                require_ready(lake, environment)
                pools[environment.name] = cleanup.enter_context(thread_pool(environment))
            work = partial(_replayed, context, environment, task, record, secrets, rescored.get(episode_id))
            if environment.threaded:
                running.append(pools[environment.name].submit(work))
            else:
                report.add(*work())
            if len(running) > _AHEAD:
                report.add(*running.popleft().result())
        for each in running:
            report.add(*each.result())
    refuse_if_open(lake, context.breaches)
    return report


def _replayed(
    context: EpisodeContext,
    environment: Environment,
    task: Task,
    record: EpisodeRecord,
    secrets: dict[str, str],
    rescored: NewScore | None,
) -> tuple[Difference | None, int]:
    started, steps = record.started, {step.number: step for step in record.steps()}
    times = {each.step: at for turn in record.turns for each, at in zip(turn.rulings, turn.decided_at, strict=True)}
    approved = {number for number, step in steps.items() if step.ruling and step.ruling.reason == APPROVED}
    weights = {"evidence": rescored.evidence_weight} if rescored else started.reward_weights
    context = replace(
        context,
        budget=validated(Budget, started.budget or {}, record.id),
        weights=validated(RewardWeights, weights or {}, record.id),
        scope=validated(SignedScope, started.scope, record.id),
        approver=lambda _: len(episode.steps) + 1 in approved,
    )
    assignment = Assignment(assignment_id=record.id, environment=environment.name, task_id=task.id, seed=0)
    player = Player(started.source, record.first.versions.policy or "unknown", agent=started.agent)
    episode: Episode = Episode(context, environment, task, assignment, player)
    with episode:
        episode.placeholders.recall(secrets)
        stored = _state_of_a_command(record, episode, secrets)
        for turn in takewhile(lambda _: not episode.done, record.turns):
            episode.propose(turn.action)
            while episode.has_call:
                episode.decide(times.get(number := len(episode.steps) + 1, record.last.time))
                results = steps[number].results if number in steps else ()
                episode.execute(
                    results[0] if results else ObservationReturned(step=None, text=""), reuse=stored is not None
                )
            episode.check_limits()
        again = episode.close(Stop(record.ended.status, record.ended.stop_reason), stored)
    return first_difference(record, rescored, again, context.home.masker, environment.volatile), episode.reused_results


def _state_of_a_command(record: EpisodeRecord, episode: Episode, secrets: dict[str, str]) -> bytes | None:
    """What its own shell did is no step, so the gate and the verifier are run again on the files that it left."""
    agent, session = record.started.agent, episode.session
    if not (agent and agent.kind == "command" and isinstance(session, JailSession) and record.final_state):
        return None
    state = restored_bytes(record.final_state, secrets)
    with suppress(UnfitFiles):
        FinalState.decode(state).apply(session.jail)
    return state
