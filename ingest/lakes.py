"""Opening a lake, which needs this package to read the spans and the kept sources that it holds."""

from collections.abc import Sequence

from tracelake.lakehouse.lake import Lake
from tracelake.stream.blobs import Blobs
from tracelake.stream.episode_record import EpisodeRecord
from tracelake.stream.event import Event
from tracelake.stream.home import Home


def open_lake(home: Home) -> Lake:
    return Lake(home, _read_episode)


def _read_episode(episode_id: str, events: Sequence[Event], blobs: Blobs, as_used: bool) -> EpisodeRecord:
    """Most queries read none, and start sooner without the readers of all formats."""
    from tracelake.ingest.rereading import read_episode

    return read_episode(episode_id, events, blobs, as_used)
