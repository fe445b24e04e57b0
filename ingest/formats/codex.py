"""Codex's session files, which it calls rollouts. A record is the list of a session's entries."""

import re
from datetime import datetime

from tracelake.ingest.dialects.conversation import Said, joined, read_message
from tracelake.ingest.dialects.parts import Result, Unread
from tracelake.ingest.dialects.usage import read_usage
from tracelake.ingest.formats.shapes import Object, an_object, decoded, dig, label, moment, objects, timing
from tracelake.ingest.messages import spelled
from tracelake.ingest.transcript import Transcript

_TYPES = "session_meta", "turn_context", "response_item", "event_msg", "compacted"
_EXIT_CODE = re.compile(r"(?:(?:Chunk ID|Wall time): .*\n)*+(?:Exit code:|Process exited with code) (-?\d{1,9})")


def is_entry(value: object) -> bool:
    return isinstance(value, dict) and value.get("type") in _TYPES and "payload" in value


def begins_another(entry: Object, entries: list[Object]) -> bool:
    return entry.get("type") == "session_meta" and any(each.get("type") == "response_item" for each in entries)


def read(record: Object) -> Transcript:
    transcript, entries = Transcript(), objects(record["messages"], "entries")
    pieces: list[Said] = []
    asked_at: dict[str | None, datetime | None] = {}
    model, usage, total = None, {}, None
    for entry in entries:
        payload, at = an_object(entry.get("payload"), "payload"), moment(entry.get("timestamp"))
        match entry.get("type"):
            case "session_meta":
                pieces += _begin(transcript, payload)
            case "turn_context":
                model = label(payload.get("model"))
            case "response_item":
                pieces.append(said := read_message(payload))
                said.parts = [_with_exit_code(each) if isinstance(each, Result) else each for each in said.parts]
                said.facts |= {"model": model, "started_at": at}
                asked_at |= {call.id: at for call in said.calls}
                transcript.timings |= {each.id: timing(asked_at.get(each.id), at) for each in said.results if each.id}
            case "compacted":
                pieces.append(Said("system", [spelled(payload.get("message"))]))
            case "event_msg" if payload.get("type") == "thread_rolled_back":
                pieces.append(Said("", [Unread("a conversation that was rewound")]))
            # The other events repeat the items for the terminal. A count is repeated too, with the same total.
            case "event_msg":
                info = payload.get("info") if payload.get("type") == "token_count" else None
                if info and (total is None or dig(info, "total_token_usage") != total):
                    usage, total = read_usage(dig(info, "last_token_usage")), dig(info, "total_token_usage")
            case other:
                pieces.append(Said("", [Unread(f"an entry of type {spelled(other)[:80]}")]))
        # A count comes after its reply, or in some versions before it.
        last = next((each for each in reversed(pieces) if each.role == "assistant"), None) if usage else None
        if last and "prompt_tokens" not in last.facts:
            last.facts, usage = last.facts | usage, {}
    for said in joined(pieces):
        transcript.add(said)
    transcript.lasted(each.get("timestamp") for each in entries)
    return transcript


def _begin(transcript: Transcript, meta: Object) -> list[Said]:
    if "session" in transcript.start:
        return []
    about = {name: meta[name] for name in ("cwd", "git", "cli_version") if meta.get(name)}
    transcript.start |= {"session": label(meta.get("id")), "metadata": spelled(about or None) or None}
    system = dig(meta, "base_instructions", "text") or meta.get("instructions")
    return [Said("system", [spelled(system)])] if system else []


def _with_exit_code(result: Result) -> Result:
    shown = _EXIT_CODE.match(result.text)
    code = int(shown[1]) if shown else dig(decoded(result.text), "metadata", "exit_code")
    return result._replace(is_error=result.is_error or bool(code))
