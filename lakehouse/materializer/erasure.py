"""Carrying out the purges that `events` holds. Each step can be repeated, so whoever comes next finishes the job."""

import json
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

import pyarrow as pa

from tracelake.core.errors import MalformedEvent
from tracelake.core.files import locked
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.query import Snapshot
from tracelake.lakehouse.reading import EPISODE_OF, blobs_in, episode_of
from tracelake.lakehouse.schemas import SCHEMAS
from tracelake.lakehouse.table import WRITER, until_done
from tracelake.lakehouse.upkeep.vacuum import vacuum
from tracelake.lakehouse.watermarks import PURGE_DONE, PURGE_ERASED, PURGE_SEEN, stored_offsets
from tracelake.stream.control_events import EpisodesPurged
from tracelake.stream.episode_events import VerifierReported
from tracelake.stream.event import Event, stream_of
from tracelake.stream.log.base import Record

MAINTENANCE_LOCK = "maintenance.lock"
_TOMBSTONE = re.compile(rb'\{"erased":"([0-9a-f]{64})"\}')


def purged_episodes(lake: Lake) -> set[str]:
    return {episode_id for purge in lake.trusted_payloads(EpisodesPurged) for episode_id in purge.episode_ids}


def erased_hash(record: bytes) -> str | None:
    """Of the event that stood in the embedded log where this record does now."""
    found = _TOMBSTONE.fullmatch(record)
    return found[1].decode() if found else None


@contextmanager
def purges_carried_out(lake: Lake) -> Iterator[None]:
    """Around a derivation, which takes the purged rows out of its tables once `events` has lost them."""
    if not _pending(lake):
        yield
        return
    with locked(lake.home.path / MAINTENANCE_LOCK, wait=True):
        if (seen := _pending(lake)) > lake.table("events").mark(PURGE_ERASED):
            _erase(lake, purged_episodes(lake))
            _set_mark(lake, PURGE_ERASED, seen)
        yield
        if seen:
            for name in SCHEMAS:
                vacuum(partial(lake.table, name), lake.home.settings.maintenance.table_hours, everything=True)
            _set_mark(lake, PURGE_DONE, seen)


def blobs_of(lake: Lake, episode_ids: set[str]) -> tuple[set[str], set[str]]:
    """Those that only these episodes name, and those that other events name too."""
    with _with_purged(lake, episode_ids) as snapshot:
        may_name = f"""(type = '{VerifierReported.type}' OR starts_with(payload, '{{"$blob"'))"""
        query = f"SELECT * FROM events WHERE {may_name} AND ({EPISODE_OF} IN (FROM purged)) = ?"
        theirs = set(blobs_in(snapshot.stream(query, True), lake.home.blobs, [VerifierReported.type]))
        snapshot.list_as("theirs", theirs)
        # A payload that is a blob may name others, so all of those are opened.
        query += """ AND (starts_with(payload, '{"$blob"') AND type = ?
                     OR regexp_extract(payload, '"(?:final_state|[$]blob)":"([0-9a-f]{64})"', 1) IN (FROM theirs))"""
        others = blobs_in(
            snapshot.stream(query, False, VerifierReported.type), lake.home.blobs, [VerifierReported.type]
        )
        shared = theirs.intersection(others) if theirs else set()
    return theirs - shared, shared


def _pending(lake: Lake) -> int:
    events = lake.table("events")
    return seen if (seen := events.mark(PURGE_SEEN)) > events.mark(PURGE_DONE) else 0


def _erase(lake: Lake, episode_ids: set[str]) -> None:
    """`events` comes last, since only its payloads say which blobs must go."""
    for digest in blobs_of(lake, episode_ids)[0]:
        lake.home.blobs.remove(digest)
    _erase_in_log(lake, episode_ids)
    with lake.snapshot("dead_letters") as snapshot:
        letters = [row for row in snapshot.stream("FROM dead_letters") if _belongs(row["record"], episode_ids)]
    places = pa.Table.from_pylist(letters, SCHEMAS["dead_letters"]).select(["log", "partition", "offset"])
    _blank(lake, "dead_letters", places, ["record"])
    with _with_purged(lake, episode_ids) as snapshot:
        query = f"SELECT DISTINCT stream_id FROM events WHERE salt IS NOT NULL AND {EPISODE_OF} IN (FROM purged)"
        streams = snapshot.relation(query).to_arrow_table()
    _blank(lake, "events", streams, ["payload", "salt"])


def _erase_in_log(lake: Lake, episode_ids: set[str]) -> None:
    """A home that has gone over to Kafka may still have the file."""
    if log := lake.home.embedded_log():
        with closing(log), _with_purged(lake, episode_ids) as snapshot:
            held = log.starts()[0], stored_offsets(lake.table("events"), log, [0])[0]
            # Beside their own records, those that the table lacks: dead letters, and copies that were sent twice.
            others = f'SELECT "offset" FROM events WHERE log = ? AND {EPISODE_OF} NOT IN (FROM purged)'
            query = f"SELECT range FROM range(?, ?) WHERE range NOT IN ({others})"
            for batch in snapshot.batches(query, *held, log.name, rows=256):
                theirs = (each for each in log.at(batch["range"].to_pylist()) if _belongs(each.value, episode_ids))
                log.overwrite([Record(0, each.offset, _tombstone(each.value)) for each in theirs])
            log.scrub()


def _tombstone(record: bytes) -> bytes:
    with suppress(MalformedEvent):
        return json.dumps({"erased": Event.decode(record).hash}, separators=(",", ":")).encode()
    return b""


def _belongs(record: bytes | None, episode_ids: set[str]) -> bool:
    return episode_of(stream_of(record or b"") or "") in episode_ids


def _blank(lake: Lake, name: str, keys: pa.Table, columns: list[str]) -> None:
    def merge() -> bool:
        same = " AND ".join(f't."{key}" = s."{key}"' for key in keys.column_names)
        with (table := lake.table(name)).guarded():
            merger = table.handle().merge(keys, same, "s", "t", writer_properties=WRITER, streamed_exec=False)
            merger.when_matched_update(dict.fromkeys(columns, "NULL")).execute()
        return True

    if keys.num_rows:
        until_done(merge)


def _set_mark(lake: Lake, name: str, value: int) -> None:
    def commit() -> bool:
        lake.table("events").commit(SCHEMAS["events"].empty_table(), {name: value})
        return True

    until_done(commit)


@contextmanager
def _with_purged(lake: Lake, episode_ids: set[str]) -> Iterator[Snapshot]:
    with lake.snapshot("events") as snapshot:
        snapshot.list_as("purged", episode_ids)
        yield snapshot
