"""What an episode records about where it came from."""

from dataclasses import dataclass

from tracelake.core.masking import Masker
from tracelake.core.types import fingerprint
from tracelake.rollout.calls import offered_tools
from tracelake.sandbox.environment import Environment, Task
from tracelake.sandbox.registry import code_version, environment_version
from tracelake.sandbox.scope import Scope
from tracelake.stream.control_events import Assignment
from tracelake.stream.episode_events import AgentCode, EpisodeStarted, Message, Revisions
from tracelake.stream.event import Versions
from tracelake.stream.reward import REWARD_REVISION, RewardWeights


@dataclass(frozen=True)
class Player:
    source: str
    """`model`, `endpoint`, `reference`, `actions`, or `driver` for a user's own loop."""
    version: str
    tokenizer_hash: str | None = None
    agent: AgentCode | None = None


def revisions_of(environment: Environment) -> Revisions:
    return Revisions(environment=environment.revision, verifier=environment.verifier.revision, reward=REWARD_REVISION)


def reward_version(weights: RewardWeights) -> str:
    return fingerprint(REWARD_REVISION, weights)


def versions_of(
    environment: Environment, task: Task, started: EpisodeStarted, player: Player, scope: Scope, weights: RewardWeights
) -> Versions:
    return Versions(
        task=fingerprint(task),
        environment=environment_version(environment),
        policy=player.version,
        reward=reward_version(weights),
        verifier=code_version(type(environment.verifier)),
        tools=fingerprint(started.tools),
        scope=scope.version,
        artifact=fingerprint(task.artifact),
    )


def opening_event(
    environment: Environment, task: Task, assignment: Assignment, player: Player, masker: Masker
) -> EpisodeStarted:
    return EpisodeStarted(
        source=player.source,
        environment=environment.name,
        task_id=task.id,
        split=task.split,
        tags=task.tags,
        assignment_id=assignment.assignment_id,
        attempt=assignment.attempt,
        group_id=assignment.group_id,
        seed=assignment.seed,
        messages=(
            Message(role="system", content=masker.mask(environment.instructions)),
            Message(role="user", content=masker.mask(task.prompt)),
        ),
        tools=tuple(tool.spec for tool in offered_tools(environment, task).values()),
        revisions=revisions_of(environment),
        tokenizer_hash=player.tokenizer_hash,
        agent=player.agent,
    )
