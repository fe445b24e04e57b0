"""Leases that reach across machines. No machine's clock plays a part, only the store's.

A lease is a folder of files that are named by token. Whoever creates the next one holds the lease, and keeps it by
writing that file again. An empty file is a lease that was given back.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tracelake.core.bucket import Bucket
from tracelake.core.errors import LeaseLost, TracelakeError
from tracelake.core.leases import Lease, Leases

_RENEWALS = 6
_CLOCK_STEP_SECONDS = 1


class _BucketLease(Lease):
    def __init__(self, name: str, files: Bucket, token: int, seconds: float) -> None:
        self._name, self.token, self._seconds = name, token, seconds
        # Only `confirm` waits for the store, or a process could not stop while it is away.
        self._files, self._outlast = files.impatient(), files.outlast
        self._is_lost = False

    def confirm(self) -> None:
        self._outlast(self._renew)

    def _renew(self) -> None:
        # In this order, and a successor does the opposite, so at least one of the two sees the other.
        self.check()
        self._files.put(str(self.token), str(self._seconds).encode())
        self._is_lost |= _newest(self._files) > self.token
        self.check()

    def check(self) -> None:
        if self._is_lost:
            raise LeaseLost(f"another process has taken over {self._name}, as this one was silent for too long")

    @contextmanager
    def renewed(self) -> Iterator[None]:
        """It outlasts an outage of the store, unless someone else is quicker once that is over."""
        ending = threading.Event()

        def renew() -> None:
            while not ending.wait(self._seconds / _RENEWALS):
                with suppress(TracelakeError):
                    self._renew()

        (thread := threading.Thread(target=renew, daemon=True)).start()
        try:
            yield
        finally:
            ending.set()
            thread.join()
            with suppress(TracelakeError):
                self._files.put(str(self.token), b"")


class BucketLeases(Leases):
    def __init__(self, bucket: Bucket, seconds: float) -> None:
        self._bucket, self._seconds = bucket, seconds
        self._pause = min(1, seconds / _RENEWALS)
        self.lapse_seconds = seconds + 3 * _CLOCK_STEP_SECONDS

    @contextmanager
    def attempt(self, name: str, seconds: float = 0, least_token: int = 1) -> Iterator[Lease | None]:
        files, deadline = self._bucket.within(name), time.monotonic() + seconds
        while not (token := self._claim(files, least_token)):
            if time.monotonic() >= deadline:
                yield None
                return
            time.sleep(self._pause)
        with (lease := _BucketLease(name.removesuffix("lock").rstrip("./"), files, token, self._seconds)).renewed():
            for earlier in (each for each in _tokens(files) if each < token):
                # Its holder may have renewed it at the last moment, and learns only at its next renewal.
                while _is_alive(files, earlier):
                    time.sleep(self._pause)
                files.remove(str(earlier))
            yield lease

    def is_held(self, name: str) -> bool:
        return _is_alive(files := self._bucket.within(name), _newest(files))

    def names(self, folder: str) -> list[str]:
        files = self._bucket.within(folder).sizes()
        return sorted({f"{folder}/{name.rpartition('/')[0]}" for name, size in files.items() if size})

    def _claim(self, files: Bucket, least: int) -> int | None:
        if _is_alive(files, last := _newest(files)):
            return None
        is_first = files.put(str(token := max(last + 1, least)), str(self._seconds).encode(), replace=False)
        # One who stalled may have created a token that was used and removed meanwhile.
        return token if is_first and _newest(files) == token else None


def _tokens(files: Bucket) -> list[int]:
    return [int(name) for name in files.sizes() if name.isdecimal()]


def _newest(files: Bucket) -> int:
    return max(_tokens(files), default=0)


def _is_alive(files: Bucket, token: int) -> bool:
    """By the time that its holder asked for, which another machine's settings need not share."""
    content, age = files.read_with_age(str(token)) or (b"", 0)
    with suppress(ValueError):
        return age <= float(content) + _CLOCK_STEP_SECONDS
    return False
