"""What an export says about each episode, so that importing it elsewhere keeps its score, task and split."""

from pydantic_core import to_jsonable_python

from tracelake.ingest.formats.shapes import Object, dig, label
from tracelake.ingest.messages import finite, scored
from tracelake.ingest.transcript import Transcript

_EXPORTED = """episode_id run_id environment task_id split source dataset status stop_reason versions authorized
               contained task_score evidence_score reward success quarantined withdrawn"""


def describe(row: Object) -> Object:
    return {"tracelake": to_jsonable_python({name: row[name] for name in _EXPORTED.split()})}


def of_record(record: object) -> Object:
    """Empty, unless it is one of our exports."""
    found = dig(record, "extra", "tracelake") or dig(record, "metadata", "tracelake")
    return found if isinstance(found, dict) else {}


def take_up(record: Object, transcript: Transcript) -> None:
    if ours := of_record(record):
        transcript.start |= {name: label(ours.get(name)) for name in ("environment", "task_id", "split", "dataset")}
        transcript.end |= scored(finite(ours.get("reward")))
        kept = "status", "stop_reason", "success", "task_score", "contained"
        transcript.end |= {name: ours[name] for name in kept if ours.get(name) is not None}
