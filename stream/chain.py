"""Which events count: those that a trusted key signed, and those that such an event's hash covers."""

from collections.abc import Sequence

from tracelake.stream.control_events import IncidentOpened
from tracelake.stream.episode_events import TRACE_PREFIX, EpisodeEnded, SpanReceived
from tracelake.stream.event import Event, Header
from tracelake.stream.keys import Trust
from tracelake.stream.payloads import PAYLOAD_TYPES
from tracelake.stream.roster import ROSTER_TYPES


def is_trusted(event: Header, trust: Trust) -> bool:
    """Whether an intact event was signed by a key with the role that its type calls for."""
    kind = PAYLOAD_TYPES.get((event.type, event.schema_version))
    if kind is None or kind.signed_by is None:
        return False
    if event.type in ROSTER_TYPES:
        return trust.lists(event.signer, kind.signed_by)
    # Whoever plays an episode must be able to raise the alarm. Only a controller can close the incident.
    return trust.allows(event.signer, kind.signed_by, event.hash) or (
        kind is IncidentOpened and trust.allows(event.signer, "worker", event.hash)
    )


def is_revoked(event: Header, trust: Trust) -> bool:
    """Whether it is known why this event does not count: its key was revoked before the log had it."""
    return any(event.hash not in kept for kept in trust.revoked.get(event.signer, ()))


def is_kept_reading(event: Header, trust: Trust) -> bool:
    """Whether it says how a run read an import. It stands in that episode's stream, beside the chain."""
    return event.type == SpanReceived.type and not event.stream_id.startswith(TRACE_PREFIX) and is_trusted(event, trust)


def signed_chain(events: Sequence[Event], trust: Trust) -> list[Event] | None:
    """From one stream's intact events, in the lake's order, the first episode to be whole and trusted."""
    arrival = {event.hash: index for index, event in enumerate(events)}
    by_hash = {event.hash: event for event in events}
    ends = [event for event in events if event.type == EpisodeEnded.type and is_trusted(event, trust)]
    chains = [chain for end in ends if (chain := _chain_to(end, by_hash))]
    return min(chains, key=lambda chain: max(arrival[event.hash] for event in chain), default=None)


def chain_so_far(events: Sequence[Event], trust: Trust) -> list[Event]:
    """Of a stream that has not ended. Only its start is vouched for."""
    successors = {event.prev_hash: event for event in reversed(events)}
    chain = [event for event in events if event.seq == 0 and is_trusted(event, trust)][:1]
    while chain and chain[-1].hash in successors:
        chain.append(successors[chain[-1].hash])
    return chain


def _chain_to(end: Event, by_hash: dict[str, Event]) -> list[Event] | None:
    chain = [end]
    while chain[-1].seq > 0:
        previous = by_hash.get(chain[-1].prev_hash or "")
        if previous is None or previous.seq != chain[-1].seq - 1:
            return None
        chain.append(previous)
    return chain[::-1]
