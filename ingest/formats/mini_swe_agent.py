"""mini-SWE-agent's `.traj.json` files: a bare list of messages, and the formats 1 and 1.1."""

import re

from tracelake.ingest.formats.openai_chat import calls_of
from tracelake.ingest.formats.shapes import Object, dig, label, objects, token_counts
from tracelake.ingest.formats.swe_agent import ending
from tracelake.ingest.messages import read_content, spelled
from tracelake.ingest.transcript import Call, Transcript

_FENCE = re.compile(r"```(?:bash|mswea_bash_command)[ \t\r]*+\n")
_RETURN_CODE = re.compile(r'\s*+(?:<returncode>|\{\s*+"returncode":\s*+)(-?\d{1,9})')


def read(record: Object) -> Transcript:
    transcript = Transcript()
    for message in objects(record["messages"], "messages"):
        role = message.get("role")
        if role == "assistant" or message.get("object") == "response":
            _add_turn(transcript, message)
            continue
        text = read_content(message.get("content", message.get("output")))[0]
        if role in ("tool", None) or (role == "user" and transcript.awaits_result):
            answers = label(message.get("tool_call_id") or message.get("call_id"))
            transcript.result(text, answers, is_error=_failed(message, text))
        elif role != "exit":
            transcript.message(spelled(role), text)
    transcript.start["task_id"] = label(record.get("instance_id"))
    transcript.start["model"] = label(dig(record, "info", "config", "model", "model_name"))
    if "info" in record:
        transcript.end |= ending(record)
    return transcript


def _add_turn(transcript: Transcript, message: Object) -> None:
    # The Responses API lists what it said under `output`.
    said = [each.get("content") for each in objects(message.get("output"), "output") if each.get("type") == "message"]
    text, reasoning = read_content(said[0] if said else message.get("content"))
    actions = objects(dig(message, "extra", "actions"), "extra.actions")
    calls = [Call("bash", {"command": each.get("command")}, label(each.get("tool_call_id"))) for each in actions]
    usage = dig(message, "extra", "response", "usage") or message.get("usage")
    reasoning = reasoning or spelled(message.get("reasoning_content"))
    transcript.turn(text, calls or calls_of(message) or _fenced(text), reasoning, **token_counts(usage))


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
    return bool(
        dig(message, "extra", "returncode") or (shown and int(shown[1])) or dig(message, "extra", "exception_info")
    )
