"""Stopping a tool that runs on the host when its episode's time is up."""

import ctypes
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import NoReturn, TypeVar

Output = TypeVar("Output")
_AGAIN_SECONDS = 1


class OutOfTime(BaseException):
    """No Exception, so that a tool's own handlers let it through."""


def within(seconds: float, work: Callable[[], Output]) -> Output:
    """On the main thread the work stays there, since a session may hold what only its own thread can use."""
    is_main = threading.current_thread() is threading.main_thread()
    return (_with_alarm if is_main else _in_a_thread)(max(seconds, 1e-3), work)


def _with_alarm(seconds: float, work: Callable[[], Output]) -> Output:
    def ring(*_: object) -> NoReturn:
        raise OutOfTime

    began, handler = time.monotonic(), signal.signal(signal.SIGALRM, ring)
    theirs, interval = 0.0, 0.0
    try:
        theirs, interval = signal.setitimer(signal.ITIMER_REAL, seconds, _AGAIN_SECONDS)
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
    raise OutOfTime
