"""What writes the turns of the episodes that a scheduler drives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from tracelake.rollout.episode import Episode
from tracelake.rollout.provenance import Player
from tracelake.rollout.scoring import Stop
from tracelake.sandbox.environment import Environment
from tracelake.stream.episode_events import ActionProposed, ToolCall


class Agent(ABC):
    wake: Callable[[], None] | None = None
    """Of one that does all the waiting in `act`. The scheduler calls it when a tool has finished."""

    @abstractmethod
    def player(self, environment: Environment) -> Player: ...

    @abstractmethod
    def act(self, episodes: Sequence[Episode]) -> Sequence[ActionProposed | ToolCall | Stop | None]:
        """Each episode's next turn or lone call. None for one that is not written yet, and is asked for again."""

    def forget(self, episode: Episode) -> None:  # noqa: B027
        """Drop what was kept for an episode that has ended."""
