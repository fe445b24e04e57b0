"""Putting a turn's calls to the gate in the order in which the model wrote them.

Agent libraries send them all at once. `report` could then overtake a call that the gate would have denied.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from tracelake.rollout.gateway.apis.base import Call
from tracelake.rollout.gateway.link import GatedCall
from tracelake.rollout.gateway.tree import spelled_alike

# How long a call waits for an earlier one, which the agent may have dropped. MCP clients give up after about five.
_PATIENCE_SECONDS, _REPORTS_PATIENCE_SECONDS = 1, 3


@dataclass
class _Written:
    tool: str
    arguments: str
    is_one_too_many: bool
    sent: GatedCall | None = None


class CallOrder:
    def __init__(self, calls_per_turn: int) -> None:
        self._most = calls_per_turn
        self._turns: dict[int, list[_Written]] = {}
        self.held: dict[GatedCall, float] = {}
        """With the time until which each waits."""

    @property
    def is_due(self) -> bool:
        return bool(self.held) and any(map(self._may_go, self.held))

    def expect(self, turn: int, calls: Iterable[Call]) -> None:
        self._turns[turn] = [
            _Written(each.tool, spelled_alike(each.arguments), place >= self._most) for place, each in enumerate(calls)
        ]

    def forget(self, turn: int) -> None:
        """Its conversation has gone on, so the agent has made all of its calls that it will."""
        self._turns.pop(turn, None)

    def add(self, sent: GatedCall) -> None:
        """An agent may fill in arguments, so the tool's name alone is a match too."""
        written = (each for turn in reversed(self._turns.values()) for each in turn)
        alike = [each for each in written if each.tool == sent.call.tool and not each.sent]
        arguments = spelled_alike(sent.call.arguments)
        if alike:
            (found := next((each for each in alike if each.arguments == arguments), alike[0])).sent = sent
            if found.is_one_too_many:
                sent.call = sent.call.model_copy(update={"malformed": f"a turn may hold at most {self._most} calls"})
        self.held[sent] = time.monotonic() + (
            _REPORTS_PATIENCE_SECONDS if sent.call.tool == "report" else _PATIENCE_SECONDS
        )

    def take(self) -> GatedCall | None:
        if sent := next(filter(self._may_go, self.held), None):
            del self.held[sent]
            turn, place = self._place_of(sent)
            del turn[: place + 1]
        return sent

    def _may_go(self, sent: GatedCall) -> bool:
        turn, place = self._place_of(sent)
        return not place or (time.monotonic() > self.held[sent] and not any(each.sent for each in turn[:place]))

    def _place_of(self, sent: GatedCall) -> tuple[list[_Written], int]:
        found = ((turn, place) for turn in self._turns.values() for place, each in enumerate(turn) if each.sent is sent)
        return next(found, ([], 0))
