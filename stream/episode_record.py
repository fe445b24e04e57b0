"""A whole episode, put together from its chain of events."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from itertools import groupby, repeat
from operator import attrgetter
from typing import Any, NamedTuple, Self

from tracelake.core.errors import MalformedEvent
from tracelake.stream.blobs import Blobs
from tracelake.stream.control_events import EpisodeRef
from tracelake.stream.episode_events import (
    FOREIGN_SOURCES,
    ActionProposed,
    AgentExited,
    CallReceived,
    ContextCompacted,
    EpisodeEnded,
    EpisodeStarted,
    GateDecided,
    Message,
    ObservationReturned,
    RequestMessage,
    RequestRefused,
    SourceKept,
    ToolCall,
    VerifierReported,
)
from tracelake.stream.event import Event
from tracelake.stream.payloads import read_payload


@dataclass(frozen=True)
class Turn:
    action: ActionProposed
    rulings: list[GateDecided] = field(default_factory=list)
    observations: list[ObservationReturned] = field(default_factory=list)
    decided_at: list[datetime] = field(default_factory=list)
    """One for each ruling."""
    observed_at: list[datetime] = field(default_factory=list)
    """One for each observation."""
    span: tuple[datetime, datetime] | None = None
    """From the event before its action to that action."""
    compaction: ContextCompacted | None = None
    """The last of those between this turn and the next."""
    call_times: dict[int, dict[str, Any]] = field(default_factory=dict)
    """By step, `started_at` and `seconds` of a call's span. It has them even if it has no result to observe."""

    @property
    def prefix(self) -> str | None:
        """How an outside agent's request relates to the earlier ones."""
        if not (request := self.action.request):
            return None
        if request.rewrites:
            return "rewritten"
        if request.parent is None:
            return "new"
        return "rerendered" if self.action.tokens and self.action.tokens.new_segment else "continued"


class Step(NamedTuple):
    turn: int
    number: int
    call: ToolCall
    ruling: GateDecided | None
    """None if no gate saw the call."""
    results: Sequence[ObservationReturned]

    @property
    def observation(self) -> str | None:
        return "\n".join([each.text for each in self.results]) if self.results else None

    @property
    def is_error(self) -> bool | None:
        return any([each.is_error for each in self.results]) if self.results else None  # noqa: C419


@dataclass
class Segment:
    """Tokens that the model saw as one sequence. `action_mask` marks those that it chose."""

    token_ids: list[int] = field(default_factory=list)
    action_mask: list[bool] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    policy_versions: list[str | None] = field(default_factory=list)
    """Like `logprobs`, one for each action token."""

    def extend(self, prompt_ids: Sequence[int], completion_ids: Sequence[int]) -> None:
        self.token_ids += [*prompt_ids, *completion_ids]
        self.action_mask += [False] * len(prompt_ids) + [True] * len(completion_ids)


class Branches:
    """Lays a tree of turns out as segments. A turn that two others continue is an action in only one of them."""

    def __init__(self) -> None:
        self.segments: list[Segment] = []
        self._ends: dict[int | None, tuple[Segment, int]] = {}

    def add(
        self, turn: int, parent: int | None, prompt_ids: Sequence[int], completion_ids: Sequence[int], kept: int | None
    ) -> Segment:
        """With `kept`, a new segment begins with only so many of the parent's ids."""
        segment, end = self._ends.get(parent) or (Segment(), 0)
        if kept is not None or not end or end < len(segment.token_ids):
            start = segment.token_ids[: end if kept is None else min(kept, end)]
            self.segments.append(segment := Segment(start, [False] * len(start)))
        segment.extend(prompt_ids, completion_ids)
        self._ends[turn] = segment, len(segment.token_ids)
        return segment

    def ids_through(self, turn: int) -> list[int]:
        segment, end = self._ends[turn]
        return segment.token_ids[:end]


@dataclass(frozen=True)
class EpisodeRecord:
    id: str
    first: Event
    last: Event
    started: EpisodeStarted
    turns: list[Turn]
    verdict: VerifierReported | None
    ended: EpisodeEnded
    blobs: Blobs = field(repr=False, compare=False)
    refusals: Sequence[RequestRefused] = ()
    exit: AgentExited | None = None

    @classmethod
    def of(cls, chain: Sequence[Event], blobs: Blobs, unfinished: EpisodeEnded | None = None) -> Self:
        """`unfinished` stands in for the end of a chain that has none yet."""
        started, ended = read_payload(chain[0], blobs), unfinished or read_payload(chain[-1], blobs)
        if not isinstance(started, EpisodeStarted) or not isinstance(ended, EpisodeEnded):
            raise MalformedEvent("the episode does not begin with episode.started")
        turns: list[Turn] = []
        verdict, refusals, exited = None, [], None
        # Whoever closed an abandoned episode did not see its middle happen, and so cannot vouch for it.
        for event in chain[1 : None if unfinished else -1] if ended.status != "abandoned" else ():
            if event.type == SourceKept.type:
                continue
            match read_payload(event, blobs):
                case ActionProposed() as action:
                    turns.append(Turn(action, span=(chain[event.seq - 1].time, event.time)))
                case CallReceived(call=call) if turns:
                    action = turns[-1].action
                    turns[-1] = replace(turns[-1], action=action.model_copy(update={"calls": (*action.calls, call)}))
                case ContextCompacted() as compaction if turns:
                    turns[-1] = replace(turns[-1], compaction=compaction)
                case RequestRefused() as refusal:
                    refusals.append(refusal)
                case AgentExited() as left:
                    exited = left
                case GateDecided() as ruling if turns:
                    turns[-1].rulings.append(ruling)
                    turns[-1].decided_at.append(event.time)
                case ObservationReturned() as observation if turns:
                    turns[-1].observations.append(observation)
                    turns[-1].observed_at.append(event.time)
                case ObservationReturned(step=None) as told if started.source in FOREIGN_SOURCES:
                    opening = (*started.messages, Message(role=told.role or "user", content=told.text))
                    started = started.model_copy(update={"messages": opening})
                case VerifierReported() as reported:
                    verdict = reported
                case _:
                    raise MalformedEvent(f"{event.type} is out of place at seq {event.seq}")
        if ended.unread:
            started = started.model_copy(update={"unread": ended.unread})
        return cls(chain[0].stream_id, chain[0], chain[-1], started, turns, verdict, ended, blobs, refusals, exited)

    @property
    def ref(self) -> EpisodeRef:
        return EpisodeRef(episode_id=self.id, hash=self.last.hash)

    @property
    def final_state(self) -> bytes | None:
        """With its secrets masked."""
        return self.blobs.get(self.verdict.final_state) if self.verdict and self.verdict.final_state else None

    @property
    def is_foreign(self) -> bool:
        return self.started.source in FOREIGN_SOURCES

    def steps(self) -> list[Step]:
        """In another agent's trace, a result may come turns after its call, twice, or never."""
        results: dict[int | None, list[ObservationReturned]] = {}
        for turn in self.turns:
            for each in turn.observations:
                results.setdefault(each.step, []).append(each)
        steps: list[Step] = []
        foreign = self.is_foreign
        for place, turn in enumerate(self.turns, 1):
            # After a crash, a turn's later calls never reach the gate.
            for call, ruling in zip(turn.action.calls, repeat(None) if foreign else turn.rulings, strict=False):
                number = ruling.step if ruling else len(steps) + 1
                steps.append(Step(place, number, call, ruling, results.get(number, ())))
        return steps

    def turns_with_steps(self) -> Iterator[tuple[Turn, list[Step]]]:
        steps = {place: list(each) for place, each in groupby(self.steps(), attrgetter("turn"))}
        return ((turn, steps.get(place, [])) for place, turn in enumerate(self.turns, 1))

    def replies(self, turn: Turn) -> list[Message]:
        """What the agent read after that turn."""
        return [each.as_message(numbered=not self.is_foreign) for each in turn.observations]

    def prompted(self, turn: Turn) -> list[RequestMessage]:
        """What an outside agent told its model before that turn, beyond the opening and the gate's results."""
        request = turn.action.request
        return (
            [each for each in request.messages if (each.role, each.content) not in self._passed_on] if request else []
        )

    def own_calls(self, turn: Turn) -> list[ToolCall]:
        """Those of an outside agent's own tools, which no gate sees."""
        gated = {each.name for each in self.started.tools} | {each.tool for each in turn.action.calls}
        return [each for each in turn.action.request.calls if each.tool not in gated] if turn.action.request else []

    @cached_property
    def _passed_on(self) -> set[tuple[str, str]]:
        messages = [*self.started.messages, *(each for turn in self.turns for each in self.replies(turn))]
        return {(each.role, each.content) for each in messages}

    @property
    def temperature(self) -> float | None:
        return next((turn.action.tokens.temperature for turn in self.turns if turn.action.tokens), None)

    def segments(self) -> list[Segment]:
        """The sampled tokens as they were stored. Empty unless a model played the episode."""
        return self.branches().segments

    def branches(self) -> Branches:
        branches, last = Branches(), None
        for number, turn in enumerate(self.turns, 1):
            if tokens := turn.action.tokens:
                parent = turn.action.request.parent if turn.action.request else last
                kept, last = tokens.kept if tokens.new_segment else None, number
                segment = branches.add(number, parent, tokens.prompt_ids, tokens.completion_ids, kept)
                segment.logprobs += tokens.logprobs
                segment.policy_versions += tokens.versions(self.first.versions.policy)
        return branches
