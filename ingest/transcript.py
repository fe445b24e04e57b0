"""Turning a conversation, in whatever form it came, into the payloads of an episode."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tracelake.ingest.dialects.conversation import Said
from tracelake.ingest.dialects.parts import Call as Call
from tracelake.ingest.dialects.parts import Part, Reasoning, Result, Unread
from tracelake.ingest.formats.shapes import moment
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
    unread: list[str] = field(default_factory=list)
    timings: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By a call's id, the fields of its result that say when it ran."""
    _tools: list[str] = field(default_factory=list)
    """Of the last turn's calls."""
    _thought: list[Part] = field(default_factory=list)
    """Reasoning that came ahead of the rest of its turn."""
    _model: str | None = None
    _by_id: dict[str, int] = field(default_factory=dict)
    _unanswered: dict[int, str | None] = field(default_factory=dict)
    """The last turn's calls that have no result yet, with their ids."""

    def add(self, said: Said) -> None:
        self.unread += [each.name for each in said.parts if isinstance(each, Unread)]
        if said.role != "assistant":
            for result in (results := said.results):
                self._answer(result)
            if (text := said.text) or not (results or said.parts):
                self.message(said.role, text)
        elif said.is_piece and all(isinstance(each, Reasoning) for each in said.parts):
            self._thought += said.parts
        else:
            self._reply(said)

    def message(self, role: str, text: str) -> None:
        if self.is_open:
            other = None if role == "user" else role
            self.middle.append(ObservationReturned(step=None, text=text, role=other, agent=self.agent))
        else:
            self.opening.append(Message(role=role, content=text))

    def turn(self, text: str, calls: Sequence[Call] = (), reasoning: str | None = None, **facts: Any) -> None:
        made = tuple(
            ToolCall(tool=each.tool, arguments=spelled(each.arguments) or "{}", malformed=each.malformed)
            for each in calls
        )
        self.unread += [each.unread for each in calls if each.unread]
        said = {"text": text, "reasoning": reasoning or None, "calls": made, "agent": self.agent}
        self.middle.append(ActionProposed.model_validate(said | facts))
        self._model, self._tools = self._model or facts.get("model"), [each.tool for each in calls]
        self._unanswered = {step: each.id for step, each in enumerate(calls, self.steps + 1)}
        self._by_id.update({call_id: step for step, call_id in self._unanswered.items() if call_id})
        self.steps, self.is_open = self.steps + len(calls), True

    def result(
        self, text: str, call_id: str | None = None, *, is_error: bool = False, step: int | None = None, **when: Any
    ) -> None:
        """With no id, it answers the last turn's first call that has none yet. Ids may repeat, or match nothing."""
        if (step := step or self._step_of(call_id)) is None:
            self.message("tool", text)
        else:
            when = when or self.timings.get(call_id or "", {})
            self.middle.append(ObservationReturned(step=step, text=text, is_error=is_error, **when))
            self._unanswered.pop(step, None)

    @property
    def awaits_result(self) -> bool:
        return bool(self._unanswered)

    def lasted(self, times: Iterable[object]) -> None:
        if moments := [each for each in map(moment, filter(None, times)) if each]:
            self.start["time"], self.end["time"] = min(moments), max(moments)

    def started(self, **more: Any) -> EpisodeStarted:
        found = {"messages": self.opening, "unread": self.unread, "model": self.start.get("model") or self._model}
        started = EpisodeStarted.model_validate(self.start | found | more)
        # A tool's schema can be nested so deeply that it could be written but not read.
        return EpisodeStarted.model_validate_json(started.model_dump_json()) if started.tools else started

    def ending(self) -> list[Payload]:
        if self._thought:
            self._reply(Said("assistant", []))
        ended = EpisodeEnded.model_validate({"status": "completed", "stop_reason": "ended"} | self.end)
        return [VerifierReported(checks=tuple(self.checks)), ended] if self.checks else [ended]

    def _reply(self, said: Said) -> None:
        """A reply in which the provider ran tools is a turn up to the end of each run. The first has the usage."""
        run, facts, self._thought = Said(said.role, self._thought), said.facts, []
        for part in said.parts:
            if run.parts and (isinstance(part, Result) or (_is_over(run.parts[-1]) and not _is_over(part))):
                self.turn(run.text, run.calls, run.reasoning, **facts)
                run.parts, facts = [], {name: facts[name] for name in facts.keys() & {"model", "imitate"}}
            if isinstance(part, Result):
                self._answer(part)
            else:
                run.parts.append(part)
        if run.parts or not said.parts:
            self.turn(run.text, run.calls, run.reasoning, **facts)

    def _answer(self, result: Result) -> None:
        named = (step for step in self._unanswered if self._tools[step - self.steps - 1] == result.tool)
        step = (next(named, None) if result.tool and not result.id else None) or self._step_of(result.id)
        if step is None:
            self.unread.append("a result that answers no call")
        self.result(result.text, result.id, is_error=result.is_error, step=step)

    def _step_of(self, call_id: str | None) -> int | None:
        first = next(iter(self._unanswered), None)
        if not call_id:
            return first or (self.steps if self._tools else None)
        if first and (self._unanswered[first] or None) in (call_id, None if call_id not in self._by_id else call_id):
            return first
        return self._by_id.get(call_id)


def _is_over(part: Part) -> bool:
    return isinstance(part, Call) and part.is_over
