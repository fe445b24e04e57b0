"""Sorting a trace's model calls into conversations, and giving each tool's run to the call that asked for it."""

from collections import defaultdict
from dataclasses import dataclass, field
from heapq import merge

from tracelake.ingest.dialects.conversation import Said
from tracelake.ingest.dialects.parts import Call, Result
from tracelake.ingest.formats.shapes import decoded
from tracelake.ingest.messages import spelled
from tracelake.ingest.otel.model_calls import ModelCall
from tracelake.ingest.otel.span_tree import NEARBY, Owner, SpanTree
from tracelake.ingest.otel.tool_runs import ToolRun


@dataclass(eq=False)
class Slot:
    """One call, as the model asked for it, as it ran, and as the model was told of it."""

    call: Call
    run: ToolRun | None = None
    seen: Result | None = None


@dataclass(eq=False)
class Draft:
    """A turn. A tool that ran with no model's span before it is one too."""

    owner: Owner
    model: ModelCall | None = None
    first: "Draft | None" = None
    """Of its conversation, unless it is the first itself."""
    slots: list[Slot] = field(default_factory=list)
    told: list[Said] = field(default_factory=list)
    """What the conversation's next call had that was new."""


def drafts_of(tree: SpanTree, models: list[ModelCall]) -> list[Draft]:
    """In the order in which they began."""
    turns = _conversations(tree, models)
    drafts: list[Draft] = []
    latest: dict[str | None, dict[Draft, Draft]] = defaultdict(dict)
    timeline: list[list[tuple[int, Draft | ToolRun]]] = [
        [(model.span.start_ns, each) for model, each in zip(models, turns, strict=True)],
        [(each.span.start_ns, each) for each in tree.tool_runs()],
    ]
    for _, work in merge(*timeline, key=lambda pair: pair[0]):
        if isinstance(work, Draft):
            own = latest[work.owner.span_id]
            own.pop(work.first or work, None)
            own[work.first or work] = work
            if len(own) > NEARBY:
                del own[next(iter(own))]
            drafts.append(work)
            continue
        owner = tree.owner(work.span)
        mine = [*reversed(latest[owner.span_id].values())]
        # A framework may run the tools beside the agent's span and not inside it.
        deeper = [each for each in drafts[: -NEARBY - 1 : -1] if each.owner.depth >= owner.depth and not owner.is_tool]
        if slot := _asked_for(work, mine) or _asked_for(work, deeper):
            slot.run = work
            if slot.call.arguments is None:
                slot.call = slot.call._replace(arguments=work.call.arguments)
        elif mine:
            mine[0].slots.append(Slot(work.call, work))
        else:
            drafts.append(Draft(owner, slots=[Slot(work.call, work)]))
    return drafts


def _asked_for(run: ToolRun, drafts: list[Draft]) -> Slot | None:
    waiting = [slot for each in drafts for slot in each.slots[: NEARBY**2] if not slot.run]
    if same := next((each for each in waiting if run.call.id and each.call.id == run.call.id), None):
        return same
    named = [each for each in waiting if each.call.tool == run.call.tool]
    return next((each for each in named if _agree(each.call, run.call)), named[0] if named else None)


def _agree(asked: Call, ran: Call) -> bool:
    """LangChain gives a lone argument without its name."""
    arguments = decoded(asked.arguments)
    values = [*map(spelled, arguments.values())] if isinstance(arguments, dict) else []
    return bool(arguments == decoded(ran.arguments) or values == [ran.arguments])


def _conversations(tree: SpanTree, models: list[ModelCall]) -> list[Draft]:
    drafts = []
    ends: dict[object, list[Draft]] = defaultdict(list)
    for model in models:
        draft = Draft(owner := tree.owner(model.span), model)
        keys = owner, (owner.name, owner.depth)
        if before := _continued(model, owner, [each for key in keys for each in ends[key][: -NEARBY - 1 : -1]]):
            draft.first = before.first or before
            _tell(before, model)
        for key in keys:
            ends[key] = [*(each for each in ends[key][-NEARBY:] if each is not before), draft]
        drafts.append(draft)
    for each in drafts:
        each.slots = [*map(Slot, each.model.reply.calls)] if each.model and each.model.reply else []
    return drafts


def _continued(model: ModelCall, owner: Owner, ends: list[Draft]) -> Draft | None:
    """Of the conversations' last turns, the one that this call follows."""
    has_history = any(each.role == "assistant" or each.results for each in model.asked)
    system, question = _first(model, "system"), _first(model, "user")
    best, best_fit = None, (False, False, False)
    for end in ends:
        if not (last := end.model) or not (first := (end.first or end).model):
            continue
        # A framework's span of a call may stay open while the tools run, but not past the next call.
        is_after, is_own = last.span.end_ns <= model.span.start_ns, end.owner == owner
        same_system, same_question = (
            _first(last, "system") == system,
            question in (_first(first, "user"), _first(last, "user")),
        )
        if has_history:
            follows = same_question or (is_own and (same_system or not system or not last.asked))
        else:
            follows = is_after and (is_own and same_system if model.asked and last.asked else is_own or not model.asked)
        if follows and (best is None or (is_own, same_question and same_system, is_after) > best_fit):
            best, best_fit = end, (is_own, same_question and same_system, is_after)
    return best


def _first(model: ModelCall, role: str) -> str:
    return next((each.text for each in model.asked if each.role == role), "")


def _tell(before: Draft, model: ModelCall) -> None:
    """Each call repeats the conversation so far. What follows the last reply is new."""
    if not (last := before.model) or model.asked == last.asked:
        return
    answered = max((place for place, each in enumerate(model.asked, 1) if each.role == "assistant"), default=0)
    before.told = [each for each in model.asked[answered:] if answered or each not in last.asked]
    # So is what was rewritten further up, such as the system prompt.
    seen = {each.text for each in last.asked}
    earlier = (each for each in model.asked[:answered] if each.role in ("system", "user") and last.asked)
    before.told[:0] = [Said(each.role, [each.text]) for each in earlier if each.text and each.text not in seen]
    # The history has the reply that the span of that call left out.
    if answered and not last.reply and len(model.asked) > len(last.asked):
        last.reply = model.asked[answered - 1]
