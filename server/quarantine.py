"""Keeping quarantined episodes' content out of the live stream."""

import json

from tracelake.stream.control_events import IncidentOpened
from tracelake.stream.episode_events import EpisodeEnded, ObservationReturned
from tracelake.stream.event import Event


def quarantined_by(event: Event) -> str | None:
    """The episode that this event shows to have crossed its boundary. `read_record` must have made the event."""
    match getattr(event, "parsed", None):
        case IncidentOpened(episode_id=episode_id):
            return str(episode_id)
        case ObservationReturned(quarantined=True) | EpisodeEnded(contained=False):
            return event.stream_id
    return None


def concealed(data: bytes) -> bytes:
    """Of an ending, the scores stay."""
    event = json.loads(data)
    kept = event["payload"] | {"error": None} if event["type"] == EpisodeEnded.type else None
    return json.dumps(event | {"payload": kept, "concealed": True}).encode()
