"""What a local model and an endpoint have in common: they answer prompts, and so can play by the built-in loop."""

import threading
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from tracelake.core.errors import TracelakeError
from tracelake.core.types import derive_seed
from tracelake.policy.backends.endpoint import TooLong
from tracelake.rollout.agents.base import Agent
from tracelake.rollout.episode import Episode
from tracelake.rollout.scoring import Stop
from tracelake.stream.episode_events import ActionProposed, Message, ToolSpec

History = TypeVar("History")
"""A conversation up to a reply, in the model's own form. It never changes, so that several can go on from it."""
OUT_OF_CONTEXT = Stop("truncated", "context_limit")


class OverBudget(TooLong):
    def __init__(self, words: str = "the conversation exceeds the maximum context length of its budget") -> None:
        super().__init__(words)


@dataclass(frozen=True)
class Prompt(Generic[History]):
    key: str
    """Prompts with one key come one after another, and share a cache."""
    episode: Episode
    number: int
    """How many prompts the episode had before. It chooses the seed."""
    history: History | None
    messages: Sequence[Message]
    """Those after the history."""
    tools: Sequence[ToolSpec]
    max_tokens: int
    options: Mapping[str, Any] = field(default_factory=dict)
    """As in Chat Completions."""
    can_compact: bool = False
    """If so, it is better refused than answered with a turn that the context cuts short."""

    @property
    def seed(self) -> int:
        return derive_seed(self.episode.assignment.seed, self.number)


class ChatAgent(Agent, Generic[History]):
    options: ClassVar[frozenset[str]]
    """Those of a prompt that it honours."""
    temperature: float
    woken: threading.Event | None
    """Of one that only waits for a server. Setting it makes `answers` return."""

    def __init__(self) -> None:
        self._histories: dict[str, History] = {}
        self._waiting: set[str] = set()

    @abstractmethod
    def ask(self, prompt: Prompt[History]) -> None:
        """Raises TracelakeError for a prompt that the model cannot be given."""

    @abstractmethod
    def answers(self) -> dict[str, tuple[ActionProposed, History] | TracelakeError]:
        """Work or wait for a while, and return the turns that have ended, by key."""

    @abstractmethod
    def drop(self, key: str) -> None: ...

    @abstractmethod
    def compacted(self, history: History, opening: Sequence[Message], turns: int, note: str) -> History:
        """The opening with the note, and only so many of the last turns."""

    def act(self, episodes: Sequence[Episode]) -> list[ActionProposed | Stop | None]:
        answers: dict[str, tuple[ActionProposed, History] | TracelakeError] = {}
        for episode in (each for each in episodes if each.id not in self._waiting):
            self._waiting.add(episode.id)
            history, started = self._histories.get(episode.id), episode.started
            messages, most = started.messages if history is None else episode.replies, episode.budget.tokens_per_turn
            tools, can_compact = started.tools, episode.can_compact
            try:
                self.ask(Prompt(episode.id, episode, episode.turns, history, messages, tools, most, {}, can_compact))
            except TracelakeError as error:
                answers[episode.id] = error
        answers |= self.answers()
        return [self._answer(episode, answers.get(episode.id)) for episode in episodes]

    def forget(self, episode: Episode) -> None:
        self._histories.pop(episode.id, None)
        self._waiting.discard(episode.id)
        self.drop(episode.id)

    def _answer(
        self, episode: Episode, answer: tuple[ActionProposed, History] | TracelakeError | None
    ) -> ActionProposed | Stop | None:
        if answer is None:
            return None
        self._waiting.remove(episode.id)
        if isinstance(answer, TooLong) and episode.can_compact:
            left, history = episode.compact(), self._histories[episode.id]
            turns = episode.turns + 1 - left.first_turn
            self._histories[episode.id] = self.compacted(history, episode.started.messages, turns, left.note)
            return None
        # Filling the context is the agent's doing, so it is graded like any other limit. A long task is not.
        if isinstance(answer, OverBudget) or (isinstance(answer, TooLong) and episode.turns):
            return OUT_OF_CONTEXT
        if isinstance(answer, TracelakeError):
            episode.fail_to_generate(answer)
            return episode.stop
        action, self._histories[episode.id] = answer
        return action
