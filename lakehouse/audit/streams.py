"""The checks on one stream at a time: intact events, one unbroken chain, trusted signers, blobs in place."""

from collections import Counter
from collections.abc import Iterator, Sequence

from tracelake.core.errors import MalformedEvent
from tracelake.lakehouse.materializer.erasure import purged_episodes
from tracelake.lakehouse.query import Row
from tracelake.lakehouse.reading import CONTROL_TYPES, episode_of
from tracelake.lakehouse.tables import Tables
from tracelake.stream.chain import is_kept_reading, is_revoked, is_trusted, signed_chain
from tracelake.stream.control_events import AssignmentsAccepted, UpdateCommitted, WorkerReported
from tracelake.stream.episode_events import TRACE_PREFIX, EpisodeEnded, EpisodeStarted, SourceKept, SpanReceived
from tracelake.stream.episode_record import EpisodeRecord
from tracelake.stream.event import Event, Header
from tracelake.stream.payloads import blobs_named, read_payload


class StreamAudit:
    """Give it control streams before the episodes that they name, and the spans of a trace one after another."""

    def __init__(self, lake: Tables) -> None:
        self._home, self._purged = lake.home, purged_episodes(lake)
        self._awaited: set[tuple[str, str]] = set()
        self._trace = ""
        self.ended = self.unfinished = self.revoked = 0

    def faults(self, rows: Sequence[Row]) -> Iterator[str]:
        name = episode_of(rows[0]["stream_id"] or "")
        headers: list[Header] = []
        for row in rows:
            is_erased = name in self._purged and row["payload"] is None and row["salt"] is None
            try:
                headers.append((Header if is_erased else Event).intact(row, self._home.key))
            except MalformedEvent as error:
                yield f"seq {row['seq']} was changed: {error}"
        # Readings stand beside the chain. One that came after a purge is a fault like any other event.
        readings = {each.hash for each in headers if is_kept_reading(each, self._home.trust)}
        self._awaited -= {(name, each) for each in readings}
        headers = self._without_revoked(name, headers)
        # A worker that was given up for lost may wake and go on, and that is no forgery.
        closings = {each.hash for each in headers if self._is_abandonment(each)}
        yield from _link_faults([each for each in headers if each.hash not in readings], closings)
        for each in headers:
            needs_signature = each.seq == 0 or each.type in (*CONTROL_TYPES, EpisodeEnded.type)
            if needs_signature and not is_trusted(each, self._home.trust) and not is_revoked(each, self._home.trust):
                yield f"seq {each.seq} ({each.type}) is not signed by a key trusted for it"
        events = [each for each in headers if isinstance(each, Event)]
        try:
            if name in self._purged:
                self._awaited -= {(name, each.hash) for each in headers}
                yield from (f"seq {each.seq} came after its episode was purged; purge it again" for each in events)
            elif name.startswith(TRACE_PREFIX):
                yield from self._span_faults(name, events)
            elif any(event.type == EpisodeStarted.type for event in events):
                yield from self._episode_faults([each for each in events if each.hash not in readings], closings)
            else:
                yield from self._control_faults(events)
        except MalformedEvent as error:
            yield str(error)

    def missing_episodes(self) -> Iterator[str]:
        """Call after every stream has been seen."""
        for episode_id, _ in sorted(self._awaited):
            yield f"{episode_id}: a run accepted or trained on this episode, but its signed chain is not whole"

    def _without_revoked(self, name: str, headers: list[Header]) -> list[Header]:
        """What a key signed after its revocation is no fault. It goes, with all that nothing else vouches for."""
        trust = self._home.trust
        gone = {each.hash for each in headers if is_revoked(each, trust)}
        if not gone:
            return headers
        self._awaited -= {(name, identity) for identity in gone}
        self.revoked += sum(each.hash in gone and each.type != WorkerReported.type for each in headers)
        vouched = {each.hash for each in headers if is_trusted(each, trust) or is_kept_reading(each, trust)}
        for each in sorted(headers, key=lambda each: -each.seq):
            if each.hash in vouched:
                vouched.add(each.prev_hash or "")
        return [each for each in headers if each.hash in vouched]

    def _is_abandonment(self, event: Header) -> bool:
        """A purged ending no longer says which kind it was."""
        if event.type != EpisodeEnded.type or not is_trusted(event, self._home.trust):
            return False
        return not isinstance(event, Event) or '"status":"abandoned"' in event.payload[:30]

    def _span_faults(self, trace: str, events: list[Event]) -> Iterator[str]:
        self.ended, self._trace = self.ended + (trace != self._trace), trace
        for event in events:
            self._awaited.discard((trace, event.hash))
            if event.seq or not isinstance(read_payload(event, self._home.blobs), SpanReceived):
                yield f"seq {event.seq} ({event.type}) is no span"

    def _episode_faults(self, events: list[Event], closings: set[str]) -> Iterator[str]:
        chain = signed_chain(events, self._home.trust)
        if chain is None:
            self.unfinished += 1
            return
        signed = {event.hash for event in chain} | closings
        for event in events:
            if event.hash not in signed and chain[-1].hash not in closings:
                yield f"seq {event.seq} ({event.type}) is not part of the signed chain"
        record = EpisodeRecord.of(chain, self._home.blobs)
        self.ended += 1
        self._awaited.discard((record.id, record.last.hash))
        for event in (each for each in chain if each.type == SourceKept.type):
            read_payload(event, self._home.blobs)
        if record.verdict and record.verdict.final_state:
            self._home.blobs.get(record.verdict.final_state)

    def _control_faults(self, events: list[Event]) -> Iterator[str]:
        for event in events:
            if event.type not in CONTROL_TYPES:
                yield f"seq {event.seq} ({event.type}) belongs to no episode"
            elif is_trusted(event, self._home.trust):
                payload = read_payload(event, self._home.blobs)
                if isinstance(payload, AssignmentsAccepted):
                    self._awaited |= {(each.episode_id, each.hash) for each in payload.episodes.values()}
                if isinstance(payload, UpdateCommitted):
                    self._awaited |= {(each.episode_id, each.hash) for each in payload.samples}
                for digest in blobs_named(event, payload):
                    self._home.blobs.get(digest)


def _link_faults(events: Sequence[Header], closings: set[str]) -> Iterator[str]:
    places = {event.hash: event.seq for event in events}
    for seq, count in sorted(Counter(seq for identity, seq in places.items() if identity not in closings).items()):
        if count > 1:
            yield f"fork: {count} different events have seq {seq}"
    for event in events:
        if event.seq and places.get(event.prev_hash or "") != event.seq - 1:
            yield f"seq {event.seq} follows an event that is missing"
