"""What every way of sampling turns offers."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from tracelake.core.errors import TracelakeError
from tracelake.policy.chat.format import ChatFormat


@dataclass(frozen=True)
class Request:
    key: str
    """Requests with one key are turns of one episode."""
    context: list[int]
    max_tokens: int
    seed: int
    on_wait: Callable[[float], None] = field(default=lambda _: None, compare=False)
    """Is told of the seconds that it has waited for a server to come back."""


@dataclass(frozen=True)
class Completion:
    version: str
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    later_versions: dict[int, str] = field(default_factory=dict)
    """If the weights changed during the turn: each next version, by the place of its first token in `ids`."""


class Generator(ABC):
    """Samples untruncated, so that the stored log-probs are the policy's own."""

    chat: ChatFormat
    context_limit: int
    temperature: float
    dtype: str
    """What the sampler computes in, or `unknown` for a server that does not tell."""
    version: str
    """Of the weights that a request submitted now will get, or older."""
    woken: threading.Event | None = None
    """Of one that only waits for a server. Setting it makes `advance` return."""

    @abstractmethod
    def submit(self, request: Request) -> None: ...

    @abstractmethod
    def advance(self) -> dict[str, Completion | TracelakeError]:
        """Work for a while, and return the turns that have ended, by key. An error fails only its episode."""

    @abstractmethod
    def switch(self, folder: Path, version: str) -> None:
        """Take up a later checkpoint of the same run. A turn that has begun ends under its own weights."""

    def expect(self, turns: Iterable[tuple[list[int], list[int]]]) -> None:  # noqa: B027
        """Earlier contexts and their completions, as a hint for drafting. It is read only if it is of use."""

    @abstractmethod
    def forget(self, key: str) -> None: ...
