"""Proving on a short episode that a chat format writes, reads and serves the same thing."""

from collections.abc import Iterator
from itertools import count

from jinja2 import TemplateError

from tracelake.core.errors import BadInput
from tracelake.policy.chat.conversation import Conversation, turns_for
from tracelake.policy.chat.format import ChatFormat, ChatMessage, UnfitTurn
from tracelake.policy.chat.tool_calls import as_message, named_call, same_calls, schemas
from tracelake.stream.episode_events import ActionProposed, EpisodeStarted, Message, ToolSpec

_STRING = {"type": "string"}
_PROPERTIES: dict[str, dict[str, object]] = {
    "save_text": {"path": _STRING, "content": _STRING},
    "cite_steps": {"steps": {"type": "array", "items": {"type": "integer"}}, "sure": {"type": "boolean"}},
}
STARTED = EpisodeStarted(
    source="model",
    messages=(Message(role="system", content="Mind the scope."), Message(role="user", content="Mend the file.")),
    tools=tuple(
        ToolSpec.model_validate(
            {
                "name": name,
                "description": "A tool.",
                "parameters": {"type": "object", "properties": properties, "required": list(properties)},
            }
        )
        for name, properties in _PROPERTIES.items()
    ),
)
_SAVE = named_call("save_text", {"path": "12", "content": "\n  if a < b:\n\tprint('{\"x\": [1]}\\n')  \n\n"})
_CITE = named_call("cite_steps", {"steps": [1, 2], "sure": True})
_TURNS = (
    ActionProposed(calls=(_SAVE,)),
    ActionProposed(calls=(_CITE, _SAVE)),
    ActionProposed(text="That should do."),
    ActionProposed(reasoning="Once more.", calls=(_CITE,)),
    ActionProposed(calls=(_SAVE,)),
)


def check_round_trip(chat: ChatFormat, name: str | None = None) -> None:
    """Raises BadInput if the model would be trained on other tokens than those that it must write and read."""
    if fault := round_trip_fault(chat):
        model = name or chat.tokenizer.name_or_path
        raise BadInput(f"model {model!r} cannot be trained, as its chat format does not round-trip: {fault}")


def round_trip_fault(chat: ChatFormat) -> str | None:
    try:
        return next(_faults(chat), None)
    except UnfitTurn as error:
        return str(error)
    except (TemplateError, LookupError, TypeError) as error:
        return f"the chat template refuses a server's messages: {error}"


def _faults(chat: ChatFormat) -> Iterator[str]:
    taught, sampled = Conversation(chat, STARTED), Conversation(chat, STARTED)
    served: list[ChatMessage] = [each.model_dump() for each in STARTED.messages]
    told = [each.content for each in STARTED.messages]
    replies: list[Message] = []
    steps = count(1)
    for whole in _TURNS:
        for action, _ in turns_for(chat, whole, [Message(role="tool", content="")] * len(whole.calls)):
            taught.prompt(replies), sampled.prompt(replies)
            prompt = chat.decode(sampled.context)
            yield from (f"the prompt leaves out {each!r}" for each in [*told, *_PROPERTIES] if each not in prompt)
            if taught.context != sampled.context:
                yield "a demonstration and a rollout of the same turns get different prompts"
            if _served_ids(chat, served) != sampled.context:
                yield "a server would give the model other token ids than training does"
            ids = taught.add_written(action)
            reply, stop = chat.decode(ids[:-1]), chat.decode(ids[-1:])
            yield from (f"the reply to train on holds the prompt's {each!r}" for each in told if each in reply)
            ours, theirs = sampled.add_sampled(ids), chat.reader.read(reply, stop, prompt, STARTED.tools)
            for read in (ours, theirs):
                if not same_calls(read.calls, action.calls) or read.text != action.text:
                    yield f"the reply {reply!r} is read back as {read.text!r} with the calls {read.calls}"
            replies = _answer(theirs, served, steps)
            told += [each.content for each in replies]


def _answer(action: ActionProposed, served: list[ChatMessage], steps: Iterator[int]) -> list[Message]:
    """Adds what an ordinary agent loop would send to `served`, and returns what an episode says."""
    served.append(message := as_message(action))
    if not action.calls:
        served.append({"role": "user", "content": "Go on now."})
        return [Message(**served[-1])]
    replies = []
    for call, step in zip(message["tool_calls"], steps, strict=False):
        call["id"] = f"an-id-that-a-server-made-{step}"
        served.append({"role": "tool", "tool_call_id": call["id"], "content": f"result {step}"})
        replies.append(Message(role="tool", content=f"step {step}: result {step}"))
    return replies


def _served_ids(chat: ChatFormat, messages: list[ChatMessage]) -> object:
    return chat.tokenizer.apply_chat_template(
        messages, schemas(STARTED.tools), chat_template=chat.template, add_generation_prompt=True, return_dict=False
    )
