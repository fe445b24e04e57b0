"""Moving the log into `events` and `dead_letters`, exactly once.

Every commit carries the offsets that it reaches, and fails if the table has changed since they were read. So any
number of processes may ingest, stall or die, and none needs a lock.
"""

from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from operator import itemgetter

import pyarrow as pa

from tracelake.core.errors import LogGap, MalformedEvent
from tracelake.lakehouse.materializer.roster_changes import roster_marks
from tracelake.lakehouse.query import Row, Snapshot
from tracelake.lakehouse.schemas import SCHEMAS
from tracelake.lakehouse.table import Table, until_done
from tracelake.lakehouse.tables import Tables
from tracelake.lakehouse.watermarks import (
    ALL_TRUSTED,
    POSITION,
    PURGE_SEEN,
    is_all_trusted,
    offset_marks,
    stored_offsets,
    trusted_up_to,
)
from tracelake.stream.chain import is_trusted
from tracelake.stream.control_events import EpisodesPurged
from tracelake.stream.event import Event
from tracelake.stream.log.base import Log, Offsets, Record
from tracelake.stream.payloads import SIGNED_BY, read_record

BATCH_RECORDS, _FEWEST_RECORDS = 16_000, 256


def ingest(tables: Tables) -> None:
    log = tables.home.log
    until_done(partial(ingest_batch, tables, log, log.ends()))


def ingest_batch(tables: Tables, log: Log, goal: Offsets) -> bool:
    """Returns whether the goal is reached."""
    table = tables.table("events")
    start = stored_offsets(table, log, goal)
    if start == goal or _is_past(start, goal, log):
        return True
    try:
        batch = log.read(start, BATCH_RECORDS)
    except LogGap as error:
        if not table.is_current():
            return False
        way_on = "The records between are lost to the tables; `tracelake materialize --skip-gap` accepts that"
        raise LogGap(f"{error}. {way_on}") from None
    arrived: list[tuple[Event, Record]] = []
    dead: list[Row] = []
    for record in batch.records:
        try:
            event = tables.reader.remember(read_record(record.value, tables.home.key))
        except MalformedEvent as error:
            dead.append(_dead_letter(log, record, str(error)))
        else:
            arrived.append((event, record))
    if dead:
        _bury(tables.table("dead_letters"), log, dead, batch.next_offsets)
    reached = _store(tables, table, log, arrived, start, batch.next_offsets)
    return all(reached[partition] >= end for partition, end in goal.items())


def _store(
    tables: Tables, table: Table, log: Log, arrived: Sequence[tuple[Event, Record]], start: Offsets, stop: Offsets
) -> Offsets:
    """Commit what nobody else stores meanwhile, and return the offsets reached.

    If it read all again after a conflict, a process that is behind would lose every race to one that has other
    partitions and little to do. So it keeps its batch, and commits less of it at once.
    """
    size, reached, first = len(arrived), start, [table]

    def next_part() -> bool:
        nonlocal size, reached
        newest = first.pop() if first else tables.table("events")
        stored = stored_offsets(newest, log, start)
        # The table was made anew.
        if any(stored[partition] < offset for partition, offset in start.items()):
            reached = stored
            return True
        left = [(event, record) for event, record in arrived if record.offset >= stored[record.partition]]
        part, rest = left[:size], left[size:]
        ends = {partition: max(offset, stored[partition]) for partition, offset in stop.items()}
        ends |= {record.partition: record.offset for _, record in reversed(rest)}
        size = max(len(part) // 2, _FEWEST_RECORDS)
        if ends != stored:
            _commit(tables, newest, log, part, ends)
        size, reached = 4 * size, ends
        return not rest

    until_done(next_part)
    return reached


def _commit(tables: Tables, table: Table, log: Log, arrived: Sequence[tuple[Event, Record]], ends: Offsets) -> None:
    """Only here are second copies dropped, as offsets may pass one only if its event is stored by then."""
    firsts: dict[str, tuple[Event, Record]] = {}
    for event, record in arrived:
        firsts.setdefault(event.hash, (event, record))
    for resent in stored_among(table, [event for event, _ in firsts.values()]):
        firsts.pop(resent["hash"], None)
    new, position = [*firsts.values()], table.mark(POSITION)
    marks = offset_marks(log, ends) | {POSITION: position + len(new)}
    marks |= roster_marks(tables.home, table, (event for event, _ in new), marks[POSITION])
    trust = tables.home.trust
    if any(event.type == EpisodesPurged.type and is_trusted(event, trust) for event, _ in new):
        marks[PURGE_SEEN] = marks[POSITION]
    signed = {(event.signer, SIGNED_BY.get(event.type)) for event, _ in new if event.signer}
    if is_all_trusted(table, trust) and all(trust.ever_allowed(signer, role) for signer, role in signed if role):
        marks[ALL_TRUSTED] = trusted_up_to(marks[POSITION], trust)
    table.commit(_event_rows(new, log, position), marks)


def _is_past(start: Offsets, goal: Offsets, log: Log) -> bool:
    """Others got there first. To go on would be a race that a slower process loses again and again."""
    if any(start[partition] < end for partition, end in goal.items()):
        return False
    # Otherwise the log has lost its end, which reading it reports.
    ends = log.ends()
    return all(offset <= ends[partition] for partition, offset in start.items())


def skip_gap(tables: Tables) -> list[str]:
    """Go on from what the log still holds. Each gap becomes a dead letter, so that it stays on record."""
    table, bounds = tables.table("events"), (log := tables.home.log).bounds()
    start = stored_offsets(table, log, bounds)
    if cut := [partition for partition, held in bounds.items() if start[partition] > held.stop]:
        cure = "so its offsets would be used twice; give the home a new log or topic"
        raise LogGap(f"partition {cut[0]} of the log has lost its end, {cure}")
    reached = {partition: held.start for partition, held in bounds.items() if start[partition] < held.start}
    dead = [
        _dead_letter(log, Record(each, start[each], b""), f"the log lost offsets {start[each]} to {offset - 1} unread")
        for each, offset in reached.items()
    ]

    def commit() -> bool:
        _bury(tables.table("dead_letters"), log, dead, reached)
        if stored_offsets(events := tables.table("events"), log, reached).items() <= start.items():
            events.commit(SCHEMAS["events"].empty_table(), offset_marks(log, reached))
        return True

    if dead:
        until_done(commit)
    return [f"partition {row['partition']}: {row['error']}" for row in dead]


def _event_rows(new: Sequence[tuple[Event, Record]], log: Log, position: int) -> pa.Table:
    schema, fields = SCHEMAS["events"], [vars(event) for event, _ in new]
    columns: dict[str, object] = {name: [*map(itemgetter(name), fields)] for name in Event.model_fields}
    # Events that were read with equal versions share one object.
    versions = {id(event.versions): event.versions for event, _ in new}
    places = {key: place for place, key in enumerate(versions)}
    different = pa.array([vars(each) for each in versions.values()], schema.field("versions").type)
    columns |= {
        "versions": different.take(pa.array([places[id(event.versions)] for event, _ in new], pa.int64())),
        "log": pa.repeat(log.name, len(new)),
        "partition": [record.partition for _, record in new],
        "offset": [record.offset for _, record in new],
        "position": range(position, position + len(new)),
    }
    return pa.Table.from_pydict(columns, schema)


def _dead_letter(log: Log, record: Record, error: str) -> Row:
    place = {"log": log.name, "partition": record.partition, "offset": record.offset}
    return place | {"error": error, "record": record.value, "time": datetime.now(UTC)}


def _bury(table: Table, log: Log, dead: list[Row], offsets: Offsets) -> None:
    """Dead letters commit first, under offsets of their own, so a crash neither loses nor doubles them."""
    buried = stored_offsets(table, log, offsets)
    if new := [row for row in dead if row["offset"] >= buried[row["partition"]]]:
        reached = {partition: max(offset, offsets[partition]) for partition, offset in buried.items()}
        table.commit(pa.Table.from_pylist(new, SCHEMAS["dead_letters"]), offset_marks(log, reached))


def stored_among(table: Table, events: Sequence[Event]) -> list[Row]:
    """The hash and the place in the log of each that `events` holds."""
    if not events:
        return []
    # The time is under the hash, so a second copy has the first one's, and most files can be skipped.
    times = [event.time for event in events]
    with Snapshot([table]) as snapshot:
        snapshot.list_as("arrived", [event.hash for event in events])
        query = (
            'SELECT hash, log, partition, "offset" FROM events WHERE time BETWEEN ? AND ? AND hash IN (FROM arrived)'
        )
        return snapshot.rows(query, min(times), max(times))
