"""Turning a conversation, in whatever form it came, into the payloads of an episode."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tracelake.ingest.messages import spelled
from tracelake.stream.episode_events import (
    ActionProposed,
    Check,
    EpisodeEnded,
    EpisodeStarted,
    Message,
    ObservationReturned,
    Payload,
    ToolCall,
    VerifierReported,
)


class Call(NamedTuple):
    tool: str
    arguments: Any = None
    """JSON values, or their text."""
    id: str | None = None
    malformed: str | None = None


@dataclass
class Transcript:
    start: dict[str, Any] = field(default_factory=dict)
    """Fields of `episode.started`."""
    end: dict[str, Any] = field(default_factory=dict)
    """Fields of `episode.ended`."""
    checks: list[Check] = field(default_factory=list)
    opening: list[Message] = field(default_factory=list)
    middle: deque[Payload] = field(default_factory=deque)
    is_open: bool = False
    """Whether the opening is over."""
    agent: str | None = None
    """The sub-agent that is speaking."""
    steps: int = 0
    _by_id: dict[str, int] = field(default_factory=dict)
    _unanswered: dict[int, str | None] = field(default_factory=dict)
    """The last turn's calls that have no result yet, with their ids."""
    _last_turn_called: bool = False

    def message(self, role: str, text: str) -> None:
        if self.is_open:
            other = None if role == "user" else role
            self.middle.append(ObservationReturned(step=None, text=text, role=other, agent=self.agent))
        else:
            self.opening.append(Message(role=role, content=text))

    def turn(self, text: str, calls: Sequence[Call] = (), reasoning: str | None = None, **counts: int | None) -> None:
        made = tuple(
            ToolCall(tool=each.tool, arguments=spelled(each.arguments) or "{}", malformed=each.malformed)
            for each in calls
        )
        said = {"text": text, "reasoning": reasoning or None, "calls": made, "agent": self.agent}
        self.middle.append(ActionProposed.model_validate(said | counts))
        self._unanswered = {step: each.id for step, each in enumerate(calls, self.steps + 1)}
        self._by_id.update({call_id: step for step, call_id in self._unanswered.items() if call_id})
        self.steps, self.is_open, self._last_turn_called = self.steps + len(calls), True, bool(calls)

    def result(self, text: str, call_id: str | None = None, *, is_error: bool = False, step: int | None = None) -> None:
        """With no id, it answers the last turn's first call that has none yet. Ids may repeat, or match nothing."""
        if (step := step or self._step_of(call_id)) is None:
            self.message("tool", text)
        else:
            self.middle.append(ObservationReturned(step=step, text=text, is_error=is_error))
            self._unanswered.pop(step, None)

    @property
    def awaits_result(self) -> bool:
        return bool(self._unanswered)

    def started(self, **more: Any) -> EpisodeStarted:
        started = EpisodeStarted.model_validate(self.start | {"messages": self.opening} | more)
        # A tool's schema can be nested so deeply that it could be written but not read.
        return EpisodeStarted.model_validate_json(started.model_dump_json()) if started.tools else started

    def ending(self) -> list[Payload]:
        ended = EpisodeEnded.model_validate({"status": "completed", "stop_reason": "ended"} | self.end)
        return [VerifierReported(checks=tuple(self.checks)), ended] if self.checks else [ended]

    def _step_of(self, call_id: str | None) -> int | None:
        first = next(iter(self._unanswered), None)
        if not call_id:
            return first or (self.steps if self._last_turn_called else None)
        if first and (self._unanswered[first] or None) in (call_id, None if call_id not in self._by_id else call_id):
            return first
        return self._by_id.get(call_id)
