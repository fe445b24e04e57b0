"""Finding the earlier turn that a request continues, by what its messages say and not by how they are spelled."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Generic

from pydantic_core import from_json, to_json

from tracelake.rollout.agents.chat import History
from tracelake.rollout.gateway.apis.base import ChatRequest, Said


@dataclass
class Node(Generic[History]):
    turn: int
    history: History
    branch: int
    """Which conversation it belongs to, counted from 0."""
    key: str | None
    """The model's cache, until a request that continues the turn takes it over."""


@dataclass
class _Place(Generic[History]):
    """In a trie of messages."""

    after: dict[object, "_Place[History]"] = field(default_factory=dict)
    node: Node[History] | None = None


@dataclass(frozen=True)
class Match(Generic[History]):
    parent: Node[History] | None
    new: Sequence[Said]
    place: _Place[History]
    has_unknown_reply: bool


class Tree(Generic[History]):
    def __init__(self) -> None:
        self._root = _Place[History]()
        self._spelled = cache(spelled_alike)

    def find(self, request: ChatRequest) -> Match[History]:
        """The deepest turn whose whole conversation, under the same tools, the request begins with."""
        place, parent, known = _next(self._root, to_json(request.tools)), None, 0
        has_unknown_reply = False
        for count, said in enumerate(request.messages, 1):
            key = self._key(said)
            has_unknown_reply |= said.role == "assistant" and key not in place.after
            if (place := _next(place, key)).node:
                parent, known = place.node, count
        return Match(parent, request.messages[known:], place, has_unknown_reply)

    def add(self, match: Match[History], reply: Said, node: Node[History]) -> None:
        _next(match.place, self._key(reply)).node = node

    def _key(self, said: Said) -> object:
        """Clients drop reasoning, make up ids, trim replies and spell arguments anew."""
        if said.role != "assistant":
            return said.role, said.text
        return said.role, said.text.strip(), *[(each.tool, self._spelled(each.arguments)) for each in said.calls]


def _next(place: _Place[History], key: object) -> _Place[History]:
    return place.after.get(key) or place.after.setdefault(key, _Place())


def spelled_alike(arguments: str) -> str:
    try:
        return json.dumps(from_json(arguments), sort_keys=True)
    except ValueError:
        return arguments
