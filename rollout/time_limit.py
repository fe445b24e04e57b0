"""Stopping a tool that runs on the host when its episode's time is up."""

import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import cache
from typing import NoReturn, TypeVar

from tracelake.sandbox.jail import processes

Output = TypeVar("Output")
_AGAIN_SECONDS, _WATCH_SECONDS = 1, 0.25


class OutOfTime(BaseException):
    """No Exception, so that a tool's own handlers let it through."""


class _Watchdog:
    """Python handles no signal while `os.system` waits, so another thread ends the programs that a tool started."""

    def __init__(self) -> None:
        self._span: tuple[float, float] | None = None
        threading.Thread(target=self._watch, args=[threading.get_native_id()], daemon=True).start()

    @contextmanager
    def watching(self, seconds: float) -> Iterator[None]:
        self._span = (now := time.monotonic()), now + seconds
        try:
            yield
        finally:
            self._span = None

    def _watch(self, thread: int) -> None:
        while True:
            time.sleep(_WATCH_SECONDS)
            if (span := self._span) and time.monotonic() > span[1]:
                processes.kill_started_by(thread, since=span[0])


@cache
def _watchdog(process: int) -> _Watchdog:
    return _Watchdog()


def within(seconds: float, work: Callable[[], Output]) -> Output:
    """On the main thread the work stays there, since a session may hold what only its own thread can use."""
    is_main = threading.current_thread() is threading.main_thread()
    return (_with_alarm if is_main else _in_a_thread)(max(seconds, 1e-3), work)


def _with_alarm(seconds: float, work: Callable[[], Output]) -> Output:
    def ring(*_: object) -> NoReturn:
        # First, since `subprocess` answers an exception by killing its own child, which orphans that one's.
        processes.kill_started_by(threading.get_native_id(), since=began)
        raise OutOfTime

    began, handler = time.monotonic(), signal.signal(signal.SIGALRM, ring)
    theirs, interval = 0.0, 0.0
    try:
        theirs, interval = signal.setitimer(signal.ITIMER_REAL, seconds, _AGAIN_SECONDS)
        with _watchdog(os.getpid()).watching(seconds):
            return work()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL if handler is None else handler)
        if theirs:
            signal.setitimer(signal.ITIMER_REAL, max(1e-3, theirs - (time.monotonic() - began)), interval)


def _in_a_thread(seconds: float, work: Callable[[], Output]) -> Output:
    result: Future[Output] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    (thread := threading.Thread(target=run, daemon=True)).start()
    if wait([result], seconds).done:
        return result.result()
    # Nothing can wake it from a system call, but it will go no further after that.
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(OutOfTime))
    processes.kill_started_by(thread.native_id or 0)
    raise OutOfTime
