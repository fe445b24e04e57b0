"""An episode, put together from whichever spans of its trace have come. Their order of arrival does not matter."""

from collections.abc import Iterator, Sequence
from typing import Any

from tracelake.core.errors import MalformedEvent
from tracelake.ingest.dialects.conversation import Said
from tracelake.ingest.dialects.parts import Result, Unread
from tracelake.ingest.formats.shapes import timing
from tracelake.ingest.messages import scored, spelled, tool_specs
from tracelake.ingest.otel import attributes
from tracelake.ingest.otel.attributes import time_of
from tracelake.ingest.otel.logs import with_logs
from tracelake.ingest.otel.model_calls import ModelCall, asked_of, model_call, tools_of
from tracelake.ingest.otel.span_tree import SpanTree
from tracelake.ingest.otel.threads import Draft, Slot, drafts_of
from tracelake.stream.blobs import Blobs
from tracelake.stream.episode_events import (
    ActionProposed,
    Check,
    EpisodeEnded,
    EpisodeStarted,
    Message,
    ObservationReturned,
    SpanReceived,
    ToolCall,
    ToolSpec,
    VerifierReported,
)
from tracelake.stream.episode_record import EpisodeRecord, Turn
from tracelake.stream.event import Event
from tracelake.stream.payloads import read_payload

_UNNAMED = "(another conversation)"


def assemble(episode_id: str, events: Sequence[Event], blobs: Blobs) -> EpisodeRecord:
    tree = SpanTree(with_logs(spans_in(events, blobs)))
    top = tree.root or tree.spans[0]
    ranked = [top, *(each for each in tree.spans if each is not top)]
    scores = [score for span in ranked for score in attributes.scores_of(span)]
    checks = tuple(Check(name=name, passed=score == 1, detail=f"{score:g}") for name, score in scores)
    reading = _Reading(tree)
    turns = reading.turns()
    failed = (asked_of(each) for each in ranked if tree.kinds[each.span_id] == "model" and not reading.drafts)
    opening = reading.prompt(reading.lead) if reading.lead else next(failed, [])
    actions = sorted((each.action for each in turns), key=lambda action: action.agent is not None)
    started = EpisodeStarted(
        source="otlp",
        format="otlp",
        messages=tuple(reading.messages(opening or asked_of(top))),
        tools=reading.tools(),
        model=next((each.model for each in actions if each.model), None),
        time=time_of(tree.spans[0].start_ns),
        unread=tuple(reading.unread),
        **attributes.labels_of(ranked),
    )
    verdict = VerifierReported(checks=checks) if checks else None
    ended = _ended(tree, next((score for name, score in scores if name.lower() == "reward"), None))
    return EpisodeRecord(episode_id, events[0], events[-1], started, turns, verdict, ended, blobs)


def spans_in(events: Sequence[Event], blobs: Blobs) -> Iterator[SpanReceived]:
    for event in events:
        if not isinstance(span := read_payload(event, blobs), SpanReceived):
            raise MalformedEvent(f"{event.type} is out of place among spans")
        yield span


class _Reading:
    def __init__(self, tree: SpanTree) -> None:
        self._tree, self._steps = tree, 0
        self.drafts = drafts_of(tree, tree.model_calls() or _agent_alone(tree))
        self.unread = [f"a span named {each.name[:80]}" for each in tree.unknown_work()]
        firsts = [each for each in self.drafts if each.model and not each.first]
        self._depth = min((each.owner.depth for each in firsts), default=0)
        top = [each for each in firsts if each.owner.depth == self._depth]
        self.lead = top[0] if len(top) == 1 or (top and not top[0].owner.depth) else None
        """The first turn of the main conversation. Agents that are each other's equals have none."""

    def turns(self) -> list[Turn]:
        turns: list[Turn] = []
        for draft in self.drafts:
            turns.append(self._turn(draft, agent := self._agent(draft)))
            if draft.model and not draft.first and draft is not self.lead:
                told = self._told(self.prompt(draft), agent)
                # Only the opening can come before the first turn.
                if len(turns) > 1:
                    turns[-2].observations.extend(told)
                else:
                    turns[-1].observations[:0] = told
        return turns

    def tools(self) -> tuple[ToolSpec, ...]:
        """If neither the model's span nor the agent's lists them, those that ran describe themselves."""
        if not (self.lead and self.lead.model):
            return ()
        model, agent = self.lead.model, self._tree.by_id.get(self.lead.owner.span_id or "")
        if listed := next(filter(None, map(tools_of, filter(None, [model.span, *model.wrappers, agent]))), None):
            return listed
        runs = (slot.run for each in self.drafts if self._agent(each) is None for slot in each.slots)
        return tool_specs([each.definition() for each in {each.call.tool: each for each in runs if each}.values()])

    def prompt(self, first: Draft) -> list[Said]:
        around = None if first.owner.is_tool else self._tree.by_id.get(first.owner.span_id or "")
        return (first.model and first.model.asked) or (asked_of(around) if around else [])

    def messages(self, conversation: list[Said]) -> Iterator[Message]:
        """Calls from before the trace began are not its steps, and a prompt has no other place for them."""
        for said in conversation:
            self._note(said)
            if calls := [spelled({"name": each.tool, "arguments": each.arguments}) for each in said.calls]:
                self.unread.append("calls in the history of a prompt")
            yield from (Message(role="tool", content=each.text) for each in said.results)
            if said.text or calls:
                yield Message(role=said.role, content="\n".join(filter(None, [said.text, *calls])))

    def _agent(self, draft: Draft) -> str | None:
        if draft.model:
            is_main = (draft.first or draft) is self.lead
        else:
            is_main = draft.owner.depth <= max(1, self._depth if self.lead else 0) and not draft.owner.is_tool
        return None if is_main else draft.owner.name or _UNNAMED

    def _turn(self, draft: Draft, agent: str | None) -> Turn:
        model = draft.model
        reply = (model and model.reply) or Said("assistant", [])
        self._note(reply)
        self.unread += model.unread if model else ()
        slots = self._answered(draft.slots, [each for said in (reply, *draft.told) for each in said.results])
        calls = [
            ToolCall(tool=each.call.tool, arguments=spelled(each.call.arguments) or "{}", malformed=each.call.malformed)
            for each in slots
        ]
        # What a sender left out must not be learned as an empty reply, or as a call with no arguments.
        is_read = any(not isinstance(each, Unread) for each in reply.parts)
        is_recorded = (is_read or slots) and all(each.call.arguments is not None for each in slots)
        self.unread += [each.call.unread for each in slots if each.call.unread and each.call.arguments is None]
        said = {"text": reply.text, "reasoning": reply.reasoning or None, "calls": calls, "agent": agent}
        action = ActionProposed.model_validate((model.facts if model else {}) | said | {"imitate": bool(is_recorded)})
        steps = dict(enumerate(slots, self._steps + 1))
        results = [*filter(None, (_observation(each, step) for step, each in steps.items()))]
        times = {step: _timing(each) for step, each in steps.items()}
        self._steps += len(slots)
        news = [Said(each.role, [part for part in each.parts if not isinstance(part, Result)]) for each in draft.told]
        return Turn(action, observations=results + self._told(news, agent), call_times=times)

    def _answered(self, slots: list[Slot], results: list[Result]) -> list[Slot]:
        """The calls that ran, as a span of their own or a result shows."""
        by_id = {each.call.id: each for each in slots if each.call.id} if results else {}
        for result in results:
            waiting = (each for each in slots if not each.seen and not (result.id and each.call.id))
            by_place = (each for each in waiting if result.tool in (None, each.call.tool))
            if slot := by_id.pop(result.id or "", None) or next(by_place, None):
                slot.seen = result
            else:
                self.unread.append("a result that answers no call")
        for each in (each for each in slots if not each.seen):
            self.unread += each.run.unread if each.run else [f"a call of {each.call.tool[:80]} with no span or result"]
        return [each for each in slots if each.run or each.seen]

    def _told(self, conversation: list[Said], agent: str | None) -> list[ObservationReturned]:
        return [
            ObservationReturned(
                step=None, text=each.content, role=None if each.role == "user" else each.role, agent=agent
            )
            for each in self.messages(conversation)
        ]

    def _note(self, said: Said) -> None:
        self.unread += [each.name for each in said.parts if isinstance(each, Unread)]


def _agent_alone(tree: SpanTree) -> list[ModelCall]:
    """Where the model's calls have no spans, the agent's own has the answer."""
    agent = next((each for each in tree.spans if tree.kinds[each.span_id] == "agent"), None)
    if not agent or not (call := model_call(agent)).reply:
        return []
    call.span = agent.model_copy(update={"start_ns": agent.end_ns})
    return [call]


def _observation(slot: Slot, step: int) -> ObservationReturned | None:
    """The text is what the model was shown, if a span says. That is what it acted on."""
    run = slot.run
    results, failure = [each for each in (slot.seen, run and run.result) if each], run.failure if run else None
    if not results and failure is None:
        return None
    text = next((each.text for each in results if each.text), failure or "")
    return ObservationReturned(
        step=step, text=text, is_error=failure is not None or any(each.is_error for each in results), **_timing(slot)
    )


def _timing(slot: Slot) -> dict[str, Any]:
    return timing(time_of(slot.run.span.start_ns), time_of(slot.run.span.end_ns)) if slot.run else {}


def _ended(tree: SpanTree, score: float | None) -> EpisodeEnded:
    # A score may be given long after the work, in a span of its own.
    root = tree.root
    work = [
        span
        for span in tree.spans
        if span is root or tree.kinds[span.span_id] in ("model", "tool", "agent") or not any(attributes.scores_of(span))
    ]
    time = time_of(max(span.end_ns for span in work or tree.spans))
    if root is None:
        return EpisodeEnded(status="truncated", stop_reason="no_root_span", time=time, **scored(score))
    if (failure := attributes.failure_of(root)) is not None:
        return EpisodeEnded(status="failed", stop_reason="error", error=failure, time=time, **scored(score))
    return EpisodeEnded(status="completed", stop_reason="ended", time=time, **scored(score))
