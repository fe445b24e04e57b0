"""Other agents' traces: the recorder, OpenTelemetry spans, and each file format's reader and writer."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tracelake.ingest.recorder import AsyncEpisode, Episode, Recorder
    from tracelake.ingest.transcript import Call

__all__ = ["AsyncEpisode", "Call", "Episode", "Recorder"]


def __getattr__(name: str) -> object:
    """Every command passes through this package, and few need the recorder."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tracelake.ingest import recorder

    return getattr(recorder, name)
