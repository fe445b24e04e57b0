"""Chat messages, one conversation a record. OpenAI's is the form that is written; any dialect is read."""

from collections.abc import Collection, Iterator
from itertools import count

from tracelake.ingest.dialects.conversation import Said, finish_reason, read_conversation
from tracelake.ingest.dialects.envelopes import ENDINGS, messages_in, system_of
from tracelake.ingest.dialects.usage import read_usage
from tracelake.ingest.formats import provenance
from tracelake.ingest.formats.leftovers import repeats, unread_fields
from tracelake.ingest.formats.shapes import Malformed, Object, decoded, dig, first_of, label, objects
from tracelake.ingest.messages import finite, scored, spelled, tool_specs
from tracelake.ingest.transcript import Transcript
from tracelake.stream.episode_events import ActionProposed, Check, RequestMessage
from tracelake.stream.episode_record import EpisodeRecord, Step

_REQUESTS = "request", "input", "inputs", "body", "params"
_ASKED = "messages", "prompt", "contents", "input", "conversation", "request"
_ANSWERED = "completion", "preferred_output", "chosen", "response", "output"
_SAMPLED = "choices", "candidates", "generations"
_MAY_BE_ANSWERED = "outputs", "result", *_SAMPLED
"""These count only if they hold messages."""
_BODIES = "body", "inputBodyJson", "outputBodyJson"
"""Of OpenAI's batches and Bedrock's logs."""


def has_messages(record: Object) -> bool:
    is_plain_pair = isinstance(record.get("prompt"), str) and isinstance(first_of(record, "completion", "chosen"), str)
    if "messages" in record or is_plain_pair or any(messages_in(record.get(name)) for name in (*_ASKED, "chosen")):
        return True
    request = _with_request(record)
    return any(messages_in(_with_roles(request.get(name))) for name in ("messages", "contents"))


def read(record: Object) -> Transcript:
    if "messages" in record or "messages" in (record := _with_request(record)):
        source, asked = "messages", read_conversation(objects(decoded(record["messages"]), "messages"))
    else:
        source = next((name for name in _ASKED if record.get(name) is not None), "")
        asked = read_conversation(_listed(_with_roles(record.get(source)), "user"))
    name, conversation = _with_answer(asked, record)
    taken = {source if asked else "", name}
    if not conversation:
        raise Malformed("messages is empty")
    system = [each for each in read_conversation(system_of(record)) if each not in conversation[:1]]
    replies = [each for each in conversation if each.role == "assistant"]
    # With several replies in `messages`, the record's usage may be their sum.
    if replies and (len(replies) == 1 or conversation is not asked):
        ending = {"finish_reason": reason} if (reason := finish_reason(first_of(record, *ENDINGS))) else {}
        replies[-1].facts = read_usage(first_of(record, "usage", "usageMetadata")) | ending | replies[-1].facts
    return transcript_of(record, system + conversation, taken)


def _with_request(record: Object) -> Object:
    """A preference pair, or a log of requests, has the request one level down."""
    for name in _REQUESTS:
        if isinstance(request := _body(record.get(name)), dict) and not request.keys().isdisjoint(_ASKED):
            return {key: each for key, each in record.items() if key != name} | request
    return record


def _body(value: object) -> object:
    return next((value[name] for name in _BODIES if isinstance(value, dict) and dig(value, name)), value)


def _with_roles(value: object) -> object:
    """Gemini lets a user's message go without one."""
    if not isinstance(value, list):
        return value
    return [{"role": "user"} | each if isinstance(each, dict) and each.keys() == {"parts"} else each for each in value]


def _with_answer(asked: list[Said], record: Object) -> tuple[str, list[Said]]:
    """Many records keep the reply apart. Gives the field that was read, if any, and the whole conversation."""
    for name in (*_ANSWERED, *_MAY_BE_ANSWERED):
        if not (value := _body(record.get(name))):
            continue
        value = {name: value} if name in _SAMPLED else value
        if answer := read_conversation(_listed(value, "assistant") if name in _ANSWERED else messages_in(value)):
            break
    else:
        return "", asked
    has_reply = bool(asked) and asked[-1].role == "assistant"
    # A preference pair may give the whole conversation there.
    is_whole = bool(asked) and asked[0] in answer[:2]
    if has_reply and "messages" in record:
        goes_on = answer[: len(asked)] == asked if is_whole else answer[0].role in ("assistant", "tool")
        if repeats(answer, asked):
            return name, asked
        # Beside a reply, plain text may as well be a reference answer.
        if isinstance(value, str) or not goes_on:
            return "", asked
    if is_whole or not has_reply or asked[-1].calls or answer[0].role != "assistant":
        return name, answer if is_whole else asked + answer
    return name, [*asked[:-1], _continued(asked[-1], answer[0]), *answer[1:]]


def _continued(start: Said, rest: Said) -> Said:
    """The request ended in the first words of the reply. Some servers send them back."""
    others = [each for each in (*start.parts, *rest.parts) if not isinstance(each, str)]
    text = rest.text if rest.text.startswith(start.text) else start.text + rest.text
    return Said("assistant", [text, *others], start.facts | rest.facts)


def _listed(value: object, role: str) -> list[Object]:
    if messages := messages_in(value):
        return messages
    if isinstance(value, dict) and value.keys() in ({"text"}, {"content"}):
        value = first_of(value, "text", "content")
    are_parts = isinstance(value, list) and all(dig(each, "type") for each in value)
    return [{"role": role, "content": value}] if value and (are_parts or isinstance(value, str)) else []


def transcript_of(record: Object, conversation: list[Said], taken: Collection[str]) -> Transcript:
    """With what a record says beside its messages, which came from the fields that are `taken`."""
    transcript = Transcript(unread=unread_fields(record, conversation, taken))
    # KTO's label for a reply that is not wanted.
    if any(spelled(record.get(name)).lower() in ("false", "0", "0.0", "-1") for name in ("label", "kto_tag")):
        for said in conversation:
            said.facts["imitate"] = False
    for said in conversation:
        transcript.add(said)
    metadata = decoded(record.get("metadata"))
    if isinstance(metadata, dict):
        metadata = {name: value for name, value in metadata.items() if name != "tracelake"}
    named = metadata | record if isinstance(metadata, dict) else record
    tools = first_of(record, "tools", "functions", "tool_defs") or dig(record, "toolConfig", "tools")
    model = first_of(record, "model", "modelId", "modelVersion") or dig(
        record, "input_metadata", "completion_params", "model"
    )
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
    transcript.checks += _named_scores(record)
    provenance.take_up(record, transcript)
    return transcript


def _named_scores(record: Object) -> Iterator[Check]:
    for scores in (record.get("scores"), record.get("metrics"), dig(record, "evaluation_result", "metrics")):
        for name, value in scores.items() if isinstance(scores, dict) else ():
            if (score := finite(first_of(value, "score", "value") if isinstance(value, dict) else value)) is not None:
                yield Check(name=name, passed=score == 1, detail=repr(score))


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
