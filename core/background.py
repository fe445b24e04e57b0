"""Work that its caller may stop waiting for."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


def in_background(work: Callable[[], Result], *, daemon: bool = True) -> tuple[Future[Result], threading.Thread]:
    """A `daemon` does not keep the process from exiting, but crashes it if it is inside DuckDB or Arrow just then."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    (thread := threading.Thread(target=run, daemon=daemon)).start()
    return future, thread
