"""One member of a Kafka consumer group."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from kafka import KafkaConsumer

from tracelake.stream.log import Inbox

# Brokers refuse a shorter session unless they are told otherwise.
_MIN_SESSION_SECONDS = 6
_MAX_BUSY_MS = 3600 * 1000


class GroupMember(Inbox):
    def __init__(
        self,
        connection: dict[str, Any],
        topic: str,
        group: str,
        session_seconds: float,
        guarded: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._guarded = guarded
        session_ms = int(1000 * max(session_seconds, _MIN_SESSION_SECONDS))
        self._consumer = KafkaConsumer(
            topic,
            **connection | {"request_timeout_ms": max(connection["request_timeout_ms"], session_ms + 5000)},
            group_id=group,
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            allow_auto_create_topics=False,
            session_timeout_ms=session_ms,
            heartbeat_interval_ms=1000,
            max_poll_interval_ms=_MAX_BUSY_MS,
            fetch_max_wait_ms=100,
        )

    def lane(self) -> str | None:
        return next(map(str, self._partitions()), None)

    def take(self, seconds: float) -> list[bytes]:
        with self._guarded():
            batches = self._consumer.poll(int(1000 * seconds))
            if batches:
                self._consumer.commit_async()
        return [message.value or b"" for batch in batches.values() for message in batch]

    def partitions_unread(self) -> list[int]:
        """For a member that keeps its offsets elsewhere, and wants only to know which partitions are its own."""
        with self._guarded():
            self._consumer.pause(*self._consumer.assignment())
            self._consumer.poll(50, 1)
        return self._partitions()

    def close(self) -> None:
        self._consumer.close(autocommit=False, timeout_ms=2000)

    def _partitions(self) -> list[int]:
        return sorted(each.partition for each in self._consumer.assignment())
