"""Reading events back from their table. Each is checked again, so a row that was changed counts for nothing."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import pyarrow as pa

from tracelake.core.errors import LostBlob, MalformedEvent, TracelakeError
from tracelake.core.recent import Recent
from tracelake.lakehouse.query import Row, Snapshot
from tracelake.stream.blobs import Blobs
from tracelake.stream.chain import is_kept_reading, is_trusted, signed_chain
from tracelake.stream.control_events import ControlPayload
from tracelake.stream.episode_events import TRACE_PREFIX, Payload
from tracelake.stream.episode_record import EpisodeRecord
from tracelake.stream.event import Event
from tracelake.stream.home import Home
from tracelake.stream.payloads import PAYLOAD_TYPES, blobs_named, read_payload

CONTROL_TYPES = [name for (name, _), kind in PAYLOAD_TYPES.items() if issubclass(kind, ControlPayload)]
EPISODE_OF = f"if(starts_with(stream_id, '{TRACE_PREFIX}'), split_part(stream_id, '.', 1), stream_id)"
"""`episode_of`, in SQL over `events`."""
Stream = list[tuple[int, Event]]
"""A stream's events, or a trace's spans, with their positions, in the lake's order."""
Assembler = Callable[[str, Sequence[Event], Blobs, bool], EpisodeRecord]
"""Makes an episode of a chain or a trace's spans: with today's readers or, if told to, as a run was given it."""
_REMEMBERED_BYTES, _BYTES_BESIDE_PAYLOAD = 80 * 2**20, 2500


def episode_of(stream_id: str) -> str:
    return stream_id.partition(".")[0] if stream_id.startswith(TRACE_PREFIX) else stream_id


class EventReader:
    """It remembers the last intact events by hash, so that one is not checked again soon after it was ingested."""

    def __init__(self, home: Home, assemble: Assembler, remembered_bytes: int = _REMEMBERED_BYTES) -> None:
        self.home, self.assemble, self._checked = home, assemble, Recent[str, Event](remembered_bytes)

    def remember(self, event: Event) -> Event:
        self._checked.add(event.hash, event, 2 * len(event.payload) + _BYTES_BESIDE_PAYLOAD)
        return event

    def intact(self, rows: Iterable[Row]) -> Iterator[tuple[int, Event]]:
        """A row that was changed in the table is left out here, and reported by `audit`."""
        for row in rows:
            with suppress(MalformedEvent):
                yield row["position"], Event.intact(row, self.home.key)

    def streams(self, snapshot: Snapshot, names: Collection[str]) -> dict[str, Stream]:
        """By episode or stream. One that was purged is left out."""
        if not names:
            return {}
        snapshot.list_as("wanted", names)
        query = f"""SELECT {EPISODE_OF}, position, hash, salt IS NULL FROM events
                    WHERE stream_id BETWEEN ? AND ? AND {EPISODE_OF} IN (FROM wanted) ORDER BY position"""
        places = snapshot.tuples(query, min(names), max(names) + "/")
        purged = {name for name, _, _, erased in places if erased}
        events = {position: self._checked.get(identity) for name, position, identity, _ in places if name not in purged}
        if unread := [position for position, event in events.items() if event is None]:
            snapshot.connection.register("unread", pa.table({"position": unread}))
            query = "SELECT * FROM events WHERE position BETWEEN ? AND ? AND position IN (FROM unread)"
            for position, event in self.intact(snapshot.stream(query, unread[0], unread[-1])):
                events[position] = self.remember(event)
        streams: dict[str, Stream] = defaultdict(list)
        for name, position, _, _ in places:
            if (found := events.get(position)) and episode_of(found.stream_id) == name:
                streams[name].append((position, found))
        return dict(streams)

    def record_of(self, name: str, stream: Stream, used_as: str | None = None) -> tuple[int, EpisodeRecord] | None:
        """The episode, if it is whole and trusted, with the position of whichever of its events arrived last.

        `used_as` is the hash by which a run names it. Raises LostBlob, since that may come back.
        """
        trust, blobs, as_used = self.home.trust, self.home.blobs, used_as is not None
        try:
            if name.startswith(TRACE_PREFIX):
                spans = [(position, event) for position, event in stream if is_trusted(event, trust)]
                return (
                    (spans[-1][0], self.assemble(name, [event for _, event in spans], blobs, as_used))
                    if spans
                    else None
                )
            if chain := signed_chain([event for _, event in stream], trust):
                arrival = {event.hash: position for position, event in reversed(stream)}
                kept = [event for _, event in stream if event.hash == used_as and is_kept_reading(event, trust)]
                return max(arrival[event.hash] for event in chain), self.assemble(name, chain + kept, blobs, as_used)
        except LostBlob:
            raise
        except MalformedEvent:
            # An episode that cannot be read must not hold up the others. `audit` reports it.
            pass
        return None

    def records(
        self,
        snapshot: Snapshot,
        episode_ids: Collection[str],
        as_of: Mapping[str, str] | None = None,
        *,
        read_again: bool = False,
    ) -> dict[str, EpisodeRecord]:
        """Those of the episodes whose chains are whole and trusted now, whatever a derived table says.

        Spans may come late. `as_of` gives a trace as it was when it had the hash that it names. Readers improve, so it
        also gives another agent's episode as a run that names that hash was given it, unless it is to be `read_again`.
        """
        records = {}
        for name, stream in self.streams(snapshot, episode_ids).items():
            if as_of and name.startswith(TRACE_PREFIX):
                ends = (place for place, (_, event) in enumerate(stream, 1) if event.hash == as_of.get(name))
                stream = stream[: next(ends, None)]
            with suppress(LostBlob):
                if found := self.record_of(name, stream, as_of.get(name) if as_of and not read_again else None):
                    records[name] = found[1]
        return records

    def trusted(self, snapshot: Snapshot, types: list[str], positions: range) -> Iterator[tuple[Event, Payload]]:
        query = "SELECT * FROM events WHERE type IN ? AND position >= ? AND position < ? ORDER BY position"
        for _, event in self.intact(snapshot.stream(query, types, positions.start, positions.stop)):
            if is_trusted(event, self.home.trust):
                try:
                    yield event, read_payload(event, self.home.blobs)
                except LostBlob as error:
                    # A worker's key must not be able to stop every reader. `audit` reports it.
                    if not self.home.trust.ever_allowed(event.signer, "controller"):
                        continue
                    # To go on without a decision would be to undo it.
                    raise TracelakeError(f"{event.type} cannot be read: {error}; restore it from a backup") from None
                except MalformedEvent:
                    continue

    def blobs_in(self, rows: Iterable[Row], opened: Collection[str]) -> Iterator[str]:
        """Those that these events name. Only the payloads of the `opened` types are read for more."""
        for _, event in self.intact(rows):
            payload = None
            if event.type in opened:
                with suppress(MalformedEvent):
                    payload = read_payload(event, self.home.blobs)
            yield from blobs_named(event, payload)
