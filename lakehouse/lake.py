"""A home's tables, and the verified events in them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tracelake.lakehouse.query import Row, Snapshot
from tracelake.lakehouse.schemas import SCHEMAS
from tracelake.lakehouse.table import Table
from tracelake.stream.blobs import Blobs
from tracelake.stream.chain import is_trusted, signed_chain
from tracelake.stream.control_events import ControlPayload
from tracelake.stream.episode_events import Payload
from tracelake.stream.errors import MalformedEvent
from tracelake.stream.event import Event
from tracelake.stream.home import Home
from tracelake.stream.keys import Trust
from tracelake.stream.payloads import MAX_REMEMBERED_CHARS, PAYLOAD_TYPES, read_payload
from tracelake.stream.recent import Recent
from tracelake.stream.recording import Recording

CONTROL_TYPES = [name for (name, _), kind in PAYLOAD_TYPES.items() if issubclass(kind, ControlPayload)]
Stream = list[tuple[int, Event]]
"""A stream's events with their positions, in the lake's order."""
Checked = Recent[str, Event]
"""Intact events, by hash."""
_RECORDINGS_AT_ONCE = 256
_REMEMBERED_EVENTS = 2**15


class Lake:
    def __init__(self, home: Home, *, remembering: bool = False) -> None:
        """`remembering` is for a process that reads the same events again and again.

        It checks each event only once, and reads `events` as it was when it last ingested.
        """
        self.home = home
        self.checked: Checked | None = Recent(_REMEMBERED_EVENTS) if remembering else None
        self._ingested: Table | None = None
        self._own = range(0)
        """The last positions of `events`, as far back as this process added them all."""
        self._type_ends: dict[str, int] = {}

    @property
    def root(self) -> Path:
        return self.home.path / self.home.locations.lake

    def table(self, name: str) -> Table:
        return Table(self.root, name)

    def events(self) -> Table:
        """To read from, never to commit to."""
        return self._ingested or self.table("events")

    def note_ingested(self, events: Table, positions: range, types: Collection[str]) -> None:
        """This process has just added these positions, which hold events of these types only."""
        if self.checked:
            self._ingested = events
            if positions.start != self._own.stop:
                self._own = range(positions.start, positions.start)
            self._own = range(self._own.start, positions.stop)
            self._type_ends |= dict.fromkeys(types, positions.stop)

    def snapshot(self, *names: str) -> Snapshot:
        """Of the named tables as they are stored, or of all tables with their views."""
        if names == ("events",):
            return Snapshot([self.events()])
        # Against the order of commits, so that no row is seen before the rows that it depends on.
        return Snapshot([self.table(name) for name in names or list(SCHEMAS)[::-1]], views=not names)

    def rows(self, table: str, query: str, *parameters: object) -> list[Row]:
        with self.snapshot(table) as snapshot:
            return snapshot.rows(query, *parameters)

    def streams(self, stream_ids: Collection[str]) -> dict[str, Stream]:
        with self.snapshot("events") as snapshot:
            return read_streams(snapshot, stream_ids, self.checked)

    def recordings(self, episode_ids: Collection[str]) -> dict[str, Recording]:
        """Those of the episodes whose chains are whole and trusted now, whatever a derived table says."""
        recordings = {}
        for episode_id, stream in self.streams(episode_ids).items():
            if chain := signed_chain([event for _, event in stream], self.home.trust):
                with suppress(MalformedEvent):
                    recordings[episode_id] = Recording.of(chain, self.home.blobs)
        return recordings

    def trusted(self, types: list[str], positions: range = range(2**62)) -> list[tuple[Event, Payload]]:
        if positions.start in self._own and all(self._type_ends.get(name, 0) <= positions.start for name in types):
            return []
        with self.snapshot("events") as snapshot:
            return list(read_trusted(snapshot, types, positions, self.home.trust, self.home.blobs))

    def control_payloads(self, run_id: str, types: list[str] = CONTROL_TYPES) -> Iterator[ControlPayload]:
        """Unlike `trusted`, it raises for a signed event that cannot be read: a run's record must be whole."""
        query = "SELECT * FROM events WHERE run_id = ? AND type IN ? ORDER BY position"
        with self.snapshot("events") as snapshot:
            for _, event in intact_events(snapshot.stream(query, run_id, types)):
                if is_trusted(event, self.home.trust):
                    payload = read_payload(event, self.home.blobs)
                    assert isinstance(payload, ControlPayload)
                    yield payload

    def query(self, query: str, *parameters: object) -> list[Row]:
        """Over all tables and views."""
        with self.snapshot() as snapshot:
            return snapshot.rows(query, *parameters)

    def each_recording(self, episode_ids: Sequence[str]) -> Iterator[tuple[str, Recording | None]]:
        """A few at a time in memory. None for one that does not verify."""
        for first in range(0, len(episode_ids), _RECORDINGS_AT_ONCE):
            recordings = self.recordings(some := episode_ids[first : first + _RECORDINGS_AT_ONCE])
            yield from ((episode_id, recordings.get(episode_id)) for episode_id in some)

    def matching(self, condition: str, among: Collection[str] | None = None) -> list[str]:
        """The ids of the episodes for which a user's SQL condition holds."""
        with self.snapshot() as snapshot:
            return snapshot.episodes_where(condition, among)


def read_streams(snapshot: Snapshot, stream_ids: Collection[str], checked: Checked | None = None) -> dict[str, Stream]:
    def rows(columns: str, wanted: Collection[str]) -> Iterator[Row]:
        query = f"""SELECT {columns} FROM events WHERE stream_id BETWEEN ? AND ? AND stream_id IN (SELECT unnest(?))
                    ORDER BY position"""
        return snapshot.stream(query, min(wanted), max(wanted), list(wanted)) if wanted else iter(())

    streams: dict[str, Stream] = defaultdict(list)
    unread = set(stream_ids) if checked is None else set()
    for row in rows("stream_id, position, hash", stream_ids) if checked else ():
        if checked and (known := checked.get(row["hash"])) and known.stream_id == row["stream_id"]:
            streams[known.stream_id].append((row["position"], known))
        else:
            unread.add(row["stream_id"])
    for stream_id in unread:
        streams.pop(stream_id, None)
    for position, event in intact_events(rows("*", unread)):
        streams[event.stream_id].append((position, event))
        remember(checked, event)
    return dict(streams)


def remember(checked: Checked | None, event: Event) -> None:
    if checked and len(event.payload) <= MAX_REMEMBERED_CHARS:
        checked.add(event.hash, event)


def read_trusted(
    snapshot: Snapshot, types: list[str], positions: range, trust: Trust, blobs: Blobs
) -> Iterator[tuple[Event, Payload]]:
    query = "SELECT * FROM events WHERE type IN ? AND position >= ? AND position < ? ORDER BY position"
    for _, event in intact_events(snapshot.stream(query, types, positions.start, positions.stop)):
        if is_trusted(event, trust):
            with suppress(MalformedEvent):
                yield event, read_payload(event, blobs)


def intact_events(rows: Iterable[Row]) -> Iterator[tuple[int, Event]]:
    """A row that was changed in the table is left out here, and reported by `audit`."""
    for row in rows:
        try:
            yield row["position"], Event.intact(row)
        except MalformedEvent:
            continue
