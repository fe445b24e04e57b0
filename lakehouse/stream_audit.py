"""The checks on one stream at a time: intact events, one unbroken chain, trusted signers, blobs in place."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tracelake.lakehouse.lake import CONTROL_TYPES
from tracelake.lakehouse.query import Row
from tracelake.stream.chain import is_trusted, signed_chain
from tracelake.stream.control_events import AssignmentsAccepted, UpdateCommitted
from tracelake.stream.episode_events import EpisodeEnded, EpisodeStarted
from tracelake.stream.errors import MalformedEvent
from tracelake.stream.event import Event
from tracelake.stream.home import Home
from tracelake.stream.payloads import blobs_named, read_payload
from tracelake.stream.recording import Recording


class StreamAudit:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._named: set[tuple[str, str]] = set()
        self.ended: set[tuple[str, str]] = set()
        self.unfinished = 0

    def faults(self, rows: Sequence[Row]) -> Iterator[str]:
        events = []
        for row in rows:
            try:
                events.append(Event.intact(row))
            except MalformedEvent as error:
                yield f"seq {row['seq']} was changed: {error}"
        yield from _link_faults(events)
        for event in events:
            needs_signature = event.seq == 0 or event.type in (*CONTROL_TYPES, EpisodeEnded.type)
            if needs_signature and not is_trusted(event, self._home.trust):
                yield f"seq {event.seq} ({event.type}) is not signed by a key trusted for it"
        try:
            if any(event.type == EpisodeStarted.type for event in events):
                yield from self._episode_faults(events)
            else:
                yield from self._control_faults(events)
        except MalformedEvent as error:
            yield str(error)

    def missing_episodes(self) -> Iterator[str]:
        """Call after every stream has been seen."""
        for episode_id, _ in sorted(self._named - self.ended):
            yield f"{episode_id}: a run accepted or trained on this episode, but its signed chain is not whole"

    def _episode_faults(self, events: list[Event]) -> Iterator[str]:
        chain = signed_chain(events, self._home.trust)
        if chain is None:
            self.unfinished += 1
            return
        signed = {event.hash for event in chain}
        for event in events:
            if event.hash not in signed:
                yield f"seq {event.seq} ({event.type}) is not part of the signed chain"
        recording = Recording.of(chain, self._home.blobs)
        self.ended.add((recording.id, recording.last.hash))
        if recording.verdict and recording.verdict.final_state:
            self._home.blobs.get(recording.verdict.final_state)

    def _control_faults(self, events: list[Event]) -> Iterator[str]:
        for event in events:
            if event.type not in CONTROL_TYPES:
                yield f"seq {event.seq} ({event.type}) belongs to no episode"
            elif is_trusted(event, self._home.trust):
                payload = read_payload(event, self._home.blobs)
                if isinstance(payload, AssignmentsAccepted):
                    self._named |= {(each.episode_id, each.hash) for each in payload.episodes.values()}
                if isinstance(payload, UpdateCommitted):
                    self._named |= {(each.episode_id, each.hash) for each in payload.samples}
                for digest in blobs_named(event, payload):
                    self._home.blobs.get(digest)


def _link_faults(events: Sequence[Event]) -> Iterator[str]:
    places = {event.hash: event.seq for event in events}
    for seq, count in sorted(Counter(places.values()).items()):
        if count > 1:
            yield f"fork: {count} different events have seq {seq}"
    for event in events:
        if event.seq and places.get(event.prev_hash or "") != event.seq - 1:
            yield f"seq {event.seq} follows an event that is missing"
