"""A home's tables and verified events. Every read first takes in what the log holds, so nobody has to catch it up."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TypeVar, cast

from tracelake.lakehouse.liveness import LostRuns
from tracelake.lakehouse.materializer.events_to_tables import derive, materialize
from tracelake.lakehouse.materializer.log_to_events import ingest
from tracelake.lakehouse.query import Row, Snapshot
from tracelake.lakehouse.reading import Stream
from tracelake.lakehouse.schemas import DERIVED, SCHEMAS
from tracelake.lakehouse.table import Table
from tracelake.lakehouse.tables import Tables
from tracelake.lakehouse.watermarks import are_whole
from tracelake.stream.chain import is_trusted
from tracelake.stream.episode_events import TRACE_PREFIX, Payload
from tracelake.stream.episode_record import EpisodeRecord
from tracelake.stream.event import Event
from tracelake.stream.payloads import read_payload

_RECORDS_AT_ONCE = 256
_Kind = TypeVar("_Kind", bound=Payload)


class Lake(Tables):
    @cached_property
    def lost_runs(self) -> LostRuns:
        return LostRuns(self, asks_the_log=not isinstance(self, OfflineLake))

    def refresh(self, *, events_only: bool = False) -> None:
        """Each read does this. A writer may too, for those who read the Delta tables with other tools."""
        (ingest if events_only else materialize)(self)

    def finish_building(self) -> None:
        """For a reader that found the derived tables half built."""
        derive(self)

    def snapshot(self, *names: str, memory: str | None = None) -> Snapshot:
        """Of the named tables without views, or of all tables with them, for anyone's SQL."""
        if names:
            return Snapshot(self._whole(names), memory=memory)
        return Snapshot(self._whole(), views=True, confined=True, memory=memory, lost_runs=self.lost_runs.among)

    def tables_now(self) -> tuple[Table, ...]:
        """Those that `snapshot` would show. While they are equal, so is what it shows."""
        return tuple(self._whole())

    def rows(self, table: str, query: str, *parameters: object) -> list[Row]:
        with self.snapshot(table) as snapshot:
            return snapshot.rows(query, *parameters)

    def query(self, query: str, *parameters: object) -> list[Row]:
        """One of our own, over all tables and views."""
        with Snapshot(self._whole(), views=True, lost_runs=self.lost_runs.among) as snapshot:
            return snapshot.rows(query, *parameters)

    def matching(self, condition: str, among: Collection[str] | None = None) -> list[str]:
        """The ids of the episodes for which a user's SQL condition holds."""
        with self.snapshot() as snapshot:
            return snapshot.episodes_where(condition, among)

    def streams(self, names: Collection[str]) -> dict[str, Stream]:
        with self.snapshot("events") as snapshot:
            return self.reader.streams(snapshot, names)

    def records(
        self, episode_ids: Collection[str], as_of: Mapping[str, str] | None = None, *, read_again: bool = False
    ) -> dict[str, EpisodeRecord]:
        """As `EventReader.records`. An episode that has ended never changes, so the log is read only for the others."""
        with self.stored("events") as snapshot:
            chains = [each for each in episode_ids if not each.startswith(TRACE_PREFIX)]
            found = self.reader.records(snapshot, chains, as_of, read_again=read_again)
        if missing := set(episode_ids) - found.keys():
            with self.snapshot("events") as snapshot:
                found |= self.reader.records(snapshot, missing, as_of, read_again=read_again)
        return found

    def each_record(self, episode_ids: Sequence[str]) -> Iterator[tuple[str, EpisodeRecord | None]]:
        """A few at a time in memory. None for one that does not verify."""
        for first in range(0, len(episode_ids), _RECORDS_AT_ONCE):
            records = self.records(some := episode_ids[first : first + _RECORDS_AT_ONCE])
            yield from ((episode_id, records.get(episode_id)) for episode_id in some)

    def trusted(self, types: list[str]) -> list[tuple[Event, Payload]]:
        self.refresh(events_only=True)
        return self.stored_events(types)

    def trusted_payloads(self, kind: type[_Kind]) -> list[_Kind]:
        return [each for _, each in self.trusted([kind.type]) if isinstance(each, kind)]

    def run_payloads(self, run_id: str, *kinds: type[_Kind]) -> Iterator[_Kind]:
        """Unlike `trusted`, it raises for a signed event that cannot be read: a run's record must be whole."""
        query = "SELECT * FROM events WHERE run_id = ? AND type IN ? ORDER BY position"
        with self.snapshot("events") as snapshot:
            for _, event in self.reader.intact(snapshot.stream(query, run_id, [kind.type for kind in kinds])):
                if is_trusted(event, self.home.trust):
                    yield cast(_Kind, read_payload(event, self.home.blobs))

    # Against the order of commits, so that no row is seen before the rows that it depends on.
    def _whole(self, names: Sequence[str] = tuple(reversed(SCHEMAS))) -> list[Table]:
        wanted = [name for name in names if name in DERIVED]
        self.refresh(events_only=not wanted)
        while True:
            derived = {name: self.table(name) for name in dict.fromkeys(["episodes", *wanted] if wanted else ())}
            if not derived or are_whole(derived, self.table("events"), self.home.trust):
                return [derived.get(name) or self.table(name) for name in names]
            # Another process may be building them for keys that this one has not heard of.
            self.home.reload_trust()
            self.finish_building()


class OfflineLake(Lake):
    """For reading while the log cannot be reached. It may be behind."""

    def refresh(self, *, events_only: bool = False) -> None:
        derive(self)
