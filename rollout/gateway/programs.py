"""An outside agent's code, and the kind that is a Python function."""

import asyncio
import inspect
import json
import logging
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextvars import ContextVar
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

from pydantic_core import to_jsonable_python

from tracelake.core.errors import BadInput, TracelakeError, first_cause
from tracelake.core.files import validated
from tracelake.rollout.episode import Episode
from tracelake.rollout.gateway.apis.base import MODEL_NAME
from tracelake.rollout.gateway.link import Item, Link
from tracelake.rollout.gateway.versions import version_of
from tracelake.sandbox.environment import Environment
from tracelake.stream.episode_events import AgentCode, AgentExited, ToolCall

GRACE_SECONDS = 5
"""How long a function may go on after its episode has ended."""
_BLOCKED = "the agent's code blocks its event loop; use async clients, or asyncio.to_thread"
_WARNING_SECONDS = 20
_EPISODE: ContextVar[str | None] = ContextVar("episode", default=None)


class Run(ABC):
    ended: Future[None]

    @abstractmethod
    def stop(self, *, is_late: bool) -> Item | None:
        """After it, the agent can change nothing. Returns what there is to record."""


class Program(ABC):
    code: AgentCode
    hint = ""
    """Added to the error of an episode in which it did not get going."""

    def check(self, environment: Environment) -> None:  # noqa: B027
        """Raise BadInput if it must not play there."""

    @abstractmethod
    def start(self, link: Link, episode: Episode) -> Run: ...


class AgentEpisode:
    """What `async def agent(episode)` is given."""

    model = MODEL_NAME

    def __init__(self, link: Link, root: str) -> None:
        self._link = link
        self.id, self.api_key = link.id, link.key
        self.base_url, self.mcp_url = f"{root}/{link.id}/v1", f"{root}/{link.id}/mcp/{link.key}"
        self.messages: list[dict[str, Any]] = [each.model_dump() for each in link.messages]
        self.tools = [each.as_function() for each in link.tools]

    @property
    def done(self) -> bool:
        return self._link.done

    async def call(self, name: str, arguments: Mapping[str, object] | str | None = None) -> str:
        """Through the gate. `arguments` may be JSON text."""
        text = arguments if isinstance(arguments, str) else json.dumps(to_jsonable_python(arguments or {}))
        call = validated(ToolCall, {"tool": name, "arguments": text}, "call")
        return (await asyncio.wrap_future(self._link.call(call))).text


AgentFunction = Callable[[AgentEpisode], Awaitable[object]]


class FunctionProgram(Program):
    def __init__(self, name: str, function: Any) -> None:
        if not (inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)):
            raise BadInput(f"agent {name}: expected MODULE:FUNCTION, naming an `async def agent(episode)`")
        self._function: AgentFunction = function
        self.code = AgentCode(kind="function", name=name, version=version_of(function))

    def start(self, link: Link, episode: Episode) -> Run:
        return _FunctionRun(self._function, link)


class _AgentLoop:
    """One for all functions, since a client that they share works only on the loop that it first met."""

    def __init__(self) -> None:
        self.loop, self._answered = asyncio.new_event_loop(), threading.Event()
        self._answered.set()
        self._episodes: WeakKeyDictionary[object, str | None] = WeakKeyDictionary()
        self.loop.set_task_factory(self._new_task)
        threading.Thread(target=self.loop.run_forever, name="tracelake-agents", daemon=True).start()
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def running_episode(self) -> str | None:
        task = asyncio.current_task(self.loop)
        return self._episodes.get(task) if task else None

    @property
    def is_still_blocked(self) -> bool:
        return not self._answered.is_set()

    def is_blocked(self) -> bool:
        if self.is_still_blocked:
            return True
        self._answered.clear()
        self.loop.call_soon_threadsafe(self._answered.set)
        return not self._answered.wait(GRACE_SECONDS)

    def _new_task(self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
        self._episodes[task := asyncio.Task(work, loop=loop, **options)] = _EPISODE.get()
        return task

    def _watch(self) -> None:
        while True:
            time.sleep(_WARNING_SECONDS)
            self.loop.call_soon_threadsafe((answered := threading.Event()).set)
            if not answered.wait(_WARNING_SECONDS):
                logging.getLogger("tracelake").warning("warning: %s: %s", self.running_episode, _BLOCKED)
                answered.wait()


@cache
def _agent_loop(process: int) -> _AgentLoop:
    return _AgentLoop()


class _FunctionRun(Run):
    def __init__(self, function: AgentFunction, link: Link) -> None:
        from tracelake.rollout.gateway.server import Gateway

        self._link, self._agents, gateway = link, _agent_loop(os.getpid()), Gateway.running()
        gateway.open(link)
        self._close = partial(gateway.close, link)
        playing = self._play(function, AgentEpisode(link, gateway.url))
        # Its task, and each that this starts, inherits the episode's id.
        token = _EPISODE.set(link.id)
        self.ended = asyncio.run_coroutine_threadsafe(playing, self._agents.loop)
        _EPISODE.reset(token)
        if self._agents.is_still_blocked:
            link.put(TracelakeError(_BLOCKED))

    def stop(self, *, is_late: bool) -> Item | None:
        loop = self._agents.loop
        if self._agents.is_blocked() if is_late else self._agents.is_still_blocked:
            self._close()
            self.ended.cancel()
            # The episode that blocks has hung, perhaps by its model's doing. The others only waited for it.
            is_its_doing = self._agents.running_episode == self._link.id
            return AgentExited(error=_BLOCKED) if is_its_doing else TracelakeError(_BLOCKED)
        if is_late:
            self.ended.cancel()
        elif not self.ended.done():
            loop.call_soon_threadsafe(loop.call_later, GRACE_SECONDS, self.ended.cancel)
        return None

    async def _play(self, function: AgentFunction, episode: AgentEpisode) -> None:
        try:
            await function(episode)
            self._link.put(AgentExited())
        # Even SystemExit, which would end the loop for all.
        except BaseException as error:
            cause = first_cause(error)
            self._link.put(AgentExited(error=f"{type(cause).__name__}: {cause}"))
        finally:
            self._close()
