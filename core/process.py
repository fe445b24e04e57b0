"""Settings for a whole process. Only tracelake's own programs keep them, never a call into the library."""

import atexit
import ctypes
import gc
import platform
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def collect_less_often() -> None:
    """Events are many small objects with no cycles, and each collection walks all that a batch holds."""
    gc.set_threshold(100_000)


def stop_on_sigterm() -> None:
    """As on Ctrl-C. An event loop has its own handler for that, which cancels its work in good order."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        handler = signal.getsignal(signal.SIGINT)
        (handler if callable(handler) else signal.default_int_handler)(number, frame)

    # A script's background job starts with Ctrl-C ignored, and an event loop would then set no handler.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, interrupt)
    if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:
        signal.signal(signal.SIGHUP, interrupt)


@contextmanager
def children_blocking(*signals: int) -> Iterator[None]:
    """A process started inside has them blocked from its first instant. A handler would come only after its imports."""
    from multiprocessing import resource_tracker

    # Starting it later would clear the mask.
    resource_tracker.ensure_running()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def tune_for_models() -> None:
    """glibc returns each step's activations to the kernel, and faulting them in again can take as long as the step."""
    collect_less_often()
    # Each stage ends with a collection, which would walk all that torch has imported.
    gc.freeze()
    atexit.register(gc.unfreeze)
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, -1)
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)


def tune_for_queries() -> None:
    """Arrow and DuckDB import NumPy and pandas if they can, which takes longer than a query, and do not need them."""

    class Refusal:
        def find_spec(self, name: str, *_: object, **__: object) -> None:
            if name in ("numpy", "pandas"):
                raise ModuleNotFoundError(name, name=name)

    sys.meta_path.insert(0, Refusal())
    # Otherwise the interpreter walks every object once more as it exits.
    atexit.register(gc.freeze)
