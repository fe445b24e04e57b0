"""The right to be the only process that does something. In a folder it is a lock, which the kernel frees."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from tracelake.core.files import locked, make_folder

_RETRY_SECONDS = 0.05


class Lease:
    """As it stands, one that cannot be lost while its holder lives."""

    token = 0
    """Where a lease can be lost, each holder has a higher one than the last."""

    def confirm(self) -> None:
        """Call before each write that only the holder may make. Raises LeaseLost."""

    def check(self) -> None:
        """As `confirm`, but at no cost, from what is known already."""


class Leases(ABC):
    lapse_seconds: float
    """How long to wait to be sure that a holder is alive."""

    @abstractmethod
    def attempt(self, name: str, seconds: float = 0, least_token: int = 1) -> AbstractContextManager[Lease | None]:
        """None if someone else still holds it after `seconds`."""

    @abstractmethod
    def is_held(self, name: str) -> bool: ...

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """Of the leases one level below `folder` that may be held."""

    @contextmanager
    def holding(self, name: str) -> Iterator[Lease]:
        """Waits for it."""
        with self.attempt(name, math.inf) as lease:
            assert lease is not None
            yield lease


class FileLocks(Leases):
    # Asking whether a lock is held takes it for a moment.
    lapse_seconds = 0.25

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @contextmanager
    def attempt(self, name: str, seconds: float = 0, least_token: int = 1) -> Iterator[Lease | None]:
        make_folder((file := self._folder / name).parent)
        deadline = time.monotonic() + seconds
        while True:
            with locked(file, wait=seconds == math.inf) as held:
                if held or time.monotonic() >= deadline:
                    yield Lease() if held else None
                    return
            time.sleep(_RETRY_SECONDS)

    def is_held(self, name: str) -> bool:
        if not (file := self._folder / name).exists():
            return False
        with locked(file, wait=False, shared=True) as is_free:
            return not is_free

    def names(self, folder: str) -> list[str]:
        return [each.relative_to(self._folder).as_posix() for each in self._folder.glob(f"{folder}/*/lock")]
