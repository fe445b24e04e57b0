"""Reading events back from their table. Each is checked again, so a row that was changed counts for nothing."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

import pyarrow as pa

from tracelake.core.errors import LostBlob, MalformedEvent, TracelakeError
from tracelake.core.recent import Recent
from tracelake.ingest.otel.to_episode import assemble
from tracelake.lakehouse.query import Row, Snapshot
from tracelake.stream.blobs import Blobs
from tracelake.stream.chain import is_trusted, signed_chain
from tracelake.stream.control_events import ControlPayload
from tracelake.stream.episode_events import TRACE_PREFIX, Payload
from tracelake.stream.episode_record import EpisodeRecord
from tracelake.stream.event import Event
from tracelake.stream.keys import Trust
from tracelake.stream.payloads import PAYLOAD_TYPES, blobs_named, read_payload

CONTROL_TYPES = [name for (name, _), kind in PAYLOAD_TYPES.items() if issubclass(kind, ControlPayload)]
EPISODE_OF = f"if(starts_with(stream_id, '{TRACE_PREFIX}'), split_part(stream_id, '.', 1), stream_id)"
"""`episode_of`, in SQL over `events`."""
Stream = list[tuple[int, Event]]
"""A stream's events, or a trace's spans, with their positions, in the lake's order."""
Checked = Recent[str, Event]
"""Intact events, by hash."""
_REMEMBERED_BYTES, _BYTES_BESIDE_PAYLOAD = 80 * 2**20, 2500


def episode_of(stream_id: str) -> str:
    return stream_id.partition(".")[0] if stream_id.startswith(TRACE_PREFIX) else stream_id


def new_memory() -> Checked:
    return Recent(_REMEMBERED_BYTES)


def remember(checked: Checked | None, event: Event) -> None:
    if checked:
        checked.add(event.hash, event, 2 * len(event.payload) + _BYTES_BESIDE_PAYLOAD)


def read_streams(snapshot: Snapshot, names: Collection[str], checked: Checked | None = None) -> dict[str, Stream]:
    """By episode or stream. One that was purged is left out."""
    if not names:
        return {}
    snapshot.list_as("wanted", names)
    query = f"""SELECT {EPISODE_OF}, position, hash, salt IS NULL FROM events
                WHERE stream_id BETWEEN ? AND ? AND {EPISODE_OF} IN (FROM wanted) ORDER BY position"""
    places = snapshot.tuples(query, min(names), max(names) + "/")
    purged = {name for name, _, _, erased in places if erased}
    events = {
        position: checked and checked.get(identity) for name, position, identity, _ in places if name not in purged
    }
    if unread := [position for position, event in events.items() if event is None]:
        snapshot.connection.register("unread", pa.table({"position": unread}))
        query = "SELECT * FROM events WHERE position BETWEEN ? AND ? AND position IN (FROM unread)"
        for position, event in intact_events(snapshot.stream(query, unread[0], unread[-1])):
            events[position] = event
            remember(checked, event)
    streams: dict[str, Stream] = defaultdict(list)
    for name, position, _, _ in places:
        if (found := events.get(position)) and episode_of(found.stream_id) == name:
            streams[name].append((position, found))
    return dict(streams)


def record_of(name: str, stream: Stream, trust: Trust, blobs: Blobs) -> tuple[int, EpisodeRecord] | None:
    """The episode, if it is whole and trusted, with the position of whichever of its events arrived last.

    Raises LostBlob, since that may come back.
    """
    # An episode that cannot be read must not hold up the others. `audit` reports it.
    try:
        if name.startswith(TRACE_PREFIX):
            spans = [(position, event) for position, event in stream if is_trusted(event, trust)]
            return (spans[-1][0], assemble(name, [event for _, event in spans], blobs)) if spans else None
        if chain := signed_chain([event for _, event in stream], trust):
            arrival = {event.hash: position for position, event in reversed(stream)}
            return max(arrival[event.hash] for event in chain), EpisodeRecord.of(chain, blobs)
    except LostBlob:
        raise
    except MalformedEvent:
        pass
    return None


def read_trusted(
    snapshot: Snapshot, types: list[str], positions: range, trust: Trust, blobs: Blobs
) -> Iterator[tuple[Event, Payload]]:
    query = "SELECT * FROM events WHERE type IN ? AND position >= ? AND position < ? ORDER BY position"
    for _, event in intact_events(snapshot.stream(query, types, positions.start, positions.stop)):
        if is_trusted(event, trust):
            try:
                payload = read_payload(event, blobs)
            except LostBlob as error:
                # To go on without a decision would be to undo it.
                raise TracelakeError(f"{event.type} cannot be read: {error}; restore it from a backup") from None
            except MalformedEvent:
                continue
            yield event, payload


def blobs_in(rows: Iterable[Row], blobs: Blobs, opened: Collection[str]) -> Iterator[str]:
    """Those that these events name. Only the payloads of the `opened` types are read for more."""
    for _, event in intact_events(rows):
        payload = None
        if event.type in opened:
            with suppress(MalformedEvent):
                payload = read_payload(event, blobs)
        yield from blobs_named(event, payload)


def intact_events(rows: Iterable[Row]) -> Iterator[tuple[int, Event]]:
    """A row that was changed in the table is left out here, and reported by `audit`."""
    for row in rows:
        try:
            yield row["position"], Event.intact(row)
        except MalformedEvent:
            continue
