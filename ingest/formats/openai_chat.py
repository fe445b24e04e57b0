"""Chat messages, one conversation a record. OpenAI's is the form that is written; any dialect is read."""

from itertools import count

from tracelake.ingest.dialects.conversation import Said, read_conversation
from tracelake.ingest.dialects.envelopes import messages_in, system_of
from tracelake.ingest.dialects.usage import read_usage
from tracelake.ingest.formats import provenance
from tracelake.ingest.formats.shapes import Malformed, Object, decoded, dig, first_of, label, objects
from tracelake.ingest.messages import finite, scored, tool_specs
from tracelake.ingest.transcript import Transcript
from tracelake.stream.episode_events import ActionProposed, RequestMessage
from tracelake.stream.episode_record import EpisodeRecord, Step

_ASKED = "messages", "prompt", "contents", "input", "conversation", "request"
_ANSWERED = "completion", "preferred_output", "chosen", "response", "output"


def has_messages(record: Object) -> bool:
    is_plain_pair = isinstance(record.get("prompt"), str) and isinstance(first_of(record, "completion", "chosen"), str)
    return "messages" in record or is_plain_pair or any(messages_in(record.get(name)) for name in (*_ASKED, "chosen"))


def read(record: Object) -> Transcript:
    # A preference pair, or a log of requests, has the request one level down.
    request = first_of(record, "request", "input")
    record = record | request if isinstance(request, dict) and "messages" not in record else record
    if "messages" in record:
        asked = read_conversation(objects(decoded(record["messages"]), "messages"))
    else:
        asked = read_conversation(_listed(first_of(record, *_ASKED), "user"))
    if not (conversation := _with_answer(asked, record)):
        raise Malformed("messages is empty")
    system = [each for each in read_conversation(system_of(record)) if each not in conversation[:1]]
    replies = [each for each in conversation if each.role == "assistant"]
    # With several replies in `messages`, the record's usage may be their sum.
    if replies and (len(replies) == 1 or conversation is not asked):
        replies[-1].facts = read_usage(record.get("usage")) | replies[-1].facts
    return transcript_of(record, system + conversation)


def _with_answer(asked: list[Said], record: Object) -> list[Said]:
    """Many records keep the reply apart. A preference pair may give the whole conversation there."""
    listed = next(filter(None, (_listed(record.get(name), "assistant") for name in _ANSWERED)), [])
    answer = read_conversation(listed or messages_in({name: record.get(name) for name in ("choices", "candidates")}))
    if not answer or ("messages" in record and asked and asked[-1].role == "assistant"):
        return asked
    return answer if asked and asked[0] in answer[:2] else asked + answer


def _listed(value: object, role: str) -> list[Object]:
    return messages_in(value) or ([{"role": role, "content": value}] if value and isinstance(value, str) else [])


def transcript_of(record: Object, conversation: list[Said]) -> Transcript:
    """With what a record says beside its messages."""
    transcript = Transcript()
    # KTO's label for a reply that is not wanted.
    if record.get("label") is False or record.get("kto_tag") is False:
        for said in conversation:
            said.facts["imitate"] = False
    for said in conversation:
        transcript.add(said)
    metadata = decoded(record.get("metadata"))
    if isinstance(metadata, dict):
        metadata = {name: value for name, value in metadata.items() if name != "tracelake"}
    named = metadata | record if isinstance(metadata, dict) else record
    tools = first_of(record, "tools", "functions", "tool_defs") or dig(record, "toolConfig", "tools")
    model = first_of(record, "model", "modelId") or dig(record, "input_metadata", "completion_params", "model")
    transcript.start |= {
        "tools": tool_specs(decoded(tools)),
        "model": label(model),
        "task_id": label(first_of(record, "task_id", "instance_id")),
        "user": label(first_of(named, "user_id", "user")),
        "session": label(first_of(named, "session_id", "session", "conversation_id", "thread_id")),
        "tags": provenance.tags_of(named.get("tags")),
        "metadata": label(metadata or None),
    }
    times = [
        first_of(record, "timestamp", "created_at", "created"),
        *(each.facts.get("started_at") for each in conversation),
    ]
    transcript.lasted(times)
    transcript.end |= scored(score_of(record))
    provenance.take_up(record, transcript)
    return transcript


def score_of(record: Object) -> float | None:
    """The format has no place for a score. These are where tools that write it put one."""
    judged = None if dig(record, "evaluation_result", "is_score_valid") is False else record.get("evaluation_result")
    scores = map(finite, (record.get("reward"), record.get("score"), record.get("resolved"), dig(judged, "score")))
    return next((each for each in scores if each is not None), None)


def write(record: EpisodeRecord, row: Object) -> Object:
    if asked := [turn.action for turn in record.turns if turn.action.request]:
        last = next(each for each in reversed(asked) if not each.agent)
        return _as_its_model_saw_it(record, last) | {"metadata": provenance.describe(row)}
    messages: list[Object] = [_plain(each.role, each.content) for each in record.started.messages]
    for turn, steps in record.turns_with_steps():
        said: Object = {"role": "assistant", "content": turn.action.text or (None if steps else "")}
        said |= {"reasoning_content": turn.action.reasoning} if turn.action.reasoning else {}
        said |= {"weight": 0} if turn.action.agent or not turn.action.imitate else {}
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
