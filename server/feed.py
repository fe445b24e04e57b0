"""The log as a live feed. One reader serves every client that keeps up, and the others read on their own."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from typing import NamedTuple

from pydantic import ValidationError

from tracelake.core.errors import BadInput, LogGap, MalformedEvent, TracelakeError
from tracelake.core.recent import Recent
from tracelake.core.types import fingerprint
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.materializer.log_to_events import stored_among
from tracelake.lakehouse.reading import episode_of
from tracelake.lakehouse.watermarks import stored_offsets
from tracelake.server.quarantine import concealed, quarantined_by
from tracelake.stream.chain import is_trusted
from tracelake.stream.control_events import AnnotationGiven, EpisodesPurged
from tracelake.stream.event import Event
from tracelake.stream.home import Home
from tracelake.stream.log.base import Log, Offsets, Record
from tracelake.stream.payloads import PAYLOAD_TYPES, read_record

_SHORTEST_REST, _LONGEST_REST, _REST_FOR_WORK = 0.04, 0.14, 12
_QUIET_SECONDS = 15
_RECORDS_AT_ONCE, _MAX_BACKLOG = 1000, 2000
_REMEMBERED_FOR = timedelta(seconds=2)
_KEPT_BYTES, _CHUNK_BYTES = 16 * 2**20, 2**18


@dataclass(frozen=True)
class Wanted:
    """An empty set allows all."""

    runs: frozenset[str]
    episodes: frozenset[str]
    types: frozenset[str]
    reveal: bool = False

    def allows(self, item: "Item") -> bool:
        pairs = (self.runs, item.run_id), (self.episodes, item.episode_id), (self.types, item.type)
        return all(not allowed or value in allowed for allowed, value in pairs)


class Item(NamedTuple):
    partition: int
    offset: int
    run_id: str | None
    episode_id: str
    type: str
    data: bytes
    quarantines: str | None


class Feed:
    """Its methods run on the server's loop, so it needs no lock."""

    def __init__(self, lake: Lake) -> None:
        self._lake, home = lake, lake.home
        # Its own connections, so that neither waits for the materializer, or for the other.
        self._live, self._past = home.open_log(home.locations.kafka), home.open_log(home.locations.kafka)
        self._name = fingerprint(self._live.name)[:8]
        self._kept: dict[int, deque[Item]] = defaultdict(deque)
        self._kept_from: dict[int, int] = {}
        self._reached: Offsets = {}
        self._bytes = 0
        self._firsts = _FirstCopies(lake, self._live)
        self._news, self._reading_past = asyncio.Event(), asyncio.Semaphore(2)
        self._poller: asyncio.Task[None] | None = None
        self.quarantined: set[str] = set()
        self.clients = 0
        self.is_closing = False

    def close(self) -> None:
        self._live.close()
        self._past.close()

    async def place(self, last_id: str | None, *, from_start: bool) -> dict[int, int]:
        """The offsets that a client is to go on from."""
        ends = await asyncio.to_thread(self._past.ends)
        if not last_id:
            return dict.fromkeys(ends, 0) if from_start else ends
        name, _, spelled = last_id.partition(":")
        offsets = spelled.split(".")
        if name != self._name or not all(each.isascii() and each.isdigit() and len(each) < 19 for each in offsets):
            raise BadInput("Last-Event-ID is not one that this log gave out")
        place = dict.fromkeys(ends, 0) | dict(enumerate(map(int, offsets)))
        if any(offset > ends.get(partition, -1) for partition, offset in place.items()):
            raise BadInput("Last-Event-ID lies past the end of the log")
        return place

    async def messages(self, place: dict[int, int], wanted: Wanted) -> AsyncIterator[bytes]:
        """Server-Sent Events. A client holds one chunk of them at a time, however slow it is."""
        self.clients += 1
        if self._poller is None or self._poller.done():
            self._poller = asyncio.create_task(self._poll())
        try:
            yield f"retry: 1000\nid: {self._id(place)}\n\n".encode()
            while not self.is_closing and not self._poller.done():
                news, before = self._news, dict(place)
                if chunk := await self._next_chunk(place, wanted):
                    yield chunk
                if place != before:
                    await asyncio.sleep(0)
                    continue
                try:
                    await asyncio.wait_for(news.wait(), _QUIET_SECONDS)
                except TimeoutError:
                    yield f": still here\nid: {self._id(place)}\n\n".encode()
        except LogGap as error:
            yield f"event: gap\ndata: {' '.join(str(error).split())}\n\n".encode()
        except TracelakeError:
            # The client connects again, with the last id that it got.
            return
        finally:
            self.clients -= 1

    async def _next_chunk(self, place: dict[int, int], wanted: Wanted) -> bytes:
        """It moves `place` on, past what the client does not want too."""
        chunk = bytearray()
        for partition in list(self._reached):
            # Read anew for each, since the poller goes on while the past is read.
            if (offset := place.setdefault(partition, 0)) >= (reached := self._reached.get(partition, 0)):
                continue
            if offset >= self._kept_from[partition]:
                items = [*takewhile(lambda each: each.offset >= offset, reversed(self._kept[partition]))][::-1]
            else:
                async with self._reading_past:
                    items, reached = await asyncio.to_thread(self._read_past, partition, offset)
                self.quarantined.update(filter(None, (each.quarantines for each in items)))
            for item in filter(wanted.allows, items):
                place[partition] = item.offset + 1
                data = item.data if wanted.reveal or item.episode_id not in self.quarantined else concealed(item.data)
                chunk += b"id: %s\ndata: %s\n\n" % (self._id(place).encode(), data)
                if len(chunk) > _CHUNK_BYTES:
                    return bytes(chunk)
            place[partition] = reached
        return bytes(chunk)

    async def _poll(self) -> None:
        """It runs while anyone listens."""
        self._firsts = _FirstCopies(self._lake, self._live)
        try:
            self._kept_from = await asyncio.to_thread(self._first_offsets)
            self._reached = dict(self._kept_from)
            self._announce()
            while self.clients and not self.is_closing:
                began = time.monotonic()
                items, reached = await asyncio.to_thread(self._read_live)
                self._keep(items, reached)
                # A read of Kafka is several requests, which the writers' own would otherwise queue behind.
                rest = min(max(_SHORTEST_REST, _REST_FOR_WORK * (time.monotonic() - began)), _LONGEST_REST)
                await asyncio.sleep(rest if len(items) < _RECORDS_AT_ONCE else 0)
        except TracelakeError:
            return
        finally:
            # A purge might pass unseen from here on.
            self._reached, self._bytes = {}, 0
            self._kept.clear()
            self._announce()

    def _keep(self, items: list[Item], reached: Offsets) -> None:
        self.quarantined.update(filter(None, (each.quarantines for each in items)))
        for item in items:
            self._kept[item.partition].append(item)
            self._bytes += len(item.data)
        # After a purge, what came before it is read from the table, where it is erased.
        room = 0 if any(item.type == EpisodesPurged.type for item in items) else _KEPT_BYTES
        while self._bytes > room:
            oldest = max(self._kept.values(), key=len).popleft()
            self._kept_from[oldest.partition], self._bytes = oldest.offset + 1, self._bytes - len(oldest.data)
        if reached != self._reached:
            self._reached = reached
            self._announce()

    def _announce(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

    def _first_offsets(self) -> dict[int, int]:
        """Where the lake ends, if that is near, so that every earlier event is known to one of the two."""
        bounds = self._live.bounds()
        read = stored_offsets(self._lake.table("events"), self._live, bounds)
        return {
            part: min(held.stop, max(read[part], held.start, held.stop - _MAX_BACKLOG)) for part, held in bounds.items()
        }

    def _read_live(self) -> tuple[list[Item], Offsets]:
        batch = self._live.read(self._reached, _RECORDS_AT_ONCE)
        return self._firsts.among(batch.records), batch.next_offsets

    def _read_past(self, partition: int, offset: int) -> tuple[list[Item], int]:
        """From `events` as far as it reaches, since it has dropped resent records and outlives the log."""
        log = self._past
        stop = min(offset + _RECORDS_AT_ONCE, stored_offsets(self._lake.table("events"), log, [partition])[partition])
        if stop <= offset:
            batch = log.read({partition: offset}, _RECORDS_AT_ONCE // 10)
            return _FirstCopies(self._lake, log).among(batch.records), batch.next_offsets[partition]
        return _from_table(self._lake, log, partition, range(offset, stop))

    def _id(self, place: Offsets) -> str:
        return f"{self._name}:{'.'.join([str(place[partition]) for partition in range(len(place))])}"


def _from_table(lake: Lake, log: Log, partition: int, offsets: range) -> tuple[list[Item], int]:
    query = 'FROM events WHERE log = ? AND partition = ? AND "offset" >= ? AND "offset" < ? ORDER BY "offset"'
    items, size = [], 0
    with lake.stored("events") as snapshot:
        for batch in snapshot.batches(query, log.name, partition, offsets.start, offsets.stop, rows=64):
            for row in batch.to_pylist():
                for _, event in lake.reader.intact([row]):
                    items.append(_item(lake.home, event, Record(partition, row["offset"], event.encode())))
                    if (size := size + len(items[-1].data)) > _CHUNK_BYTES:
                        return items, row["offset"] + 1
    return items, offsets.stop


class _FirstCopies:
    """A writer that is unsure sends a record again, and the log then holds it twice."""

    def __init__(self, lake: Lake, log: Log) -> None:
        self._lake, self._log, self._since = lake, log, datetime.now(UTC)
        self._seen: Recent[str, bool] = Recent(2**15)

    def among(self, records: Iterable[Record]) -> list[Item]:
        unseen: dict[str, tuple[Event, Record]] = {}
        for record in records:
            with suppress(MalformedEvent):
                if not self._seen.get((event := read_record(record.value, self._lake.home.key)).hash):
                    unseen.setdefault(event.hash, (event, record))
        # A copy of a newer event would have been seen here.
        horizon = max(self._since, datetime.now(UTC) - _REMEMBERED_FOR)
        if older := [event for event, _ in unseen.values() if event.time < horizon]:
            for row in stored_among(self._lake.table("events"), older):
                record = unseen[row["hash"]][1]
                if (row["log"], row["partition"], row["offset"]) != (self._log.name, record.partition, record.offset):
                    del unseen[row["hash"]]
        for identity in unseen:
            self._seen.add(identity, True)
        return [_item(self._lake.home, *each) for each in unseen.values()]


def _item(home: Home, event: Event, record: Record) -> Item:
    home.roster.learn(event)
    # In JSON these can only be white space, and in an event stream they would end the line.
    line = record.value[:-1].replace(b"\n", b" ").replace(b"\r", b" ")
    data = b'%s,"partition":%d,"offset":%d,"trusted":%s}' % (
        line,
        record.partition,
        record.offset,
        _trusted(home, event),
    )
    return Item(
        record.partition,
        record.offset,
        event.run_id,
        _annotated(event) or episode_of(event.stream_id),
        event.type,
        data,
        quarantined_by(event),
    )


def _trusted(home: Home, event: Event) -> bytes:
    """In JSON. An event in the middle of an episode needs no signature: the episode's end will vouch for it, or not."""
    if (kind := PAYLOAD_TYPES.get((event.type, event.schema_version))) and not kind.signed_by:
        return b"null"
    return b"true" if is_trusted(event, home.trust) else b"false"


def _annotated(event: Event) -> str | None:
    """An annotation may quote its episode, so it is filtered and concealed with it."""
    if event.type == AnnotationGiven.type:
        with suppress(ValidationError):
            return AnnotationGiven.model_validate_json(event.payload).episode.episode_id
    return None
