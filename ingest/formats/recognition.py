"""Telling a record's format from its shape, never from a word in its text."""

from collections.abc import Callable
from typing import Any

from tracelake.ingest.dialects.envelopes import is_message
from tracelake.ingest.formats import (
    atif,
    claude_code,
    codex,
    codex_exec,
    inspect_log,
    mini_swe_agent,
    openai_chat,
    sharegpt,
    swe_agent,
    tau_bench,
)
from tracelake.ingest.formats.shapes import Object, dig
from tracelake.ingest.messages import spelled
from tracelake.ingest.transcript import Transcript

READERS: dict[str, Callable[[Object], Transcript]] = {
    "atif": atif.read,
    "claude_code": claude_code.read,
    "codex": codex.read,
    "inspect": inspect_log.read,
    "mini_swe_agent": mini_swe_agent.read,
    "openai_chat": openai_chat.read,
    "sharegpt": sharegpt.read,
    "swe_agent": swe_agent.read,
    "tau_bench": tau_bench.read,
}
OTLP = "otlp"
_OF_OTLP = {"resourceSpans", "resource_spans", "resourceLogs", "resource_logs"}


def transcript_from(record: Any, form: str) -> Transcript:
    return READERS[form]({"messages": record} if isinstance(record, list) else record)


def format_of(record: object, file_name: str) -> str | None:
    if isinstance(record, list):
        return _of_list(record, ".traj" in file_name) if record else None
    if not isinstance(record, dict):
        return None
    keys = record.keys()
    if keys & _OF_OTLP or dig(record, "trace", "resourceSpans") or _has_batches(record):
        return OTLP
    if spelled(record.get("schema_version")).startswith("ATIF") or (
        isinstance(record.get("steps"), list) and isinstance(record.get("agent"), dict)
    ):
        return "atif"
    if keys == {"eval", "sample"}:
        return "inspect"
    if keys == {"session", "items"} and codex.is_entry(record["session"]):
        return "codex"
    if "trajectory" in keys and keys & {"history", "info", "environment"}:
        return "swe_agent"
    if keys >= {"traj", "task_id"} or keys >= {"messages", "reward_info", "termination_reason"}:
        return "tau_bench"
    if "messages" in keys and ("trajectory_format" in keys or dig(record, "info", "model_stats") is not None):
        return "mini_swe_agent"
    if "conversations" in keys or (isinstance(messages := record.get("messages"), list) and _is_sharegpt(messages)):
        return "sharegpt"
    return "openai_chat" if openai_chat.has_messages(record) else None


def _of_list(items: list[object], is_named_traj: bool) -> str | None:
    if codex.is_entry(items[0]) or codex_exec.is_entry(items[0]):
        return "codex" if any(dig(each, "type") for each in items) else None
    if claude_code.is_entry(items[0]):
        return "claude_code" if any(dig(each, "message") for each in items) else None
    if _is_sharegpt(items):
        return "sharegpt"
    if not is_message(items[0]):
        return None
    return "mini_swe_agent" if is_named_traj or mini_swe_agent.ran_a_fence(items) else "openai_chat"


def _has_batches(record: Object) -> bool:
    """Tempo's name for `resourceSpans`."""
    batches = record.get("batches")
    names = "scopeSpans", "instrumentationLibrarySpans"
    return isinstance(batches, list) and any(dig(each, name) for each in batches for name in names)


def _is_sharegpt(messages: list[object]) -> bool:
    return any(
        isinstance(each, dict) and (each.get("from") or each.get("role") == "function_call") for each in messages
    )
