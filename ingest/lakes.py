"""Opening a lake, which needs this package to read the spans and the kept sources that it holds."""

from tracelake.ingest.rereading import read_episode
from tracelake.lakehouse.lake import Lake
from tracelake.stream.home import Home


def open_lake(home: Home) -> Lake:
    return Lake(home, read_episode)
