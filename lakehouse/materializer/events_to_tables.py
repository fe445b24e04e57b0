"""Bringing every table up to date. As with `events`, a derived table's commit carries how far it reaches."""

from collections.abc import Collection
from contextlib import suppress
from functools import partial

from tracelake.lakehouse.materializer import erasure
from tracelake.lakehouse.materializer.derivation import Change, Derivation
from tracelake.lakehouse.materializer.log_to_events import ingest_batch
from tracelake.lakehouse.query import Snapshot
from tracelake.lakehouse.schemas import DERIVED, SCHEMAS
from tracelake.lakehouse.table import Superseded, until_done
from tracelake.lakehouse.tables import Tables
from tracelake.lakehouse.watermarks import POSITION, REBUILDS, SOURCE, WHOLE_AT, quiet_since, source_of, watermarks


def materialize(tables: Tables, partitions: Collection[int] | None = None) -> None:
    """Bring all tables up to what the log holds now."""
    # Other Delta clients should find every table, even one that has never had a row.
    tables.table("dead_letters")
    log = tables.home.log
    goal = {part: end for part, end in log.ends().items() if partitions is None or part in partitions}

    def next_batch() -> bool:
        # Derived while its events are still in memory.
        done = ingest_batch(tables, log, goal)
        derive(tables)
        return done

    until_done(next_batch)


def derive(tables: Tables) -> None:
    end = tables.length
    tables.open_derived()
    with erasure.purges_carried_out(tables):
        _rebuild_if_a_blob_is_back(tables)
        until_done(partial(_derive_range, tables, end))


def _rebuild_if_a_blob_is_back(tables: Tables) -> None:
    lost, events = tables.table("lost_blobs"), tables.table("events")
    if lost.files() and lost.mark(SOURCE) == source_of(events, tables.home.trust):
        with Snapshot([lost]) as snapshot:
            digests = snapshot.tuples("SELECT DISTINCT blob FROM lost_blobs")
        if any(tables.home.blobs.is_intact(digest) for (digest,) in digests):
            with suppress(Superseded):
                events.commit(SCHEMAS["events"].empty_table(), {REBUILDS: events.mark(REBUILDS) + 1})


def _derive_range(tables: Tables, end: int) -> bool:
    derived = {name: tables.table(name) for name in DERIVED}
    # After the others, or a purge could come between, and they would be built again from the erased content.
    events = tables.table("events")
    marks = watermarks(derived, source := source_of(events, tables.home.trust))
    start, end = min(mark or 0 for mark in marks.values()), min(end, events.mark(POSITION))
    if start >= end:
        return True
    with Snapshot([events]) as snapshot:
        derivation = Derivation(snapshot, tables.reader)
        positions = derivation.next_range(start, [end, *filter(None, marks.values())])
        changes = derivation.changes(positions)
    vouched_for = (marks["episodes"] or 0) == start
    for name, table in derived.items():
        is_new, reached = marks[name] is None, {POSITION: positions.stop, SOURCE: source}
        reached |= {WHOLE_AT: end} if is_new else {}
        if name == "episodes":
            reached |= {quiet_since(each): positions.stop for each in changes}
            reached |= {quiet_since(each): 0 for each in DERIVED if is_new and each not in changes}
        if (marks[name] or 0) == start and (name in changes or name == "episodes" or is_new or not vouched_for):
            change = changes.get(name) or Change(SCHEMAS[name].empty_table())
            table.commit(change.rows, reached, replace=is_new or change.is_whole, revised=change.revised)
    return positions.stop == end
