"""The numbers that commits carry beside their rows, and how far they say that a table has got."""

from collections.abc import Iterable, Mapping

from tracelake.core.types import derive_seed
from tracelake.lakehouse.schemas import REVISION
from tracelake.lakehouse.table import Table
from tracelake.stream.keys import Trust
from tracelake.stream.log.base import Log, Offsets

POSITION = "tracelake:position"
"""Of `events`, its length. Of a derived table, how many events it has taken in."""
SOURCE = "tracelake:source"
WHOLE_AT = "tracelake:whole-at"
"""The position that a derived table must reach, after it was begun anew, before anyone may read it."""
REBUILDS = "tracelake:rebuilds"
"""Of `events`. Raising it has the derived tables built again."""
ROSTER = "tracelake:roster"
"""Of `events`: the position after the last admission or revocation of a machine."""
PURGE_SEEN, PURGE_ERASED, PURGE_DONE = "tracelake:purge-seen", "tracelake:purge-erased", "tracelake:purge-done"
"""The position after the last purge that has arrived; that `events` shows; and that left no old file behind."""
ALL_TRUSTED = "tracelake:all-trusted"
"""Of `events`. It spares each reader a search for signatures that do not count."""


def stored_offsets(table: Table, log: Log, partitions: Iterable[int]) -> dict[int, int]:
    return {partition: table.mark(f"{log.name}:{partition}") for partition in partitions}


def offset_marks(log: Log, offsets: Offsets) -> dict[str, int]:
    return {f"{log.name}:{partition}": offset for partition, offset in offsets.items()}


def quiet_since(name: str) -> str:
    """A mark of `episodes`: no event from there to its own position changes the named table.

    Most events change few tables, and so the others are spared a commit.
    """
    return f"tracelake:quiet:{name}"


def source_of(events: Table, trust: Trust) -> int:
    return derive_seed(events.id, events.mark(REBUILDS), trust, REVISION)


def trusted_up_to(position: int, trust: Trust) -> int:
    """The value of `ALL_TRUSTED`. It lapses if the keys change, or a writer adds events and leaves it as it is."""
    return derive_seed(position, trust) if position else 0


def is_all_trusted(events: Table, trust: Trust) -> bool:
    """False if that is not known."""
    return events.mark(ALL_TRUSTED) == trusted_up_to(events.mark(POSITION), trust)


def are_whole(tables: Mapping[str, Table], events: Table, trust: Trust) -> bool:
    """Of derived tables, among them `episodes`. They may lag, but none is in the middle of being built."""
    marks = watermarks(tables, source_of(events, trust))
    return not events.mark(POSITION) or all(
        mark is not None and mark >= tables[name].mark(WHOLE_AT) for name, mark in marks.items()
    )


def watermarks(tables: Mapping[str, Table], source: int) -> dict[str, int | None]:
    """None for a table that was derived from other events, other trusted keys or other rules."""
    own = {name: each.mark(POSITION) if each.mark(SOURCE) == source else None for name, each in tables.items()}
    if (reach := own["episodes"]) is None:
        return own
    return {
        name: reach if mark is not None and tables["episodes"].mark(quiet_since(name)) <= mark < reach else mark
        for name, mark in own.items()
    }
