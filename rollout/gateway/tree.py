"""Finding the earlier turn that a request continues, by what its messages say and not by how they are spelled."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

from pydantic_core import to_json

from tracelake.policy.chat.tool_calls import arguments_of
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


@dataclass(frozen=True)
class Match(Generic[History]):
    parent: Node[History] | None
    new: Sequence[Said]
    digest: bytes


class Tree(Generic[History]):
    def __init__(self) -> None:
        self._nodes: dict[bytes, Node[History]] = {}

    def find(self, request: ChatRequest) -> Match[History]:
        """The deepest turn whose whole conversation, under the same tools, the request begins with."""
        digest, parent, known = hashlib.sha256(to_json(request.tools)).digest(), None, 0
        for count, said in enumerate(request.messages, 1):
            digest = _chained(digest, said)
            if said.role == "assistant" and digest in self._nodes:
                parent, known = self._nodes[digest], count
        return Match(parent, request.messages[known:], digest)

    def add(self, match: Match[History], reply: Said, node: Node[History]) -> None:
        self._nodes[_chained(match.digest, reply)] = node


def _chained(before: bytes, said: Said) -> bytes:
    """Clients drop reasoning, make up ids, trim replies and spell arguments anew."""
    text = said.text.strip() if said.role == "assistant" else said.text
    calls = [(call.tool, call.arguments if (read := arguments_of(call)) is None else read) for _, call in said.calls]
    spelled = json.dumps(calls, sort_keys=True) if calls else ""
    return hashlib.sha256(before + to_json([said.role, text, spelled])).digest()
