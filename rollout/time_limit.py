"""Stopping a tool that runs on the host when its episode's time is up."""

import asyncio
import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn, TypeVar

from tracelake.core.background import in_background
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


def awaited_within(seconds: float, work: Coroutine[Any, Any, Output]) -> Output:
    if wait([result := asyncio.run_coroutine_threadsafe(work, _event_loop(os.getpid()))], seconds).done:
        return result.result()
    result.cancel()
    raise OutOfTime


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One for all tools, since a client that they share works only on the loop that it first met."""
    threading.Thread(target=(loop := asyncio.new_event_loop()).run_forever, daemon=True).start()
    return loop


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
    result, thread = in_background(work)
    if wait([result], seconds).done:
        return result.result()
    # Nothing can wake it from a system call, but it will go no further after that.
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(OutOfTime))
    processes.kill_started_by(thread.native_id or 0)
    raise OutOfTime
