"""Telling a record's format from its keys."""

from collections.abc import Callable

from tracelake.ingest.formats import atif, inspect_log, mini_swe_agent, openai_chat, sharegpt, swe_agent
from tracelake.ingest.formats.shapes import Object, dig
from tracelake.ingest.messages import spelled
from tracelake.ingest.transcript import Transcript

READERS: dict[str, Callable[[Object], Transcript]] = {
    "atif": atif.read,
    "inspect": inspect_log.read,
    "mini_swe_agent": mini_swe_agent.read,
    "openai_chat": openai_chat.read,
    "sharegpt": sharegpt.read,
    "swe_agent": swe_agent.read,
}
OTLP = "otlp"
_MINI_MARKS = (
    "<returncode>",
    "mswea_bash_command",
    "COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT",
    "MINI_SWE_AGENT_FINAL_OUTPUT",
)


def format_of(record: object, file_name: str) -> str | None:
    if isinstance(record, list):
        return _of_messages(record, ".traj" in file_name)
    if not isinstance(record, dict):
        return None
    keys = record.keys()
    if keys & {"resourceSpans", "resource_spans"}:
        return OTLP
    if spelled(record.get("schema_version")).startswith("ATIF") or (
        isinstance(record.get("steps"), list) and isinstance(record.get("agent"), dict)
    ):
        return "atif"
    if keys == {"eval", "sample"}:
        return "inspect"
    if "trajectory" in keys and keys & {"history", "info", "environment"}:
        return "swe_agent"
    if "messages" in keys and ("trajectory_format" in keys or dig(record, "info", "model_stats") is not None):
        return "mini_swe_agent"
    if "conversations" in keys or (isinstance(messages := record.get("messages"), list) and _is_sharegpt(messages)):
        return "sharegpt"
    return "openai_chat" if keys & {"messages", "preferred_output"} else None


def _of_messages(messages: list[object], is_named_traj: bool) -> str | None:
    if _is_sharegpt(messages):
        return "sharegpt"
    if not messages or dig(messages[0], "role") is None:
        return None
    texts = (spelled(dig(each, "content")) for each in messages)
    return (
        "mini_swe_agent"
        if is_named_traj or any(mark in text for text in texts for mark in _MINI_MARKS)
        else "openai_chat"
    )


def _is_sharegpt(messages: list[object]) -> bool:
    return any(dig(each, "from") or dig(each, "role") == "function_call" for each in messages)
