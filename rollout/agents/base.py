"""What writes the turns of the episodes that a scheduler drives."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from tracelake.rollout.episode import Episode
from tracelake.rollout.provenance import Player
from tracelake.rollout.scoring import Stop
from tracelake.sandbox.environment import Environment
from tracelake.stream.episode_events import ActionProposed


class Agent(ABC):
    @abstractmethod
    def player(self, environment: Environment) -> Player: ...

    @abstractmethod
    def act(self, episodes: Sequence[Episode]) -> Sequence[ActionProposed | Stop | None]:
        """The next turn of each episode. None for one that is not written yet: it will be asked for again."""

    def forget(self, episode: Episode) -> None:  # noqa: B027
        """Drop what was kept for an episode that has ended."""
