"""Agents without a model: an environment's reference solution, or a file of actions."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from pydantic import JsonValue

from tracelake.core.files import read_text, validated
from tracelake.core.types import Settings, fingerprint
from tracelake.rollout.agents.base import Agent
from tracelake.rollout.episode import FINISHED, Episode
from tracelake.rollout.provenance import Player
from tracelake.rollout.scoring import Stop
from tracelake.sandbox.environment import Environment, Script, Task
from tracelake.sandbox.registry import code_version
from tracelake.stream.episode_events import ActionProposed, ToolCall


class ScriptAgent(Agent):
    def __init__(self, name: str, script: Callable[[Task], Script] | None) -> None:
        """Without a script, it plays the reference solution."""
        self._name, self._script = name, script
        self._scripts: dict[str, Script] = {}

    def player(self, environment: Environment) -> Player:
        return Player("actions", f"actions-{fingerprint(self._name, code_version(type(environment)))}")

    def act(self, episodes: Sequence[Episode]) -> list[ActionProposed | Stop]:
        return [self._next(episode) for episode in episodes]

    def forget(self, episode: Episode) -> None:
        self._scripts.pop(episode.id, None)

    def _next(self, episode: Episode) -> ActionProposed | Stop:
        try:
            if episode.id in self._scripts:
                return ActionProposed(calls=(self._scripts[episode.id].send(episode.steps[-1]),))
            self._scripts[episode.id] = (self._script or episode.environment.reference)(episode.task)
            return ActionProposed(calls=(next(self._scripts[episode.id]),))
        except StopIteration:
            return FINISHED
        except Exception as error:
            episode.fail("reference", error)
            return FINISHED


class ReferenceAgent(ScriptAgent):
    def __init__(self) -> None:
        super().__init__("reference", None)

    def player(self, environment: Environment) -> Player:
        return Player("reference", f"reference-{code_version(type(environment))}")


class ActionsAgent(Agent):
    def __init__(self, calls: Sequence[ToolCall]) -> None:
        self.calls = calls

    def player(self, environment: Environment) -> Player:
        return Player("actions", f"actions-{fingerprint(self.calls)}")

    def act(self, episodes: Sequence[Episode]) -> list[ActionProposed | Stop]:
        return [
            ActionProposed(calls=(self.calls[each.turns],)) if each.turns < len(self.calls) else FINISHED
            for each in episodes
        ]


class _Action(Settings):
    tool: str
    arguments: JsonValue = {}  # noqa: RUF012


def read_actions(path: Path) -> list[ToolCall]:
    lines = [(number, line) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]
    actions = [validated(_Action, line, f"{path}, line {number}") for number, line in lines]
    return [ToolCall(tool=each.tool, arguments=json.dumps(each.arguments, ensure_ascii=False)) for each in actions]
