"""What a service's tasks are made of."""

import random
from abc import ABC, abstractmethod
from typing import ClassVar

from tracelake.core.types import Settings
from tracelake.sandbox.jail.base import Jail
from tracelake.stream.episode_events import Outcome

Behaviour = dict[str, str]
"""What the running service did, by the question that it was asked."""


class Deployment(Settings):
    service: str
    rule: str
    policy: str
    """The rule, as the agent is told it."""
    expected: Outcome
    files: dict[str, str]
    compliant: dict[str, str]
    """The same files after the smallest right change."""
    place: str
    """The file that decides the matter."""
    clue: str
    """Text that shows that the agent looked there."""


class Service(ABC):
    name: ClassVar[str]
    check: ClassVar[str]
    writable: ClassVar[tuple[str, ...]]

    @abstractmethod
    def draw(self, rng: random.Random, expected: Outcome) -> Deployment: ...

    @abstractmethod
    def survey(self, jail: Jail, token: str) -> Behaviour | str:
        """Start the real program on the jail's files and question it. Text is why it does not work."""
