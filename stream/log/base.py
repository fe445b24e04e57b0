"""What the embedded log and Kafka both offer."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from tracelake.core.errors import BadInput

Offsets = Mapping[int, int]
"""partition -> offset"""
MAX_BATCH_BYTES = 64 * 2**20


class Record(NamedTuple):
    partition: int
    offset: int
    value: bytes


@dataclass(frozen=True)
class Batch:
    records: list[Record]
    next_offsets: Offsets


class Inbox(ABC):
    """A worker's end of the way by which orders travel. An order may be lost: the router then issues it again."""

    @abstractmethod
    def lane(self) -> str | None:
        """What to deliver to in order to reach this inbox. It may change as others come and go."""

    @abstractmethod
    def take(self, seconds: float) -> list[bytes]:
        """New records, waiting up to `seconds` for one. Nobody has checked whose they are."""

    @abstractmethod
    def close(self) -> None: ...


class Log(ABC):
    name: str
    """Names this sequence of records, not its address: offsets mean nothing without it."""

    @abstractmethod
    def append(self, records: Sequence[tuple[str, bytes]]) -> None:
        """Store (key, value) pairs durably, each key's in order.

        Raises LogUnavailable unless all were confirmed. Some may be stored even so, and sending again is safe.
        """

    @abstractmethod
    def bounds(self) -> dict[int, range]:
        """The offsets that each partition holds now."""

    @abstractmethod
    def read(self, start: Offsets, limit: int) -> Batch:
        """About `limit` records from the partitions in `start`, without waiting for new ones.

        Raises LogGap if a start lies outside what the log holds.
        """

    @abstractmethod
    def inbox(self, member: str, lease_seconds: float) -> Inbox: ...

    @abstractmethod
    def deliver(self, orders: Sequence[tuple[str, bytes]]) -> None:
        """Pass (lane, record) pairs, whose records are in the log already, on to their inboxes."""

    def share(self) -> Collection[int] | None:
        """The partitions that fall to this process among the materializers. None means all."""
        return None

    def stamp_arrivals(self) -> None:  # noqa: B027
        """Have the log note when each record arrives, from now on, if it can."""

    def offsets_at(self, time: datetime) -> dict[int, int]:
        """Where each partition ended at that time, by the log's own clock."""
        raise BadInput("--since: the embedded log does not know when a record arrived; leave the option out")

    @abstractmethod
    def close(self) -> None: ...

    def ends(self) -> dict[int, int]:
        return {partition: held.stop for partition, held in self.bounds().items()}

    def starts(self) -> dict[int, int]:
        return {partition: held.start for partition, held in self.bounds().items()}

    def scan(self, start: Offsets) -> Iterator[Batch]:
        while (batch := self.read(start, 10_000)).next_offsets != start:
            yield batch
            start = batch.next_offsets
