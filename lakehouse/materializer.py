"""Moving the log into the tables exactly once.

Every commit carries the offsets or the watermark that it reaches, and fails if the table has changed since
they were read. So any number of materializers may run, stall or die, and none needs a lock.
"""

import time
from collections.abc import Callable, Collection
from datetime import UTC, datetime

import pyarrow as pa

from tracelake.lakehouse import rows
from tracelake.lakehouse.derivation import REWRITTEN, Derivation, next_range
from tracelake.lakehouse.lake import Lake, remember
from tracelake.lakehouse.query import Row, Snapshot
from tracelake.lakehouse.schemas import DERIVED, SCHEMAS
from tracelake.lakehouse.table import Superseded, Table
from tracelake.stream.errors import MalformedEvent, TracelakeError
from tracelake.stream.keys import Trust
from tracelake.stream.log import Batch, Log, Offsets
from tracelake.stream.models import derive_seed
from tracelake.stream.payloads import read_record

POSITION = "tracelake:position"
_SOURCE = "tracelake:source"
_BATCH_RECORDS = 20_000
_MAX_CONFLICTS = 1000
_PACE_SECONDS = 15


def catch_up(lake: Lake, partitions: Collection[int] | None = None) -> int:
    """Bring all tables up to what the log holds now. Returns the number of events in the lake."""
    # Other Delta clients should find every table, even one that has never had a row.
    lake.table("dead_letters")
    ingest(lake, lake.home.log, partitions)
    return derive(lake)


class Pacer:
    """For a process that writes often. A derivation commits to every table, so it is made only now and then."""

    def __init__(self, lake: Lake) -> None:
        self._lake, self._due = lake, 0.0

    def keep_up(self) -> None:
        if time.monotonic() >= self._due:
            catch_up(self._lake)
            self._due = time.monotonic() + _PACE_SECONDS


def ingest(lake: Lake, log: Log, partitions: Collection[int] | None = None) -> None:
    goal = {partition: end for partition, end in log.ends().items() if partitions is None or partition in partitions}
    _until_done(lambda: _ingest_batch(lake, log, goal))


def derive(lake: Lake) -> int:
    events = lake.table("events")
    end = events.mark(POSITION)
    _until_done(lambda: _derive_range(lake, events, end))
    return end


def stored_offsets(table: Table, log: Log, partitions: Offsets | dict[int, range]) -> dict[int, int]:
    return {partition: table.mark(f"{log.name}:{partition}") for partition in partitions}


def watermark(table: Table, source: int) -> int | None:
    """None if the table was derived from other events, other trusted keys or other rules."""
    return table.mark(POSITION) if table.mark(_SOURCE) == source else None


def source_of(events: Table, trust: Trust) -> int:
    return derive_seed(events.id, trust, rows.REVISION)


def _until_done(step: Callable[[], bool]) -> None:
    conflicts = 0
    while True:
        try:
            if step():
                return
            conflicts = 0
        except Superseded as error:
            if (conflicts := conflicts + 1) > _MAX_CONFLICTS:
                raise TracelakeError(f"no commit to {error} went through: {error.__cause__}") from error


def _ingest_batch(lake: Lake, log: Log, goal: Offsets) -> bool:
    table = lake.table("events")
    start, position = stored_offsets(table, log, goal), table.mark(POSITION)
    lake.note_ingested(table, range(position, position), ())
    if start == goal:
        return True
    batch = log.read(start, _BATCH_RECORDS)
    arrived: dict[str, Row] = {}
    dead: list[Row] = []
    for record in batch.records:
        place = {"log": log.name, "partition": record.partition, "offset": record.offset}
        try:
            remember(lake.checked, event := read_record(record))
            arrived.setdefault(event.hash, vars(event) | place | {"versions": vars(event.versions)})
        except MalformedEvent as error:
            dead.append(place | {"error": str(error), "record": record.value, "time": datetime.now(UTC)})
    if dead:
        _bury(lake.table("dead_letters"), log, dead, batch)
    for resent in _already_stored(table, arrived):
        arrived.pop(resent, None)
    new = [row | {"position": position + index} for index, row in enumerate(arrived.values())]
    if batch.next_offsets != start:
        marks = _offset_marks(log, batch.next_offsets) | {POSITION: position + len(new)}
        table.commit(pa.Table.from_pylist(new, SCHEMAS["events"]), marks)
        # A compaction may have moved the handle on past other writers' commits.
        end = table.mark(POSITION)
        lake.note_ingested(
            table, range(position if end == marks[POSITION] else end, end), {str(row["type"]) for row in new}
        )
    return all(batch.next_offsets[partition] >= end for partition, end in goal.items())


def _bury(table: Table, log: Log, dead: list[Row], batch: Batch) -> None:
    """Dead letters commit first, under offsets of their own, so a crash neither loses nor doubles them."""
    buried = stored_offsets(table, log, batch.next_offsets)
    if new := [row for row in dead if row["offset"] >= buried[row["partition"]]]:
        reached = {partition: max(offset, batch.next_offsets[partition]) for partition, offset in buried.items()}
        table.commit(pa.Table.from_pylist(new, SCHEMAS["dead_letters"]), _offset_marks(log, reached))


def _offset_marks(log: Log, offsets: Offsets) -> dict[str, int]:
    return {f"{log.name}:{partition}": offset for partition, offset in offsets.items()}


def _already_stored(table: Table, arrived: dict[str, Row]) -> list[str]:
    if not arrived:
        return []
    # The time is under the hash, so a second copy has the first one's, and older files can be skipped.
    earliest = min(row["time"] for row in arrived.values())
    with Snapshot([table]) as snapshot:
        snapshot.connection.register("arrived", pa.table({"hash": list(arrived)}))
        query = "SELECT hash FROM events WHERE time >= ? AND hash IN (SELECT hash FROM arrived)"
        return [row["hash"] for row in snapshot.rows(query, earliest)]


def _derive_range(lake: Lake, events: Table, end: int) -> bool:
    source = source_of(events, lake.home.trust)
    tables = [lake.table(name) for name in DERIVED]
    marks = [watermark(table, source) for table in tables]
    start = min(mark or 0 for mark in marks)
    if start >= end:
        return True
    positions = next_range(start, [end, *filter(None, marks)])
    with Snapshot([events]) as snapshot:
        derived = Derivation(snapshot, lake.home.trust, lake.home.blobs, lake.checked).tables(positions)
    for table, mark in zip(tables, marks, strict=True):
        if (mark or 0) == start:
            replace = mark is None or table.name in REWRITTEN
            table.commit(derived[table.name], {POSITION: positions.stop, _SOURCE: source}, replace=replace)
    return positions.stop == end
