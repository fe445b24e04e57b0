"""What an export says about each episode, so that importing it elsewhere keeps its score, task and split."""

from pydantic_core import to_jsonable_python

from tracelake.ingest.formats.shapes import Object, decoded, dig, label
from tracelake.ingest.messages import finite, scored
from tracelake.ingest.transcript import Transcript

_EXPORTED = """episode_id run_id environment task_id split source dataset status stop_reason versions authorized
               contained task_score evidence_score reward success quarantined withdrawn user session tags unread"""


def describe(row: Object) -> Object:
    return {"tracelake": to_jsonable_python({name: row.get(name) for name in _EXPORTED.split()})}


def of_record(record: object) -> Object:
    """Empty, unless it is one of our exports."""
    found = dig(record, "extra", "tracelake") or dig(record, "metadata", "tracelake")
    return found if isinstance(found, dict) else {}


def tags_of(value: object) -> tuple[str, ...]:
    listed = decoded(value)
    return tuple(filter(None, map(label, listed if isinstance(listed, list) else [value])))


def take_up(record: Object, transcript: Transcript) -> None:
    if ours := of_record(record):
        transcript.start |= {name: label(ours.get(name)) for name in ("environment", "task_id", "split", "dataset")}
        transcript.start |= {name: label(ours[name]) for name in ("user", "session") if ours.get(name)}
        transcript.start["tags"] = tags_of(ours.get("tags"))
        transcript.unread += tags_of(ours.get("unread"))
        transcript.end |= scored(finite(ours.get("reward")))
        kept = "status", "stop_reason", "success", "task_score", "contained"
        transcript.end |= {name: ours[name] for name in kept if ours.get(name) is not None}
