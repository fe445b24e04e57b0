"""Waiting for a broker, a bucket or a model server that is away.

A single command fails instead. Runs and workers wait, since nobody may be there to start them again.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from tracelake.core.errors import Outage

Result = TypeVar("Result")
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 2
_STALL_SECONDS, _LONG_SECONDS = 1, 10


@dataclass(eq=False)
class _Call:
    service: str
    is_quick: bool
    began: float
    has_failed: bool = False

    def is_waiting(self, now: float) -> bool:
        """A client tries by itself for a while before it fails, and that is waiting too."""
        return self.has_failed or (self.is_quick and now - self.began > _STALL_SECONDS)


class Outages:
    """The threads of one process share it."""

    def __init__(self) -> None:
        self._announce: Callable[[str], None] | None = None
        self._is_pointless: Callable[[], bool] = bool
        self._changed = threading.Condition()
        self._calls: set[_Call] = set()
        self._waited, self._counted_to, self._long_wait_at = 0.0, -math.inf, -math.inf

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

    def outlast(self, service: str, work: Callable[[], Result], *, is_quick: bool = False) -> Result:
        """`work` must be safe to repeat, however far it got. If it `is_quick`, only an outage makes it take long."""
        pause = 0.0
        with self._counted(call := _Call(service, is_quick, time.monotonic())):
            while True:
                try:
                    return work()
                except Outage as error:
                    if not (error.can_pass and self.are_waited_out):
                        raise
                    with self._changed:
                        if not self._failing(service):
                            self._say(f"warning: waiting for {service}: {error}")
                        call.has_failed = True
                time.sleep(pause := min(max(2 * pause, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS))

    @property
    def is_under_way(self) -> bool:
        with self._changed:
            return any(each.has_failed for each in self._calls)

    @property
    def seconds(self) -> float:
        """For how long any thread has waited so far."""
        with self._changed:
            self._count()
            return self._waited

    def was_long_since(self, monotonic: float) -> bool:
        """Whether one wait has outlasted what other programs' time-outs may allow."""
        with self._changed:
            self._count()
            return self._long_wait_at > monotonic

    def sit_out(self) -> None:
        """Return once no other thread waits."""
        with self._changed:
            self._changed.wait_for(lambda: not self.is_under_way)

    @contextmanager
    def _counted(self, call: _Call) -> Iterator[None]:
        with self._changed:
            self._calls.add(call)
        try:
            yield
        finally:
            with self._changed:
                self._count()
                self._calls.remove(call)
                is_over = call.has_failed and not self._failing(call.service)
                self._changed.notify_all()
        if is_over:
            self._say(f"{call.service} answers again")

    def _count(self) -> None:
        now = time.monotonic()
        if (since := min((each.began for each in self._calls if each.is_waiting(now)), default=None)) is not None:
            self._waited, self._counted_to = self._waited + now - max(since, self._counted_to), now
            self._long_wait_at = now if now - since > _LONG_SECONDS else self._long_wait_at

    def _failing(self, service: str) -> bool:
        return any(each.has_failed and each.service == service for each in self._calls)

    def _say(self, text: str) -> None:
        if announce := self._announce:
            announce(text)
