"""Checking the log, `events` and the derived tables against each other and against the signatures."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import pyarrow as pa

from tracelake.core.errors import LogGap, MalformedEvent
from tracelake.lakehouse.audit.quality import quality_faults
from tracelake.lakehouse.audit.streams import StreamAudit
from tracelake.lakehouse.lake import Lake, OfflineLake
from tracelake.lakehouse.materializer.derivation import Derivation
from tracelake.lakehouse.materializer.erasure import erased_hash
from tracelake.lakehouse.query import Row, Snapshot
from tracelake.lakehouse.reading import CONTROL_TYPES, EPISODE_OF, EventReader
from tracelake.lakehouse.schemas import DERIVED, SCHEMAS
from tracelake.lakehouse.table import Table
from tracelake.lakehouse.upkeep.dead_letters import unsettled
from tracelake.lakehouse.watermarks import POSITION, source_of, stored_offsets, watermarks
from tracelake.stream.payloads import read_record

_MAX_LISTED = 20
_MEMORY = "1GB"
_BYTES_AT_ONCE, _BYTES_A_ROW = 48 * 2**20, 2000
_PLACES = pa.schema({"partition": pa.int64(), "offset": pa.int64(), "hash": pa.string(), "erased": pa.bool_()})
# They follow from no event, and change with the installed price table.
_WITHOUT_LIST_PRICES = "if(cost_basis = 'source', cost, NULL) AS cost, nullif(cost_basis, 'list') AS cost_basis"


@dataclass
class AuditReport:
    events: int = 0
    episodes: int = 0
    unfinished_episodes: int = 0
    revoked_events: int = 0
    """Those that a key signed after its revocation. They count for nothing."""
    fault_counts: Counter[str] = field(default_factory=Counter)
    faults: list[dict[str, str]] = field(default_factory=list)
    """The first few of each check."""
    data_docs: Path | None = None

    @property
    def passed(self) -> bool:
        return not self.fault_counts.total()

    def note(self, check: str, faults: Iterator[str]) -> None:
        self.fault_counts[check] += 0
        for fault in faults:
            self.fault_counts[check] += 1
            if self.fault_counts[check] <= _MAX_LISTED:
                self.faults.append({"check": check, "fault": fault})


def audit(lake: Lake, page: Path | None = None) -> AuditReport:
    """The quality suites' results are written to `page`."""
    report = AuditReport(data_docs=page)
    try:
        lake.refresh()
    except LogGap as error:
        report.note("log", iter([str(error)]))
        lake = OfflineLake(lake.home, lake.reader.assemble)
    tables = {name: lake.table(name) for name in reversed(SCHEMAS)}
    streams = StreamAudit(lake)
    letters = ("{log}, partition {partition}, offset {offset}: {error}".format_map(row) for row in unsettled(lake))
    report.note("dead_letters", letters)
    with Snapshot(list(tables.values()), memory=_MEMORY) as snapshot:
        report.note("log", _log_faults(lake, tables["events"], snapshot))
        report.note("events", _row_faults(tables["events"], snapshot))
        for stream_id, stream in _streams(tables["events"], snapshot):
            report.note("chains", (f"{stream_id}: {fault}" for fault in streams.faults(list(stream))))
        report.note("chains", streams.missing_episodes())
        report.note("tables", _derived_faults(lake, tables, snapshot))
    report.note("quality", quality_faults(lake, page=page))
    report.events = tables["events"].mark(POSITION)
    report.episodes, report.unfinished_episodes = streams.ended, streams.unfinished
    report.revoked_events = streams.revoked
    return report


def _streams(events: Table, snapshot: Snapshot) -> Iterator[tuple[str, Iterator[Row]]]:
    """Control streams first, and a trace's spans together. Sorting whole rows would take memory for all of them."""
    name = f"coalesce({EPISODE_OF}, '')"
    query = f"""SELECT {name} AS name, min(position) AS first, max(position) AS last,
                    sum(coalesce(strlen(payload), 0) + {_BYTES_A_ROW})::BIGINT AS bytes,
                    bool_or(type IN ?) AS is_control
                FROM events GROUP BY name ORDER BY is_control DESC, first"""
    extents, seen = snapshot.stream(query, CONTROL_TYPES), 0

    def batch_of(extent: Row) -> tuple[bool, int]:
        nonlocal seen
        return extent["is_control"], (seen := seen + extent["bytes"]) // _BYTES_AT_ONCE

    for _, members in groupby(extents, batch_of):
        if not (batch := [each for each in members if each["first"] is not None]):
            continue
        with Snapshot([events]) as reader:
            reader.list_as("names", [each["name"] for each in batch])
            query = f"FROM events WHERE position BETWEEN ? AND ? AND {name} IN (FROM names)"
            rows = reader.rows(query, batch[0]["first"], max(each["last"] for each in batch))
        rows.sort(key=lambda row: (row["stream_id"] or "", row["position"]))
        yield from groupby(rows, key=itemgetter("stream_id"))


def _log_faults(lake: Lake, events: Table, snapshot: Snapshot) -> Iterator[str]:
    """Where the log still holds a record that the lake has read, the two must agree."""
    log = lake.home.log
    read = stored_offsets(events, log, starts := log.starts())
    # Temporary, since the database may serve another snapshot later.
    snapshot.connection.register("arrived", _PLACES.empty_table())
    snapshot.connection.execute("CREATE TEMP TABLE logged AS FROM arrived")
    for batch in log.scan(starts):
        places = []
        for record in (each for each in batch.records if each.offset < read[each.partition]):
            try:
                identity, erased = read_record(record.value, lake.home.key).hash, None
            except MalformedEvent:
                identity, erased = "", erased_hash(record.value)
            place = {"partition": record.partition, "offset": record.offset}
            places.append(place | {"hash": erased or identity, "erased": bool(erased)})
        snapshot.connection.register("arrived", pa.Table.from_pylist(places, _PLACES))
        snapshot.connection.execute("INSERT INTO logged FROM arrived")
    query = """
        SELECT logged.partition, logged."offset", here.hash IS NULL AS lost FROM logged
        ANTI JOIN (FROM dead_letters WHERE log = $1) USING (partition, "offset")
        LEFT JOIN (FROM events WHERE log = $1) AS here USING (partition, "offset")
        LEFT JOIN events AS same ON same.hash = logged.hash
        WHERE here.hash <> logged.hash OR same.hash IS NULL OR (erased AND same.salt IS NOT NULL)"""
    for row in snapshot.stream(query, log.name):
        cause = "is missing from the lake" if row["lost"] else "was changed or removed after the lake read it"
        yield f"partition {row['partition']}, offset {row['offset']}: the record {cause}"


def _row_faults(events: Table, snapshot: Snapshot) -> Iterator[str]:
    expected = events.mark(POSITION)
    query = """SELECT count(*) AS stored, count(DISTINCT hash) AS different,
                      count(DISTINCT position) FILTER (position >= 0 AND position < ?) AS placed FROM events"""
    [counts] = snapshot.rows(query, expected)
    if set(counts.values()) != {expected}:
        found = "{stored} rows, {different} hashes and {placed} positions".format_map(counts)
        yield f"{expected} events were committed, but the table has {found}"


def _derived_faults(lake: Lake, tables: dict[str, Table], snapshot: Snapshot) -> Iterator[str]:
    """Derive every table again, and compare digests of the rows."""
    source = source_of(tables["events"], lake.home.trust)
    marks = {name: mark or 0 for name, mark in watermarks({name: tables[name] for name in DERIVED}, source).items()}
    derivation = Derivation(snapshot, EventReader(lake.home, lake.reader.assemble, remembered_bytes=0))
    snapshot.execute("CREATE TEMP TABLE digests (name TEXT, key TEXT, digest TEXT, sign INT)")

    def tally(name: str, relation: str, sign: int) -> None:
        key = SCHEMAS[name].names[0]
        rows = f"(SELECT * REPLACE ({_WITHOUT_LIST_PRICES}) FROM {relation})" if name == "turns" else relation
        select = f"SELECT '{name}', {key}, sha256(to_json(each)::TEXT), {sign} FROM {rows} AS each"
        snapshot.execute(f"INSERT INTO digests {select}")

    start = 0
    while start < max(marks.values()):
        positions = derivation.next_range(start, list(marks.values()))
        for name, change in derivation.changes(positions).items():
            if positions.stop <= marks[name]:
                if change.is_whole or change.revised:
                    replaced = "DELETE FROM digests WHERE name = ? AND (? OR key IN (SELECT unnest(?::TEXT[])))"
                    snapshot.execute(replaced, name, change.is_whole, list(change.revised))
                snapshot.connection.register("derived", change.rows)
                tally(name, "derived", 1)
        start = positions.stop
    for name in DERIVED:
        tally(name, name, -1)
    query = "SELECT DISTINCT name, key FROM digests GROUP BY name, key, digest HAVING sum(sign) <> 0"
    for row in snapshot.stream(query):
        cure = f"delete {tables[row['name']].storage.uri} to rebuild it"
        yield f"{row['name']}: the rows of {row['key']} do not follow from the signed events; {cure}"
