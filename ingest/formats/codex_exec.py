"""What `codex exec --json` prints. It shows each item as the terminal would, and never the prompt."""

from tracelake.ingest.dialects.conversation import Said, joined
from tracelake.ingest.dialects.parts import Call, Part, Reasoning, Result, Unread, text_of
from tracelake.ingest.dialects.usage import read_usage
from tracelake.ingest.formats.shapes import Object, an_object, dig, first_of, is_set, label
from tracelake.ingest.messages import spelled
from tracelake.ingest.transcript import Transcript

_STARTS = "thread.started", "session.created"
_ITEMS = "item.started", "item.updated", "item.completed"
_TYPES = *_STARTS, *_ITEMS, "turn.started", "turn.completed", "turn.failed"
_CALLS = {
    "command_execution": ("shell", ["command"]),
    "file_change": ("apply_patch", ["changes"]),
    "web_search": ("web_search", ["query", "action"]),
    "todo_list": ("update_plan", ["items"]),
    "collab_tool_call": ("", ["prompt", "receiver_thread_ids"]),
    "mcp_tool_call": ("", []),
}
"""By an item's type, its tool if it names none, and the fields that are its arguments."""


def is_entry(value: object) -> bool:
    return isinstance(value, dict) and value.get("type") in _TYPES


def begins_another(entry: Object, _: list[Object]) -> bool:
    return entry.get("type") in _STARTS


def read(entries: list[Object]) -> Transcript:
    transcript, turns, items = Transcript(), [list[Said]()], dict[object, Said]()
    for place, entry in enumerate(entries):
        kind = entry.get("type")
        if kind in _STARTS:
            transcript.start["session"] = label(first_of(entry, "thread_id", "session_id"))
        elif kind in _ITEMS:
            item = an_object(entry.get("item"), "item")
            # An item keeps the place where it began, with the content that it had last.
            if (key := label(item.get("id")) or place) not in items:
                turns[-1].append(items.setdefault(key, Said("assistant", [], is_piece=True)))
            items[key].parts = _parts(item, has_ended=kind == "item.completed")
        elif kind == "turn.started":
            turns.append([])
            items.clear()
            transcript.end |= {"status": "truncated", "stop_reason": "unknown", "error": None}
        elif kind == "turn.completed":
            transcript.end |= {"status": "completed", "stop_reason": "ended", "error": None}
            # The count covers all the model's calls since the prompt.
            for last in [each for each in turns[-1] if each.parts][-1:]:
                last.facts = read_usage(entry.get("usage"))
        elif kind in ("turn.failed", "error"):
            error = dig(entry, "error", "message") or entry.get("message")
            transcript.end |= {"status": "failed", "stop_reason": "error", "error": label(error)}
        else:
            transcript.unread.append(f"an entry of type {spelled(kind)[:80]}")
    for said in (
        said for turn in turns for said in joined([each for piece in turn for each in _with_results_apart(piece)])
    ):
        # These are not the calls as the model wrote them.
        said.facts["imitate"] = False
        transcript.add(said)
    return transcript


def _with_results_apart(said: Said) -> list[Said]:
    asked: list[Part] = [each for each in said.parts if not isinstance(each, Result)]
    sides = Said(said.role, asked, said.facts, is_piece=True), Said("tool", [*said.results])
    return [each for each in sides if each.parts]


def _parts(item: Object, has_ended: bool) -> list[Part]:
    kind = spelled(first_of(item, "type", "item_type"))
    if kind in ("agent_message", "assistant_message", "plan"):
        return [spelled(item.get("text"))]
    if kind == "reasoning":
        return [Reasoning(spelled(item.get("text")))]
    if kind not in _CALLS:
        # An error item is a warning for the terminal.
        return [] if kind == "error" else [Unread(f"an item of type {kind[:80]}")]
    tool, fields = _CALLS[kind]
    arguments = {name: item[name] for name in fields if item.get(name) is not None} or item.get("arguments")
    call = Call(tool or "__".join(spelled(item[each]) for each in ("server", "tool") if item.get(each)), arguments)
    call = call._replace(id=label(item.get("id")), is_over=True)
    if not has_ended or "status" not in item:
        return [call]
    shown = dig(item, "result", "content") or dig(item, "result", "structured_content") or dig(item, "error", "message")
    text = text_of(shown or first_of(item, "aggregated_output", "agents_states"))
    return [call, Result(text, call.id, item["status"] in ("failed", "declined") or is_set(item.get("exit_code")))]
