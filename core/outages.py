"""Waiting for a broker, a bucket or a model server that is away.

A single command fails instead. Runs and workers wait, since nobody may be there to start them again.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from tracelake.core.errors import Outage

Result = TypeVar("Result")
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 2


class Outages:
    """The threads of one process share it."""

    def __init__(self) -> None:
        self._announce: Callable[[str], None] | None = None
        self._is_pointless: Callable[[], bool] = bool
        self._changed = threading.Condition()
        self._waiters: list[str] = []
        """For each thread that waits, what it waits for."""
        self._waited = self._counted_to = 0.0

    @contextmanager
    def waited_out(self, announce: Callable[[str], None], unless: Callable[[], bool] = bool) -> Iterator[None]:
        self._announce, self._is_pointless = announce, unless
        try:
            yield
        finally:
            self.give_up()

    @property
    def are_waited_out(self) -> bool:
        return self._announce is not None and not self._is_pointless()

    def give_up(self) -> None:
        """Those who wait fail after their present try. For a process that is stopping."""
        self._announce = None

    def outlast(self, service: str, work: Callable[[], Result]) -> Result:
        """`work` must be safe to repeat, however far it got."""
        began, pause = time.monotonic(), 0.0
        with ExitStack() as waiting:
            while True:
                try:
                    return work()
                except Outage as error:
                    if not (error.can_pass and self.are_waited_out):
                        raise
                    if not pause:
                        waiting.enter_context(self._waiting(service, began, error))
                time.sleep(pause := min(max(2 * pause, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS))

    @property
    def is_under_way(self) -> bool:
        return bool(self._waiters)

    @property
    def seconds(self) -> float:
        """For how long any thread has waited so far."""
        with self._changed:
            return self._waited + (time.monotonic() - self._counted_to if self._waiters else 0)

    def sit_out(self) -> None:
        """Return once no other thread waits."""
        with self._changed:
            self._changed.wait_for(lambda: not self._waiters)

    @contextmanager
    def _waiting(self, service: str, began: float, error: Outage) -> Iterator[None]:
        with self._changed:
            if not self._waiters:
                self._counted_to = max(began, self._counted_to)
            if service not in self._waiters:
                self._say(f"warning: waiting for {service}: {error}")
            self._waiters.append(service)
        try:
            yield
        finally:
            with self._changed:
                self._waited, self._counted_to = self.seconds, time.monotonic()
                self._waiters.remove(service)
                is_over = service not in self._waiters
                self._changed.notify_all()
        if is_over:
            self._say(f"{service} answers again")

    def _say(self, text: str) -> None:
        if announce := self._announce:
            announce(text)
