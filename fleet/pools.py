"""Those who play a router's assignments, and the pool that is the router's own process."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from tracelake.rollout.agents.base import Agent
from tracelake.rollout.episode import is_spoiled
from tracelake.rollout.scheduler import EpisodeScheduler
from tracelake.stream.control_events import Assignment, AssignmentsIssued, EpisodeRef
from tracelake.stream.journal import Stream


@dataclass(frozen=True)
class PollResult:
    """By assignment id."""

    ended: dict[str, EpisodeRef] = field(default_factory=dict)
    returned: list[str] = field(default_factory=list)
    """To be issued again."""


class WorkerPool(ABC):
    rest_seconds: float
    """How long to wait between two calls of `collect`."""

    @property
    def size(self) -> int:
        """How many workers there are to spread the work over."""
        return 1

    @abstractmethod
    def room(self) -> tuple[int, int] | None:
        """The free slots, and all slots, of the worker that `give` will go to. None if nobody has any."""

    @abstractmethod
    def give(self, assignments: Sequence[Assignment], control: Stream) -> None:
        """Record the assignments as issued, and only then have them played: at the latest, from the next poll."""

    @abstractmethod
    def collect(self) -> PollResult: ...

    def recover(self) -> None:  # noqa: B027
        """Learn which episodes outlived the last learner."""

    def is_playing(self, assignment_id: str) -> bool:
        return False

    def still_counts(self, episode: EpisodeRef) -> bool:
        """Ask once, before it is used. Its machine may have been revoked since it ended."""
        return True


class LocalPool(WorkerPool):
    rest_seconds = 0
    agent: Agent
    """Change it only while nothing is being played."""

    def __init__(self, scheduler: EpisodeScheduler, slots: int) -> None:
        self.scheduler, self._slots = scheduler, slots

    def room(self) -> tuple[int, int] | None:
        free = self._slots - self.scheduler.playing
        return (free, self._slots) if free else None

    def give(self, assignments: Sequence[Assignment], control: Stream) -> None:
        # Each environment has a reference solution of its own.
        versions = dict.fromkeys(self.agent.player(each).version for each in self.scheduler.environments.values())
        deadline = datetime.now(UTC) + timedelta(seconds=self.scheduler.context.budget.seconds)
        control.record(
            AssignmentsIssued(policy_version=",".join(versions), deadline=deadline, assignments=tuple(assignments))
        )
        self.scheduler.start(self.agent, assignments)

    def collect(self) -> PollResult:
        result = PollResult()
        for name, episode in self.scheduler.step(self.agent).items():
            if episode.ended and is_spoiled(episode.ended):
                result.returned.append(name)
            else:
                result.ended[name] = episode.ref
        return result
