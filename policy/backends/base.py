"""What every way of sampling turns offers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

from tracelake.policy.chat.format import ChatFormat
from tracelake.policy.config import Precision
from tracelake.stream.errors import TracelakeError


@dataclass(frozen=True)
class Request:
    key: str
    """Requests with one key are turns of one episode."""
    context: list[int]
    max_tokens: int
    seed: int


@dataclass(frozen=True)
class Completion:
    version: str
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class Generator(ABC):
    """Samples untruncated, so that the stored log-probs are the policy's own."""

    chat: ChatFormat
    context_limit: int
    temperature: float
    dtype: Precision
    version: str
    """Of the weights that a request submitted now will get, or older."""

    @abstractmethod
    def submit(self, request: Request) -> None: ...

    @abstractmethod
    def advance(self) -> dict[str, Completion | TracelakeError]:
        """Work for a while, and return the turns that have ended, by key. An error fails only its episode."""

    @abstractmethod
    def switch(self, folder: Path, version: str) -> None:
        """Take up a later checkpoint of the same run. A turn that has begun ends under its own weights."""

    @abstractmethod
    def forget(self, key: str) -> None: ...
