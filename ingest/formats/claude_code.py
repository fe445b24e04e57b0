"""Claude Code's session files, and what it prints as `stream-json`. A record is the list of a session's entries."""

from collections import Counter
from datetime import datetime

from tracelake.ingest.dialects.conversation import Said, read_message
from tracelake.ingest.dialects.parts import Unread
from tracelake.ingest.formats.shapes import Object, an_object, dig, first_of, label, moment, objects, timing
from tracelake.ingest.messages import spelled
from tracelake.ingest.transcript import Transcript

_WITHOUT_SESSION = "summary", "file-history-snapshot"
_NOT_SHOWN = "system", "progress", "queue-operation", "result"
"""These hold text for the terminal, or repeat what another entry has."""


def is_entry(value: object) -> bool:
    if not isinstance(value, dict) or "type" not in value or "messages" in value:
        return False
    is_said = value["type"] in ("user", "assistant") and isinstance(value.get("message"), dict)
    return is_said or _session(value) is not None or value["type"] in _WITHOUT_SESSION


def begins_another(entry: Object, entries: list[Object]) -> bool:
    """A resumed session has another id too, but goes on from an earlier entry."""
    if not _session(entry) or entry.get("parentUuid"):
        return False
    last = next((each for each in reversed(entries) if _session(each)), entry)
    return _session(last) != _session(entry) and "parentUuid" in entry and any("message" in each for each in entries)


def read(record: Object) -> Transcript:
    transcript, listed = Transcript(), objects(record["messages"], "entries")
    entries = list({label(each.get("uuid")) or place: each for place, each in enumerate(listed)}.values())
    # A sub-agent's own file is an episode of its own.
    has_main = any("message" in each and not _sub_agent(each) for each in entries)
    conversation: list[tuple[str | None, Said]] = []
    replies: dict[str | None, Said] = {}
    asked_at: dict[str | None, datetime | None] = {}
    prompts = Counter[str | None]()
    for entry in entries:
        if not (said := _said(entry)):
            continue
        at, reply_id = moment(entry.get("timestamp")), label(dig(entry, "message", "id"))
        asked_at |= {call.id: at for call in said.calls}
        transcript.timings |= {each.id: timing(asked_at.get(each.id), at) for each in said.results if each.id}
        prompts[label(entry.get("parentUuid"))] += said.role == "user" and not said.results and not entry.get("isMeta")
        # Each block of a reply is an entry, which repeats the reply's usage.
        if said.role == "assistant" and reply_id and replies.setdefault(reply_id, said) is not said:
            replies[reply_id].extend(said)
        else:
            conversation.append((_sub_agent(entry) if has_main else None, said))
    for transcript.agent, said in conversation:
        transcript.add(said)
    if any(parent and count > 1 for parent, count in prompts.items()):
        transcript.unread.append("a conversation that was rewound")
    first = next((each for each in entries if "message" in each), {})
    about = {name: first[name] for name in ("cwd", "gitBranch", "version") if first.get(name)}
    transcript.start |= {"session": _session(first), "metadata": spelled(about or None) or None}
    transcript.lasted(each.get("timestamp") for each in entries)
    return transcript


def _said(entry: Object) -> Said | None:
    if (kind := entry.get("type")) in ("user", "assistant"):
        message = an_object(entry.get("message"), "message")
        said = read_message({"role": kind, "timestamp": entry.get("timestamp"), "cost": entry.get("costUSD")} | message)
        # Claude Code writes these itself, for instance when the API fails.
        if message.get("model") == "<synthetic>" or entry.get("isApiErrorMessage"):
            said.facts = {"imitate": False}
        return said
    if kind == "attachment":
        if dig(entry, kind, "type") == "queued_command":
            return read_message({"role": "user", "content": dig(entry, kind, "prompt")})
        return Said("system", [spelled(entry.get(kind))])
    may_hold_text = kind not in _NOT_SHOWN and entry.keys() & {"message", "content"}
    return Said("", [Unread(f"an entry of type {spelled(kind)[:80]}")]) if may_hold_text else None


def _session(entry: Object) -> str | None:
    return label(first_of(entry, "sessionId", "session_id"))


def _sub_agent(entry: Object) -> str | None:
    if entry.get("isSidechain"):
        return label(entry.get("agentId")) or "sidechain"
    return label(entry.get("parent_tool_use_id"))
