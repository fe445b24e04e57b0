"""All that an outside agent can reach of its episode: a queue that the scheduler's thread answers."""

import secrets
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tracelake.rollout.gateway.apis.base import ChatRequest, Refusal, Reply
from tracelake.stream.episode_events import AgentExited, EpisodeStarted, RequestRefused, ToolCall

ENDED = "The episode has ended."


class Result(NamedTuple):
    text: str
    is_error: bool


def _promise() -> Future[Any]:
    """One that a client which goes away cannot cancel."""
    (future := Future[Any]()).set_running_or_notify_cancel()
    return future


@dataclass(eq=False)
class ModelCall:
    request: ChatRequest
    reply: Future[Reply | Refusal] = field(default_factory=_promise)


@dataclass(eq=False)
class GatedCall:
    call: ToolCall
    reply: Future[Result] = field(default_factory=_promise)


Item = ModelCall | GatedCall | RequestRefused | AgentExited | Exception
"""An exception says that the agent could not be run."""


class Link:
    def __init__(self, episode_id: str, started: EpisodeStarted, wake: Callable[[], None]) -> None:
        self.id, self.key = episode_id, f"tl-{secrets.token_urlsafe(24)}"
        self.messages, self.tools = started.messages, started.tools
        self.inbox: deque[Item] = deque()
        self.done = False
        self._wake, self._lock, self._has_said_so = wake, threading.Lock(), False

    def ask(self, request: ChatRequest) -> Future[Reply | Refusal]:
        self.put(asked := ModelCall(request))
        return asked.reply

    def call(self, call: ToolCall) -> Future[Result]:
        self.put(made := GatedCall(call))
        return made.reply

    def put(self, item: Item) -> None:
        with self._lock:
            if self.done:
                self.turn_away(item)
            else:
                self.inbox.append(item)
        self._wake()

    def close(self) -> list[Item]:
        """Returns what was still waiting."""
        with self._lock:
            self.done = True
        return [self.inbox.popleft() for _ in range(len(self.inbox))]

    def turn_away(self, item: Item) -> None:
        """Agent loops end at a reply without calls, so they get one. No model writes it, and nothing records it."""
        if isinstance(item, GatedCall):
            item.reply.set_result(Result(ENDED, True))
        elif isinstance(item, ModelCall):
            item.reply.set_result(Refusal.of(401, "authentication_error", ENDED) if self._has_said_so else Reply(ENDED))
            self._has_said_so = True
