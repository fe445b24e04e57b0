"""A home's tables as they are stored, however far behind the log. Readers use `Lake`, which keeps them fresh."""

from concurrent.futures import ThreadPoolExecutor

from tracelake.lakehouse.query import Snapshot
from tracelake.lakehouse.reading import Assembler, EventReader
from tracelake.lakehouse.schemas import DERIVED
from tracelake.lakehouse.table import Table
from tracelake.lakehouse.watermarks import POSITION, ROSTER, SOURCE
from tracelake.stream.episode_events import Payload
from tracelake.stream.event import Event
from tracelake.stream.home import Home
from tracelake.stream.roster import ROSTER_TYPES

_OPENED_AT_ONCE = 8


class Tables:
    def __init__(self, home: Home, assemble: Assembler) -> None:
        self.home, self.reader = home, EventReader(home, assemble)
        self._opened: dict[tuple[str, str], Table] = {}
        self._roster_read: dict[str, int] = {}

    def table(self, name: str) -> Table:
        """Its newest version."""
        table = self._opened.get(key := (self.home.tables.uri, name))
        while table and table.successor:
            table = table.successor
        self._opened[key] = table = table if table and table.is_current() else Table(self.home.tables, name)
        if name == "events":
            self._read_roster(table)
        return table

    def open_derived(self) -> None:
        """Side by side, which only saves time: deltalake spends most of an opening waiting for its own threads."""
        if names := [name for name in DERIVED if (self.home.tables.uri, name) not in self._opened]:
            with ThreadPoolExecutor(_OPENED_AT_ONCE) as threads:
                list(threads.map(lambda name: [*map(self.table(name).mark, (SOURCE, POSITION))], names))

    def _read_roster(self, events: Table) -> None:
        """Whoever reads a version of `events` knows of every admission and revocation in it."""
        if (stop := events.mark(ROSTER)) > (start := self._roster_read.get(events.id, 0)):
            query = "SELECT * FROM events WHERE type IN ? AND position >= ? AND position < ?"
            with Snapshot([events]) as snapshot:
                for _, event in self.reader.intact(snapshot.stream(query, [*ROSTER_TYPES], start, stop)):
                    self.home.roster.learn(event)
            self._roster_read[events.id] = stop

    @property
    def length(self) -> int:
        """How many events have been ingested."""
        return self.table("events").mark(POSITION)

    def stored(self, name: str) -> Snapshot:
        return Snapshot([self.table(name)])

    def stored_events(self, types: list[str], positions: range = range(2**62)) -> list[tuple[Event, Payload]]:
        """The trusted ones."""
        with self.stored("events") as snapshot:
            return list(self.reader.trusted(snapshot, types, positions))
