"""The agent that is a user's own program, with a policy behind the gateway."""

import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any

from tracelake.rollout.agents.base import Agent
from tracelake.rollout.agents.chat import ChatAgent
from tracelake.rollout.config import AgentSettings
from tracelake.rollout.episode import Episode
from tracelake.rollout.gateway.command import CommandProgram
from tracelake.rollout.gateway.programs import GRACE_SECONDS, FunctionProgram, Program
from tracelake.rollout.gateway.session import AgentSession, Delivery
from tracelake.rollout.provenance import Player
from tracelake.rollout.scoring import Stop
from tracelake.sandbox.environment import Environment
from tracelake.sandbox.registry import imported
from tracelake.stream.episode_events import ToolCall

_IDLE_SECONDS, _LEAST_PATIENCE_SECONDS = 0.05, 0.05


def open_program(settings: AgentSettings, given: Mapping[str, object] | None = None) -> Program | None:
    """`given` are functions by name."""
    if settings.agent_command:
        return CommandProgram(settings.agent_command, settings.agent_mounts)
    if name := settings.agent:
        return FunctionProgram(name, (given or {}).get(name) or imported(name))
    return None


def driven_by(program: Program | None, model: ChatAgent[Any]) -> Agent:
    return OutsideAgent(program, model) if program else model


class OutsideAgent(Agent):
    def __init__(self, program: Program, model: ChatAgent[Any]) -> None:
        self._program, self._model = program, model
        self._woken = model.woken or threading.Event()
        self.wake = self._woken.set
        self._sessions: dict[str, AgentSession[Any]] = {}
        self._leaving: list[Future[None]] = []
        self._heard_at, self._patience = 0.0, 0.2

    def player(self, environment: Environment) -> Player:
        return replace(self._model.player(environment), agent=self._program.code)

    def act(self, episodes: Sequence[Episode]) -> list[ToolCall | Stop | None]:
        for episode in episodes:
            if episode.id not in self._sessions:
                self._sessions[episode.id] = AgentSession(episode, self._model, self._program, self._woken.set)
        sessions = [self._sessions[each.id] for each in episodes]
        if not any(each.has_work for each in sessions):
            self._work_or_wait()
        actions: list[ToolCall | Stop | None] = []
        deliveries: list[Delivery] = []
        for episode, session in zip(episodes, sessions, strict=True):
            if session.has_work:
                self._heard_at = time.monotonic()
                actions.append(session.advance(deliveries) or episode.stop)
            else:
                episode.check_limits()
                actions.append(episode.stop)
        if deliveries:
            # The agent may act on a reply with tools of its own, so it is durable first.
            episodes[0].context.journal.commit()
            for deliver in deliveries:
                deliver()
        return actions

    def forget(self, episode: Episode) -> None:
        if session := self._sessions.pop(episode.id, None):
            for key in session.keys:
                self._model.drop(key)
            self._leaving = [each for each in (*self._leaving, session.run.ended) if not each.done()]
        if not self._sessions:
            # The process may end next, and the agents may have files or connections to close.
            wait(self._leaving, GRACE_SECONDS)
            self._leaving = []

    def _work_or_wait(self) -> None:
        """A local model waits a little for the agents that are between two requests, so that its batches are full."""
        began, asking = time.monotonic(), [bool(each.asked) for each in self._sessions.values()]
        rest = 0 if all(asking) else self._heard_at + self._patience - began if any(asking) else _IDLE_SECONDS
        if self._model.woken is None and rest > 0:
            self._woken.wait(min(rest, _IDLE_SECONDS))
            self._woken.clear()
            return
        for key, answer in self._model.answers().items():
            self._sessions[key.partition("/")[0]].answered[key] = answer
        self._patience = max((time.monotonic() - began) / 2, _LEAST_PATIENCE_SECONDS)
