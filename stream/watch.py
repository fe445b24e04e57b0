"""Following the signed events of a few types, straight from the log."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from tracelake.core.errors import MalformedEvent
from tracelake.stream.chain import is_trusted
from tracelake.stream.episode_events import Payload
from tracelake.stream.event import Event, type_of
from tracelake.stream.home import Home
from tracelake.stream.log.base import Offsets
from tracelake.stream.payloads import read_payload
from tracelake.stream.roster import ROSTER_TYPES


class Watch:
    """It sees what is written after it was made."""

    def __init__(self, home: Home, types: Collection[str]) -> None:
        self._home, self._types = home, types
        self._reached: Offsets = home.log.ends()

    def news(self) -> list[tuple[Event, Payload]]:
        found: list[tuple[Event, Payload]] = []
        for batch in self._home.log.scan(self._reached):
            found += trusted_records((each.value for each in batch.records), self._types, self._home)
            self._reached = batch.next_offsets
        return found


def trusted_records(records: Iterable[bytes], types: Collection[str], home: Home) -> Iterator[tuple[Event, Payload]]:
    for record in records:
        if (kind := type_of(record)) in types or kind in ROSTER_TYPES:
            with suppress(MalformedEvent):
                home.roster.learn(event := Event.decode(record, home.key))
                if kind in types and is_trusted(event, home.trust):
                    yield event, read_payload(event, home.blobs)
