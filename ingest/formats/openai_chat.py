"""OpenAI chat messages, one conversation a line, with `tool_calls` or the older `function_call`."""

import re
from itertools import count

from tracelake.ingest.formats import provenance
from tracelake.ingest.formats.shapes import Malformed, Object, an_object, decoded, dig, label, objects, token_counts
from tracelake.ingest.messages import finite, read_content, scored, spelled, tool_specs
from tracelake.ingest.transcript import Call, Transcript
from tracelake.stream.episode_events import ActionProposed, RequestMessage
from tracelake.stream.episode_record import EpisodeRecord, Step

_NOT_FOR_TRAINING = "(weight 0)"
# The Responses API's items that have no role, such as `web_search_call` and `mcp_list_tools`.
_OTHER_ITEM = re.compile(r"\w+_(call|output)|mcp_\w+|item_reference|compaction")


def read(record: Object) -> Transcript:
    transcript = Transcript()
    if "messages" not in record:
        # A preference pair.
        record = record | an_object(record.get("input"), "input")
        record["messages"] = [
            *objects(record.get("messages"), "messages"),
            *objects(record["preferred_output"], "preferred_output"),
        ]
    transcript.start["tools"] = tool_specs(decoded(record.get("tools") or record.get("functions")))
    transcript.start["model"] = label(
        record.get("model") or dig(record, "input_metadata", "completion_params", "model")
    )
    transcript.start["task_id"] = label(record.get("task_id") or record.get("instance_id"))
    if not (messages := objects(decoded(record["messages"]), "messages")):
        raise Malformed("messages is empty")
    for message in messages:
        transcript.agent = _NOT_FOR_TRAINING if message.get("weight") == 0 else None
        add_message(transcript, message)
    transcript.end |= scored(score_of(record))
    provenance.take_up(record, transcript)
    return transcript


def score_of(record: Object) -> float | None:
    """The format has no place for a score. These are where tools that write it put one."""
    judged = None if dig(record, "evaluation_result", "is_score_valid") is False else record.get("evaluation_result")
    scores = map(finite, (record.get("reward"), record.get("score"), record.get("resolved"), dig(judged, "score")))
    return next((each for each in scores if each is not None), None)


def add_message(transcript: Transcript, message: Object) -> None:
    """It also takes the items of the Responses API, and calls and results that are parts of the content."""
    role, content = spelled(message.get("role")).strip().lower(), message.get("content")
    parts = [each for each in content if isinstance(each, dict)] if isinstance(content, list) else []
    if (kind := spelled(message.get("type"))) in ("function_call_output", "custom_tool_call_output"):
        transcript.result(read_content(message.get("output"))[0], label(message.get("call_id")))
    elif kind in ("function_call", "custom_tool_call"):
        transcript.turn("", calls_of({"tool_calls": [message]}))
    elif role in ("assistant", "ai", "model") or message.get("tool_calls"):
        text, reasoning = read_content(content)
        uses = (each for each in parts if each.get("type") == "tool_use")
        calls = calls_of(message) + [
            Call(spelled(each.get("name")), each.get("input"), label(each.get("id"))) for each in uses
        ]
        reasoning = reasoning or spelled(message.get("reasoning_content") or message.get("reasoning"))
        transcript.turn(text or spelled(message.get("refusal")), calls, reasoning, **token_counts(message.get("usage")))
    elif role in ("tool", "function"):
        failed = bool(message.get("is_error") or message.get("error") or message.get("status") == "error")
        transcript.result(read_content(content)[0], label(message.get("tool_call_id")), is_error=failed)
    elif results := [each for each in parts if each.get("type") == "tool_result"]:
        for each in results:
            transcript.result(
                read_content([each])[0], label(each.get("tool_use_id")), is_error=bool(each.get("is_error"))
            )
        if rest := [each for each in parts if each.get("type") != "tool_result"]:
            transcript.message("user", read_content(rest)[0])
    elif role:
        transcript.message({"developer": "system", "human": "user"}.get(role, role), read_content(content)[0])
    elif _OTHER_ITEM.fullmatch(kind):
        transcript.message("tool", f"[{kind}]")
    elif kind != "reasoning":
        raise Malformed("a message has no role")


def calls_of(message: Object) -> list[Call]:
    older = [an_object(message["function_call"], "function_call")] if message.get("function_call") else []
    calls = []
    for each in [*objects(decoded(message.get("tool_calls") or None), "tool_calls"), *older]:
        function = an_object(each.get("function") or each.get("custom"), "a call's function") or each
        arguments, call_id = function.get("arguments", function.get("input")), each.get("call_id") or each.get("id")
        calls.append(Call(spelled(function.get("name")), arguments, label(call_id)))
    return calls


def write(record: EpisodeRecord, row: Object) -> Object:
    if asked := [turn.action for turn in record.turns if turn.action.request]:
        last = next(each for each in reversed(asked) if not each.agent)
        return _as_its_model_saw_it(record, last) | {"metadata": provenance.describe(row)}
    messages: list[Object] = [_plain(each.role, each.content) for each in record.started.messages]
    for turn, steps in record.turns_with_steps():
        said: Object = {"role": "assistant", "content": turn.action.text or (None if steps else "")}
        said |= {"reasoning_content": turn.action.reasoning} if turn.action.reasoning else {}
        said |= {"weight": 0} if turn.action.agent else {}
        messages.append(said | ({"tool_calls": [*map(_tool_call, steps)]} if steps else {}))
        messages += [
            {"role": "tool", "tool_call_id": call_id(step), "content": step.observation}
            for step in steps
            if step.results
        ]
        messages += [_plain(each.role, each.text) for each in turn.observations if each.step is None]
    tools = {"tools": tool_definitions(record)} if record.started.tools else {}
    return {"messages": messages, **tools, "metadata": provenance.describe(row)}


def _as_its_model_saw_it(record: EpisodeRecord, action: ActionProposed) -> Object:
    """An outside agent's conversation up to that turn. The format has no place for its other branches."""
    said: list[RequestMessage] = []
    while request := action.request:
        reply = RequestMessage(role="assistant", content=action.text, reasoning=action.reasoning, calls=request.calls)
        said[:0], tools = (*request.messages, reply), request.tools
        action = record.turns[request.parent - 1].action if request.parent else ActionProposed()
    messages, numbers, unanswered = [], count(1), iter(list[Step]())
    for each in said:
        message: Object = {"role": each.role, "content": each.content}
        message |= {"reasoning_content": each.reasoning} if each.reasoning else {}
        if each.calls:
            unanswered = iter(steps := [Step(0, next(numbers), call, None, ()) for call in each.calls])
            message["tool_calls"] = [*map(_tool_call, steps)]
        elif each.role == "tool" and (step := next(unanswered, None)):
            message["tool_call_id"] = call_id(step)
        messages.append(message)
    definitions = tool_definitions(record) if tools is None else [each.as_function() for each in tools]
    return {"messages": messages} | ({"tools": definitions} if definitions else {})


def call_id(step: Step) -> str:
    return f"call_{step.number}"


def tool_definitions(record: EpisodeRecord) -> list[Object]:
    return [tool.as_function() for tool in record.started.tools]


def _tool_call(step: Step) -> Object:
    function = {"name": step.call.tool, "arguments": step.call.arguments}
    return {"id": call_id(step), "type": "function", "function": function}


def _plain(role: str | None, text: str) -> Object:
    return {"role": role if role in ("system", "assistant") else "user", "content": text}
