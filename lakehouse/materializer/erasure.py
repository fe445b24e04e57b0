"""Carrying out the purges that `events` holds. Each step can be repeated, so whoever comes next finishes the job."""

import json
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial

import pyarrow as pa

from tracelake.core.errors import MalformedEvent
from tracelake.core.leases import Lease
from tracelake.lakehouse.query import Snapshot
from tracelake.lakehouse.reading import EPISODE_OF, episode_of
from tracelake.lakehouse.schemas import SCHEMAS
from tracelake.lakehouse.table import WRITER, until_done
from tracelake.lakehouse.tables import Tables
from tracelake.lakehouse.upkeep.vacuum import vacuum
from tracelake.lakehouse.watermarks import PURGE_DONE, PURGE_ERASED, PURGE_SEEN, stored_offsets
from tracelake.stream.control_events import EpisodesPurged
from tracelake.stream.episode_events import VerifierReported
from tracelake.stream.event import Event, stream_of
from tracelake.stream.log.base import Record

MAINTENANCE_LOCK = "maintenance.lock"
_TOMBSTONE = re.compile(rb'\{"erased":"([0-9a-f]{64})"\}')


def purged_episodes(tables: Tables) -> set[str]:
    purges = (each for _, each in tables.stored_events([EpisodesPurged.type]) if isinstance(each, EpisodesPurged))
    return {episode_id for purge in purges for episode_id in purge.episode_ids}


def erased_hash(record: bytes) -> str | None:
    """Of the event that stood in the embedded log where this record does now."""
    found = _TOMBSTONE.fullmatch(record)
    return found[1].decode() if found else None


@contextmanager
def purges_carried_out(tables: Tables) -> Iterator[None]:
    """Around a derivation, which takes the purged rows out of its tables once `events` has lost them."""
    if not _pending(tables):
        yield
        return
    with tables.home.leases.holding(MAINTENANCE_LOCK) as lease:
        if (seen := _pending(tables)) > tables.table("events").mark(PURGE_ERASED):
            _erase(tables, lease, purged_episodes(tables))
            _set_mark(tables, PURGE_ERASED, seen)
        yield
        if seen:
            for name in SCHEMAS:
                vacuum(
                    partial(tables.table, name), lease, tables.home.settings.maintenance.table_hours, everything=True
                )
            lease.confirm()
            _set_mark(tables, PURGE_DONE, seen)


def blobs_of(tables: Tables, episode_ids: set[str]) -> tuple[set[str], set[str]]:
    """Those that only these episodes name, and those that other events name too."""
    with _with_purged(tables, episode_ids) as snapshot:
        may_name = f"""(type = '{VerifierReported.type}' OR starts_with(payload, '{{"$blob"'))"""
        query = f"SELECT * FROM events WHERE {may_name} AND ({EPISODE_OF} IN (FROM purged)) = ?"
        theirs = set(tables.reader.blobs_in(snapshot.stream(query, True), [VerifierReported.type]))
        snapshot.list_as("theirs", theirs)
        # A payload that is a blob may name others, so all of those are opened.
        query += """ AND (starts_with(payload, '{"$blob"') AND type = ?
                     OR regexp_extract(payload, '"(?:final_state|[$]blob)":"([0-9a-f]{64})"', 1) IN (FROM theirs))"""
        others = tables.reader.blobs_in(snapshot.stream(query, False, VerifierReported.type), [VerifierReported.type])
        shared = theirs.intersection(others) if theirs else set()
    return theirs - shared, shared


def _pending(tables: Tables) -> int:
    events = tables.table("events")
    return seen if (seen := events.mark(PURGE_SEEN)) > events.mark(PURGE_DONE) else 0


def _erase(tables: Tables, lease: Lease, episode_ids: set[str]) -> None:
    """`events` comes last, since only its payloads say which blobs must go."""
    theirs = blobs_of(tables, episode_ids)[0]
    lease.confirm()
    for digest in theirs:
        lease.check()
        tables.home.blobs.remove(digest)
    _erase_in_log(tables, episode_ids)
    with tables.stored("dead_letters") as snapshot:
        letters = [row for row in snapshot.stream("FROM dead_letters") if _belongs(row["record"], episode_ids)]
    places = pa.Table.from_pylist(letters, SCHEMAS["dead_letters"]).select(["log", "partition", "offset"])
    _blank(tables, "dead_letters", places, ["record"])
    with _with_purged(tables, episode_ids) as snapshot:
        query = f"SELECT DISTINCT stream_id FROM events WHERE salt IS NOT NULL AND {EPISODE_OF} IN (FROM purged)"
        streams = snapshot.arrow(query)
    _blank(tables, "events", streams, ["payload", "salt"])


def _erase_in_log(tables: Tables, episode_ids: set[str]) -> None:
    """A home that has gone over to Kafka may still have the file."""
    if log := tables.home.embedded_log():
        with closing(log), _with_purged(tables, episode_ids) as snapshot:
            held = log.starts()[0], stored_offsets(tables.table("events"), log, [0])[0]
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


def _blank(tables: Tables, name: str, keys: pa.Table, columns: list[str]) -> None:
    def merge() -> bool:
        same = " AND ".join(f't."{key}" = s."{key}"' for key in keys.column_names)
        with (table := tables.table(name)).guarded():
            merger = table.handle().merge(keys, same, "s", "t", writer_properties=WRITER, streamed_exec=False)
            merger.when_matched_update(dict.fromkeys(columns, "NULL")).execute()
        return True

    if keys.num_rows:
        until_done(merge)


def _set_mark(tables: Tables, name: str, value: int) -> None:
    def commit() -> bool:
        # One who has lost the lease must not set it back.
        if (events := tables.table("events")).mark(name) < value:
            events.commit(SCHEMAS["events"].empty_table(), {name: value})
        return True

    until_done(commit)


@contextmanager
def _with_purged(tables: Tables, episode_ids: set[str]) -> Iterator[Snapshot]:
    with tables.stored("events") as snapshot:
        snapshot.list_as("purged", episode_ids)
        yield snapshot
