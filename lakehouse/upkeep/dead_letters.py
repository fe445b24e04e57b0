"""Settling the records that could not be read. They stay in their table either way."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from tracelake.core.errors import MalformedEvent
from tracelake.lakehouse.query import Row
from tracelake.lakehouse.tables import Tables
from tracelake.stream.control_events import DeadLettersSettled, LogPlace
from tracelake.stream.payloads import read_record

_AT_ONCE = 1000


def unsettled(lake: Tables, columns: str = 'log, partition, "offset", error') -> Iterator[Row]:
    if not lake.table("dead_letters").files():
        return
    decisions = (each for _, each in lake.stored_events([DeadLettersSettled.type]))
    settled = {letter for each in decisions if isinstance(each, DeadLettersSettled) for letter in each.letters}
    with lake.stored("dead_letters") as snapshot:
        for row in snapshot.stream(f'SELECT {columns} FROM dead_letters ORDER BY log, partition, "offset"'):
            if LogPlace.model_validate(row) not in settled:
                yield row


def retry(lake: Tables) -> int:
    """Write those that this release can read to the log again. Returns their number."""
    lake.home.require_role("controller", DeadLettersSettled.type)
    letters, count = unsettled(lake, "*"), 0
    while some := list(islice(letters, _AT_ONCE)):
        readable = {}
        for row in some:
            with suppress(MalformedEvent):
                event = read_record(row["record"] or b"")
                readable[LogPlace.model_validate(row)] = event.stream_id, row["record"]
        if readable:
            lake.home.log.append([*readable.values()])
            lake.home.record_decision(DeadLettersSettled(letters=tuple(readable), discarded=False))
            count += len(readable)
    return count


def discard(lake: Tables, reason: str) -> int:
    if letters := tuple(map(LogPlace.model_validate, unsettled(lake))):
        lake.home.record_decision(DeadLettersSettled(letters=letters, discarded=True, reason=reason))
    return len(letters)
