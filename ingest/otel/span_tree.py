"""Whose work each span of a trace is, and which spans are two libraries' records of one call."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from tracelake.ingest.otel import attributes
from tracelake.ingest.otel.model_calls import ModelCall, model_call
from tracelake.ingest.otel.tool_runs import ToolRun, tool_run
from tracelake.stream.episode_events import SpanReceived

NEARBY = 32
"""How many recent calls or conversations a span is compared with, so that the work grows only with the trace."""


class Owner(NamedTuple):
    """The innermost agent, or the tool, on whose behalf a span ran."""

    span_id: str | None = None
    name: str | None = None
    depth: int = 0
    is_tool: bool = False


class _Within(NamedTuple):
    owner: Owner = Owner()
    model: str | None = None
    """The model's span around it, with no other owner between."""


class SpanTree:
    def __init__(self, by_id: Mapping[str, SpanReceived]) -> None:
        self.by_id = by_id
        self.spans = sorted(by_id.values(), key=lambda span: (span.start_ns, -span.end_ns, span.span_id))
        self.root = next((span for span in self.spans if not span.parent_span_id), None)
        self.kinds = {span.span_id: attributes.kind_of(span) for span in self.spans}
        graphs = (
            span.parent_span_id or ""
            for span in self.spans
            if self.kinds[span.span_id] == "other" and attributes.is_a_graph_s_model_step(span)
        )
        self.kinds.update({each: "agent" for each in graphs if self.kinds.get(each) == "other"})
        self._runs = {span.span_id: tool_run(span) for span in self.spans if self.kinds[span.span_id] == "tool"}
        self._above: dict[str, _Within] = {}
        self._descend()

    def owner(self, span: SpanReceived) -> Owner:
        return self._above[span.span_id].owner

    def tool_runs(self) -> list[ToolRun]:
        runs: list[ToolRun] = []
        by_call: dict[tuple[str | None, str, Owner], ToolRun] = {}
        for run in self._runs.values():
            key = run.call.id, run.call.tool, self.owner(run.span)
            twin = by_call.get(key) if run.call.id else None
            if twin and run.span.start_ns < twin.span.end_ns:
                twin.absorb(run)
            else:
                by_call[key] = run
                runs.append(run)
        return runs

    def model_calls(self) -> list[ModelCall]:
        """The innermost span of a call counts, and those around it fill in what it lacks."""
        calls = {span.span_id: model_call(span) for span in self.spans if self.kinds[span.span_id] == "model"}
        # A call that failed gave no turn.
        answered = {key: each for key, each in calls.items() if each.reply or attributes.failure_of(each.span) is None}
        inner = defaultdict(list)
        for key in answered:
            inner[self._above[key].model].append(key)
        found: list[ModelCall] = []
        for key, call in answered.items():
            if key in inner:
                continue
            while (outer := self._above[key].model) and outer in answered and len(inner[outer]) == 1:
                call.absorb(answered[key := outer])
            around = (each for each in found[-NEARBY:] if call.span.end_ns <= each.span.end_ns)
            if call.asked and (twin := next((each for each in around if self._wraps(each, call)), None)):
                twin.absorb(call)
            else:
                found.append(call)
        return found

    def unknown_work(self) -> list[SpanReceived]:
        """Spans of no known kind that look like a call, and are not around or inside one that was read."""
        around: set[str | None] = set()
        for span in self.spans:
            place = span.span_id if self.kinds[span.span_id] in ("model", "tool") else None
            while place and place in self.by_id and place not in around:
                around.add(place)
                place = self.by_id[place].parent_span_id
        unknown = (span for span in self.spans if not self.kinds[span.span_id] and span.span_id not in around)
        outside = (span for span in unknown if not (self._above[span.span_id].model or self.owner(span).is_tool))
        return [span for span in outside if attributes.may_hold_work(span)]

    def _wraps(self, outer: ModelCall, inner: ModelCall) -> bool:
        """A framework's span of a call may lie around the client library's without being its parent."""
        one, other = outer.span, inner.span
        is_by_another = one.other.get("scope") != other.other.get("scope")
        owners = self.owner(one).span_id, self.owner(other).span_id
        may_be_one = (
            (owners[0] == owners[1] or None in owners)
            if is_by_another
            else (owners[0] == owners[1] and one.parent_span_id != other.parent_span_id)
        )
        if not may_be_one:
            return False
        replies = [each.reply and each.reply.parts for each in (outer, inner)]
        asked = [[(said.role, said.text) for said in each.asked] for each in (outer, inner)]
        return asked[0] == asked[1] and (is_by_another or replies[0] == replies[1])

    def _descend(self) -> None:
        """A parent may be missing, and parents may go round in a circle."""
        within: dict[str | None, _Within] = {}
        for span_id in sorted(self.by_id):
            unknown: dict[str, SpanReceived] = {}
            place: str | None = span_id
            while place and place in self.by_id and place not in within and place not in unknown:
                unknown[place], place = self.by_id[place], self.by_id[place].parent_span_id
            above = within.get(place, _Within())
            for span in reversed(unknown.values()):
                self._above[span.span_id] = above
                within[span.span_id] = above = self._inside(span, above)

    def _inside(self, span: SpanReceived, above: _Within) -> _Within:
        owner = above.owner
        match self.kinds[span.span_id]:
            case "model":
                return _Within(owner, span.span_id)
            case "agent" if (name := attributes.agent_name(span)) != owner.name or owner.is_tool:
                return _Within(Owner(span.span_id, name, owner.depth + 1))
            case "tool":
                run, outer = self._runs[span.span_id], self._runs.get(owner.span_id or "")
                if not (outer and _are_one_call(outer, run)):
                    return _Within(Owner(span.span_id, run.call.tool, owner.depth + 1, is_tool=True))
                outer.absorb(self._runs.pop(span.span_id))
        return above


def _are_one_call(outer: ToolRun, inner: ToolRun) -> bool:
    """A framework may put its server's name before that of an MCP tool."""
    if outer.call.id and inner.call.id:
        return outer.call.id == inner.call.id
    return outer.call.tool == inner.call.tool or outer.call.tool.endswith(
        tuple(each + inner.call.tool for each in "_./")
    )
