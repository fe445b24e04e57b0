"""Settling the records that could not be read. They stay in their table either way."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from tracelake.core.errors import MalformedEvent
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.materializer.events_to_tables import catch_up
from tracelake.lakehouse.query import Row
from tracelake.stream.control_events import DeadLettersSettled, LogPlace
from tracelake.stream.log.base import Record
from tracelake.stream.payloads import read_record

_AT_ONCE = 1000


def unsettled(lake: Lake, columns: str = 'log, partition, "offset", error') -> Iterator[Row]:
    settled = {letter for each in lake.trusted_payloads(DeadLettersSettled) for letter in each.letters}
    with lake.snapshot("dead_letters") as snapshot:
        for row in snapshot.stream(f'SELECT {columns} FROM dead_letters ORDER BY log, partition, "offset"'):
            if LogPlace.model_validate(row) not in settled:
                yield row


def retry(lake: Lake) -> int:
    """Write those that this release can read to the log again. Returns their number."""
    lake.home.require_role("controller", DeadLettersSettled.type)
    letters, count = unsettled(lake, "*"), 0
    while some := list(islice(letters, _AT_ONCE)):
        readable = {}
        for row in some:
            with suppress(MalformedEvent):
                event = read_record(Record(0, 0, row["record"] or b""))
                readable[LogPlace.model_validate(row)] = event.stream_id, row["record"]
        if readable:
            lake.home.log.append([*readable.values()])
            lake.home.record_decision(DeadLettersSettled(letters=tuple(readable), discarded=False))
            count += len(readable)
    catch_up(lake)
    return count


def discard(lake: Lake, reason: str) -> int:
    if letters := tuple(map(LogPlace.model_validate, unsettled(lake))):
        lake.home.record_decision(
            DeadLettersSettled(letters=letters, discarded=True, reason=lake.home.masker.mask(reason))
        )
        catch_up(lake)
    return len(letters)
