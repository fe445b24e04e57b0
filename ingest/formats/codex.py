"""Codex's session files, which it calls rollouts. A record is the list of a session's entries."""

import re
from datetime import datetime

from tracelake.ingest.dialects.conversation import Said, joined, read_message
from tracelake.ingest.dialects.parts import Result, Unread
from tracelake.ingest.dialects.usage import read_usage
from tracelake.ingest.formats import codex_exec
from tracelake.ingest.formats.shapes import (
    LOST_LINE,
    Object,
    an_object,
    decoded,
    dig,
    is_set,
    label,
    moment,
    objects,
    timing,
)
from tracelake.ingest.messages import spelled
from tracelake.ingest.transcript import Transcript

_TYPES = "session_meta", "turn_context", "response_item", "event_msg", "compacted"
_EXIT_CODE = re.compile(r"(?:(?:Chunk ID|Wall time): .*\n)*+(?:Exit code:|Process exited with code) (-?\d{1,9})")
_REFUSED = "apply_patch verification failed", "apply_patch handler received", "patch rejected", "exec command rejected"
"""How a result begins when nothing ran, so that it has no exit code."""
_OLD_HEADER = {"id", "timestamp", "instructions", "git", "cwd", "model", "model_provider"}


def is_entry(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    return (value.get("type") in _TYPES and "payload" in value) or _is_old_header(value) or _is_old_state(value)


def begins_another(entry: Object, entries: list[Object]) -> bool:
    is_meta = entry.get("type") == "session_meta"
    return _is_old_header(entry) or (is_meta and any(_wrapped(each).get("type") == "response_item" for each in entries))


def _is_old_header(entry: Object) -> bool:
    return {"id", "timestamp"} <= entry.keys() <= _OLD_HEADER


def _is_old_state(entry: Object) -> bool:
    return entry.get("record_type") == "state" and entry.keys() <= {"record_type", "previous_response_id"}


def _wrapped(entry: Object) -> Object:
    """Older files have a bare header and bare items."""
    if "payload" in entry or entry.get("type") == LOST_LINE:
        return entry
    kind = "session_meta" if _is_old_header(entry) else "event_msg" if _is_old_state(entry) else "response_item"
    return {"type": kind, "payload": entry, "timestamp": entry.get("timestamp")}


def read(record: Object) -> Transcript:
    # The first Codex wrote one object.
    listed = [record["session"], *objects(record["items"], "items")] if "items" in record else record["messages"]
    if any(map(codex_exec.is_entry, objects(listed, "entries")[:1])):
        return codex_exec.read(listed)
    transcript, entries = Transcript(), [*map(_wrapped, listed)]
    failed = {label(dig(each, "payload", "call_id")) for each in entries if dig(each, "payload", "success") is False}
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
                said.parts = [_marked(each, failed) if isinstance(each, Result) else each for each in said.parts]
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


def _marked(result: Result, failed: set[str | None]) -> Result:
    """`failed` has the calls that an event for the terminal, such as `patch_apply_end`, says so of."""
    if isinstance(output := decoded(result.text), dict) and output.keys() == {"content", "success"}:
        result = result._replace(text=spelled(output["content"]), is_error=output["success"] is False)
    shown = _EXIT_CODE.match(result.text)
    code = int(shown[1]) if shown else dig(decoded(result.text), "metadata", "exit_code")
    has_failed = is_set(code) or result.text.startswith(_REFUSED) or (result.id and result.id in failed)
    return result._replace(is_error=result.is_error or bool(has_failed))
