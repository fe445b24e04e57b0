"""Setting up the garbage collector, for a process that is tracelake's own."""

import gc


def collect_less_often() -> None:
    """Events are many small objects with no cycles, and each collection walks all that a batch holds."""
    gc.set_threshold(100_000)
