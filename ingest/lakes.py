"""Opening a lake, which needs this package to read the spans that it holds."""

from tracelake.ingest.otel.to_episode import assemble
from tracelake.lakehouse.lake import Lake
from tracelake.stream.home import Home


def open_lake(home: Home) -> Lake:
    return Lake(home, assemble)
