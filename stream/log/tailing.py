"""The newest events, straight from the log. They are intact, but nobody has checked whose they are."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from tracelake.core.errors import MalformedEvent
from tracelake.stream.log.base import Log, Offsets, Record
from tracelake.stream.payloads import read_record

_POLL_SECONDS = 0.2


def latest_events(log: Log, count: int) -> tuple[list[dict[str, Any]], Offsets]:
    """The events, and the offsets from which to follow. Only clocks can order them across partitions."""
    reached: Offsets = {part: max(held.start, held.stop - count) for part, held in log.bounds().items()}
    events: list[dict[str, Any]] = []
    for batch in log.scan(reached):
        events += _readable(batch.records)
        reached = batch.next_offsets
    if len(reached) > 1:
        events.sort(key=lambda event: event["time"])
    return events[max(0, len(events) - count) :], reached


def follow_events(log: Log, reached: Offsets) -> Iterator[dict[str, Any]]:
    while True:
        for batch in log.scan({part: reached.get(part, 0) for part in log.bounds()}):
            yield from _readable(batch.records)
            reached = batch.next_offsets
        time.sleep(_POLL_SECONDS)


def _readable(records: Iterable[Record]) -> Iterator[dict[str, Any]]:
    for record in records:
        with suppress(MalformedEvent):
            read_record(record.value)
            yield from_json(record.value) | {"partition": record.partition, "offset": record.offset}
