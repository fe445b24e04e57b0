"""mini-SWE-agent's `.traj.json` files: a bare list of messages, and the formats 1 and 1.1."""

import re
from itertools import pairwise

from tracelake.ingest.dialects.conversation import read_message, role_of
from tracelake.ingest.dialects.parts import text_of
from tracelake.ingest.formats.shapes import Object, dig, is_set, label, objects
from tracelake.ingest.formats.swe_agent import ending
from tracelake.ingest.transcript import Call, Transcript

_SUBMITS = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT", "echo MINI_SWE_AGENT_FINAL_OUTPUT"
_FENCE = re.compile(r"```(?:bash|mswea_bash_command)[ \t\r]*+\n")
_RETURN_CODE = re.compile(r'\s*+(?:<returncode>|\{\s*+"returncode":\s*+)(-?\d{1,9})')


def ran_a_fence(messages: list[object]) -> bool:
    """A bare list of messages is the agent's if a reply's command got a return code, or handed in the work."""
    if any(dig(each, "tool_calls") for each in messages):
        return False
    for reply, answer in pairwise([*messages, None]):
        if _role(reply) == "assistant" and (calls := _fenced(text_of(dig(reply, "content")))):
            has_code = _role(answer) == "user" and _RETURN_CODE.match(text_of(dig(answer, "content")))
            if has_code or calls[0].arguments["command"].startswith(_SUBMITS):
                return True
    return False


def read(record: Object) -> Transcript:
    transcript = Transcript()
    for message in (messages := objects(record["messages"], "messages")):
        role = role_of(message)
        if role == "assistant" or message.get("object") == "response":
            _add_turn(transcript, message)
            continue
        text = text_of(message.get("content", message.get("output")))
        if role in ("tool", "") or (role == "user" and transcript.awaits_result):
            answers = label(message.get("tool_call_id") or message.get("call_id"))
            transcript.result(text, answers, is_error=_failed(message, text))
        elif role != "exit":
            transcript.add(read_message({"role": role, "content": text}))
    transcript.start["task_id"] = label(record.get("instance_id"))
    transcript.start["model"] = label(dig(record, "info", "config", "model", "model_name"))
    transcript.lasted(dig(each, "extra", "timestamp") for each in messages)
    if "info" in record:
        transcript.end |= ending(record)
    return transcript


def _role(message: object) -> str:
    return role_of(message) if isinstance(message, dict) else ""


def _add_turn(transcript: Transcript, message: Object) -> None:
    extra, response = (dig(message, "extra", *path) for path in ((), ("response",)))
    facts = {name: dig(response, name) for name in ("usage", "model")} | {
        name: dig(extra, name) for name in ("cost", "timestamp")
    }
    # The Responses API lists what it said under `output`.
    items = objects(message.get("output"), "output")
    content = [
        part
        for each in items
        for part in (objects(each.get("content"), "content") if each.get("type") == "message" else [each])
    ]
    reply = {name: value for name, value in message.items() if name != "output"} | (
        {"content": content} if items else {}
    )
    said = read_message(facts | reply | {"role": "assistant"})
    actions = objects(dig(extra, "actions"), "extra.actions")
    calls = [Call("bash", {"command": each.get("command")}, label(each.get("tool_call_id"))) for each in actions]
    calls = calls or said.calls or _fenced(said.text)
    said.parts = [*(each for each in said.parts if not isinstance(each, Call)), *calls]
    transcript.add(said)


def _fenced(text: str) -> list[Call]:
    """The agent runs a reply's command only if there is exactly one."""
    commands: list[str] = []
    position = 0
    while (start := _FENCE.search(text, position)) and (end := text.find("\n```", start.end())) >= 0:
        commands.append(text[start.end() : end].strip())
        position = end + len("\n```")
    return [Call("bash", {"command": commands[0]})] if len(commands) == 1 else []


def _failed(message: Object, text: str) -> bool:
    shown = _RETURN_CODE.match(text)
    marks = dig(message, "extra", "returncode"), shown and shown[1], dig(message, "extra", "exception_info")
    return any(map(is_set, marks))
