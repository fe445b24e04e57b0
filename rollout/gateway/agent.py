"""The agent that is a user's own program, with a policy behind the gateway."""

import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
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
        self.wake = self._note_tool_ended
        self._stirred: deque[str] = deque()
        self._has_tool_ended = False
        self._sessions: dict[str, AgentSession[Any]] = {}
        self._leaving: list[Future[None]] = []
        self._heard_at, self._checked_at, self._patience = 0.0, 0.0, 0.2

    def player(self, environment: Environment) -> Player:
        self._program.check(environment)
        return replace(self._model.player(environment), agent=self._program.code)

    def act(self, episodes: Sequence[Episode]) -> list[ToolCall | Stop | None]:
        """It answers the agents by itself, until the scheduler has something to do or a moment has passed."""
        waiting, until = {each.id: each for each in episodes}, time.monotonic() + _IDLE_SECONDS
        actions: dict[str, ToolCall | Stop | None] = {}
        if is_check_due := until > self._checked_at + _IDLE_SECONDS:
            self._checked_at = until
        for episode in episodes:
            if episode.id not in self._sessions:
                stir = partial(self._stir, episode.id)
                self._sessions[episode.id] = AgentSession(episode, self._model, self._program, stir)
            if self._sessions[episode.id].has_work:
                self._stirred.append(episode.id)
            elif is_check_due:
                episode.check_limits()
                actions |= {episode.id: episode.stop} if episode.stop else {}
        while True:
            self._advance(waiting, actions)
            if actions or self._has_tool_ended or time.monotonic() > until:
                self._has_tool_ended = False
                return [actions.get(each.id) for each in episodes]
            self._work_or_wait()

    def forget(self, episode: Episode) -> None:
        if session := self._sessions.pop(episode.id, None):
            for key in session.keys:
                self._model.drop(key)
            self._leaving = [each for each in (*self._leaving, session.run.ended) if not each.done()]
        if not self._sessions:
            # The process may end next, and the agents may have files or connections to close.
            wait(self._leaving, GRACE_SECONDS)
            self._leaving = []

    def _stir(self, episode_id: str) -> None:
        self._stirred.append(episode_id)
        self._woken.set()

    def _note_tool_ended(self) -> None:
        self._has_tool_ended = True
        self._woken.set()

    def _advance(self, waiting: dict[str, Episode], actions: dict[str, ToolCall | Stop | None]) -> None:
        deliveries: list[Delivery] = []
        for _ in range(len(self._stirred)):
            if (episode := waiting.get(self._stirred.popleft())) and episode.id not in actions:
                self._heard_at, journal = time.monotonic(), episode.context.journal
                episode.check_limits()
                if action := self._sessions[episode.id].advance(deliveries) or episode.stop:
                    actions[episode.id] = action
        if deliveries:
            # The agent may act on a reply with tools of its own, so it is durable first.
            journal.commit()
            for deliver in deliveries:
                deliver()

    def _work_or_wait(self) -> None:
        """A local model waits a little for the agents that are between two requests, so that its batches are full."""
        began = time.monotonic()
        if self._model.woken is None:
            asking = [bool(each.asked) for each in self._sessions.values()]
            rest = 0 if all(asking) else self._heard_at + self._patience - began if any(asking) else _IDLE_SECONDS
            if rest > 0:
                self._woken.wait(min(rest, _IDLE_SECONDS))
                self._woken.clear()
                return
        for key, answer in self._model.answers().items():
            self._sessions[episode_id := key.partition("/")[0]].answered[key] = answer
            self._stirred.append(episode_id)
        self._patience = max((time.monotonic() - began) / 2, _LEAST_PATIENCE_SECONDS)
