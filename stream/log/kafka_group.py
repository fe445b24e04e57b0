"""One member of a Kafka consumer group."""

import queue
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from kafka import KafkaConsumer

from tracelake.stream.log.base import Inbox

# Brokers refuse a shorter session unless they are told otherwise.
_MIN_SESSION_SECONDS = 6
_POLL_MS = 200


class GroupMember(Inbox):
    """It polls from a thread, because a rebalance waits for every member, however busy."""

    def __init__(
        self,
        connection: dict[str, Any],
        topic: str,
        group: str,
        session_seconds: float,
        guarded: Callable[[], AbstractContextManager[None]],
        *,
        reads: bool,
    ) -> None:
        """Without `reads`, it only learns which partitions are its own."""
        self._guarded, self._reads = guarded, reads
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
        )
        self._partitions: list[int] = []
        self._records: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._failure: Exception | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_polling, daemon=True)
        self._thread.start()

    def partitions(self) -> list[int]:
        self._raise_failure()
        return self._partitions

    def lane(self) -> str | None:
        return next(map(str, self.partitions()), None)

    def take(self, seconds: float) -> list[bytes]:
        self._raise_failure()
        records = []
        with suppress(queue.Empty):
            records.append(self._records.get(timeout=seconds))
            while True:
                records.append(self._records.get_nowait())
        return records

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._consumer.close(autocommit=False, timeout_ms=2000)

    def _raise_failure(self) -> None:
        if failure := self._failure:
            self._failure = None
            raise failure

    def _keep_polling(self) -> None:
        while not self._closing.is_set():
            try:
                with self._guarded():
                    self._poll()
            except Exception as error:
                self._failure = error
                self._closing.wait(1)

    def _poll(self) -> None:
        if not self._reads:
            self._consumer.pause(*self._consumer.assignment())
        batches = self._consumer.poll(_POLL_MS)
        # kafka-python 3.0 never finishes a rejoin that new metadata began, if a poll times out in the middle of it.
        if (coordinator := self._consumer._coordinator).rejoining:
            coordinator.request_rejoin()
        self._partitions = sorted(each.partition for each in self._consumer.assignment())
        if batches and self._reads:
            self._consumer.commit_async()
            for batch in batches.values():
                for message in batch:
                    self._records.put(message.value or b"")
