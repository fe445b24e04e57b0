"""A home's tables, and the verified events in them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

from tracelake.core.errors import LostBlob
from tracelake.lakehouse.query import Row, Snapshot
from tracelake.lakehouse.reading import (
    CONTROL_TYPES,
    Stream,
    intact_events,
    new_memory,
    read_streams,
    read_trusted,
    record_of,
)
from tracelake.lakehouse.schemas import DERIVED, SCHEMAS
from tracelake.lakehouse.table import Table
from tracelake.lakehouse.watermarks import are_whole
from tracelake.stream.chain import is_trusted
from tracelake.stream.control_events import ControlPayload
from tracelake.stream.episode_events import TRACE_PREFIX, Payload
from tracelake.stream.episode_record import EpisodeRecord
from tracelake.stream.event import Event
from tracelake.stream.home import Home
from tracelake.stream.payloads import read_payload

_RECORDINGS_AT_ONCE = 256
_Kind = TypeVar("_Kind", bound=Payload)


class Lake:
    def __init__(self, home: Home, *, remembering: bool = False) -> None:
        """`remembering` is for a process that reads the same events again and again. It checks each only once."""
        self.home = home
        self.checked = new_memory() if remembering else None
        self.finish_building: Callable[[], None] = self._build
        """What a reader does on finding the derived tables half built. It may wait, or raise."""
        self._opened: dict[tuple[str, str], Table] = {}
        self._own = range(0)
        """The last positions of `events` that this process added, as far back as it added them all."""
        self._type_ends: dict[str, int] = {}

    def table(self, name: str) -> Table:
        """Its newest version."""
        table = self._opened.get(key := (self.home.tables.uri, name))
        while table and table.successor:
            table = table.successor
        self._opened[key] = table = table if table and table.is_current() else Table(self.home.tables, name)
        return table

    def note_ingested(self, positions: range, types: Collection[str]) -> None:
        """This process has just added these positions, which hold events of these types only."""
        self._type_ends |= dict.fromkeys(types, positions.stop)
        self._own = range(self._own.start, positions.stop) if positions.start == self._own.stop else positions

    def snapshot(self, *names: str, memory: str | None = None) -> Snapshot:
        """Of the named tables as they are stored, or of all tables with their views, for anyone's SQL."""
        if names:
            return Snapshot(self._whole(names), memory=memory)
        return Snapshot(self._all_tables(), views=True, confined=True, memory=memory)

    def rows(self, table: str, query: str, *parameters: object) -> list[Row]:
        with self.snapshot(table) as snapshot:
            return snapshot.rows(query, *parameters)

    def query(self, query: str, *parameters: object) -> list[Row]:
        """One of our own, over all tables and views."""
        with Snapshot(self._all_tables(), views=True) as snapshot:
            return snapshot.rows(query, *parameters)

    def matching(self, condition: str, among: Collection[str] | None = None) -> list[str]:
        """The ids of the episodes for which a user's SQL condition holds."""
        with self.snapshot() as snapshot:
            return snapshot.episodes_where(condition, among)

    def streams(self, names: Collection[str]) -> dict[str, Stream]:
        with self.snapshot("events") as snapshot:
            return read_streams(snapshot, names, self.checked)

    def records(self, episode_ids: Collection[str], as_of: Mapping[str, str] | None = None) -> dict[str, EpisodeRecord]:
        """Those of the episodes whose chains are whole and trusted now, whatever a derived table says.

        Spans may come late. `as_of` gives a trace as it was when it had the hash that it names.
        """
        records = {}
        for name, stream in self.streams(episode_ids).items():
            if as_of and name.startswith(TRACE_PREFIX):
                ends = (place for place, (_, event) in enumerate(stream, 1) if event.hash == as_of.get(name))
                stream = stream[: next(ends, None)]
            with suppress(LostBlob):
                if found := record_of(name, stream, self.home.trust, self.home.blobs):
                    records[name] = found[1]
        return records

    def each_record(self, episode_ids: Sequence[str]) -> Iterator[tuple[str, EpisodeRecord | None]]:
        """A few at a time in memory. None for one that does not verify."""
        for first in range(0, len(episode_ids), _RECORDINGS_AT_ONCE):
            records = self.records(some := episode_ids[first : first + _RECORDINGS_AT_ONCE])
            yield from ((episode_id, records.get(episode_id)) for episode_id in some)

    def trusted(self, types: list[str], positions: range = range(2**62)) -> list[tuple[Event, Payload]]:
        is_own = self._own.start <= positions.start and positions.stop <= self._own.stop
        if is_own and all(self._type_ends.get(name, 0) <= positions.start for name in types):
            return []
        with self.snapshot("events") as snapshot:
            return list(read_trusted(snapshot, types, positions, self.home.trust, self.home.blobs))

    def trusted_payloads(self, kind: type[_Kind]) -> list[_Kind]:
        return [each for _, each in self.trusted([kind.type]) if isinstance(each, kind)]

    def control_payloads(self, run_id: str, types: list[str] = CONTROL_TYPES) -> Iterator[ControlPayload]:
        """Unlike `trusted`, it raises for a signed event that cannot be read: a run's record must be whole."""
        query = "SELECT * FROM events WHERE run_id = ? AND type IN ? ORDER BY position"
        with self.snapshot("events") as snapshot:
            for _, event in intact_events(snapshot.stream(query, run_id, types)):
                if is_trusted(event, self.home.trust):
                    payload = read_payload(event, self.home.blobs)
                    assert isinstance(payload, ControlPayload)
                    yield payload

    def _all_tables(self) -> list[Table]:
        """Against the order of commits, so that no row is seen before the rows that it depends on."""
        return self._whole([*reversed(SCHEMAS)])

    def _whole(self, names: Sequence[str]) -> list[Table]:
        wanted = [name for name in names if name in DERIVED]
        wanted = ["episodes", *wanted] if wanted else []
        while True:
            derived = {name: self.table(name) for name in dict.fromkeys(wanted)}
            if not derived or are_whole(derived, self.table("events"), self.home.trust):
                return [derived.get(name) or self.table(name) for name in names]
            # Another process may be building them for keys that this one has not heard of.
            self.home.reload_trust()
            self.finish_building()

    def _build(self) -> None:
        from tracelake.lakehouse.materializer.events_to_tables import derive

        derive(self)
