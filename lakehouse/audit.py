"""Checking the log, `events` and the derived tables against each other and against the signatures."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby

import pyarrow as pa

from tracelake.lakehouse import materializer
from tracelake.lakehouse.derivation import REWRITTEN, Derivation, next_range
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.quality import quality_faults
from tracelake.lakehouse.query import Snapshot
from tracelake.lakehouse.schemas import DERIVED, SCHEMAS
from tracelake.lakehouse.stream_audit import StreamAudit
from tracelake.lakehouse.table import Table
from tracelake.stream.errors import LogGap, MalformedEvent
from tracelake.stream.payloads import read_record

_MAX_LISTED = 20
_PLACES = pa.schema({"partition": pa.int64(), "offset": pa.int64(), "hash": pa.string()})


@dataclass
class AuditReport:
    events: int = 0
    episodes: int = 0
    unfinished_episodes: int = 0
    fault_counts: Counter[str] = field(default_factory=Counter)
    faults: list[dict[str, str]] = field(default_factory=list)
    """The first few of each check."""

    def note(self, check: str, faults: Iterator[str]) -> None:
        self.fault_counts[check] += 0
        for fault in faults:
            self.fault_counts[check] += 1
            if self.fault_counts[check] <= _MAX_LISTED:
                self.faults.append({"check": check, "fault": fault})


def audit(lake: Lake) -> AuditReport:
    report = AuditReport()
    try:
        materializer.catch_up(lake)
    except LogGap as error:
        report.note("log", iter([str(error)]))
    tables = {name: lake.table(name) for name in reversed(SCHEMAS)}
    streams = StreamAudit(lake.home)
    with Snapshot(list(tables.values()), private=True) as snapshot:
        report.note("dead_letters", _dead_letters(snapshot))
        report.note("log", _log_faults(lake, tables["events"], snapshot))
        report.note("events", _row_faults(tables["events"], snapshot))
        rows = snapshot.stream("SELECT * FROM events ORDER BY stream_id, position")
        for stream_id, stream in groupby(rows, key=lambda row: row["stream_id"]):
            report.note("chains", (f"{stream_id}: {fault}" for fault in streams.faults(list(stream))))
        report.note("chains", streams.missing_episodes())
        report.note("tables", _derived_faults(lake, tables, snapshot))
    report.note("quality", quality_faults(lake))
    report.events = tables["events"].mark(materializer.POSITION)
    report.episodes, report.unfinished_episodes = len(streams.ended), streams.unfinished
    return report


def _dead_letters(snapshot: Snapshot) -> Iterator[str]:
    for row in snapshot.stream('SELECT log, partition, "offset", error FROM dead_letters ORDER BY ALL'):
        yield f"{row['log']}, partition {row['partition']}, offset {row['offset']}: {row['error']}"


def _log_faults(lake: Lake, events: Table, snapshot: Snapshot) -> Iterator[str]:
    """Where the log still holds a record that the lake has read, the two must agree."""
    log = lake.home.log
    bounds = log.bounds()
    read = materializer.stored_offsets(events, log, bounds)
    snapshot.connection.from_arrow(_PLACES.empty_table()).create("logged")
    for batch in log.scan({partition: held.start for partition, held in bounds.items()}):
        places = []
        for record in (each for each in batch.records if each.offset < read[each.partition]):
            try:
                identity = read_record(record).hash
            except MalformedEvent:
                identity = None
            places.append({"partition": record.partition, "offset": record.offset, "hash": identity})
        snapshot.connection.from_arrow(pa.Table.from_pylist(places, _PLACES)).insert_into("logged")
    query = """
        SELECT partition, "offset", events.hash IS NULL AS lost FROM logged
        LEFT JOIN (FROM events WHERE log = $1) AS events USING (partition, "offset")
        ANTI JOIN (FROM dead_letters WHERE log = $1) USING (partition, "offset")
        WHERE CASE WHEN events.hash IS NOT NULL THEN events.hash IS DISTINCT FROM logged.hash
                   ELSE logged.hash IS NULL OR logged.hash NOT IN (SELECT hash FROM events) END"""
    for row in snapshot.stream(query, log.name):
        cause = "is missing from the lake" if row["lost"] else "was changed or removed after the lake read it"
        yield f"partition {row['partition']}, offset {row['offset']}: the record {cause}"


def _row_faults(events: Table, snapshot: Snapshot) -> Iterator[str]:
    expected = events.mark(materializer.POSITION)
    query = """SELECT count(*) AS stored, count(DISTINCT hash) AS different,
                      count(DISTINCT position) FILTER (position >= 0 AND position < ?) AS placed FROM events"""
    [counts] = snapshot.rows(query, expected)
    if set(counts.values()) != {expected}:
        found = "{stored} rows, {different} hashes and {placed} positions".format_map(counts)
        yield f"{expected} events were committed, but the table has {found}"


def _derived_faults(lake: Lake, tables: dict[str, Table], snapshot: Snapshot) -> Iterator[str]:
    """Derive every table again, and compare digests of the rows."""
    source = materializer.source_of(tables["events"], lake.home.trust)
    marks = {name: materializer.watermark(tables[name], source) or 0 for name in DERIVED}
    derivation = Derivation(snapshot, lake.home.trust, lake.home.blobs)
    connection = snapshot.connection
    connection.execute("CREATE TABLE digests (name TEXT, key TEXT, digest TEXT, sign INT)")

    def tally(name: str, relation: str, sign: int) -> None:
        key = SCHEMAS[name].names[0]
        select = f"SELECT '{name}', {key}, sha256(to_json(each)::TEXT), {sign} FROM {relation} AS each"
        connection.execute(f"INSERT INTO digests {select}")

    start = 0
    while start < max(marks.values()):
        positions = next_range(start, list(marks.values()))
        for name, rows in derivation.tables(positions).items():
            if positions.stop == marks[name] or (positions.stop < marks[name] and name not in REWRITTEN):
                connection.register("derived", rows)
                tally(name, "derived", 1)
        start = positions.stop
    for name in DERIVED:
        tally(name, name, -1)
    query = "SELECT DISTINCT name, key FROM digests GROUP BY name, key, digest HAVING sum(sign) <> 0"
    for row in snapshot.stream(query):
        cure = f"delete {lake.root / row['name']} to rebuild it"
        yield f"{row['name']}: the rows of {row['key']} do not follow from the signed events; {cure}"
