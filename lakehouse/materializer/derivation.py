"""What a range of positions in `events` changes in the derived tables. Any cut of the ranges gives the same tables."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from tracelake.core.errors import LostBlob
from tracelake.lakehouse.materializer import rows
from tracelake.lakehouse.query import Row, Snapshot
from tracelake.lakehouse.reading import CONTROL_TYPES, EPISODE_OF, EventReader
from tracelake.lakehouse.schemas import SCHEMAS
from tracelake.stream.chain import is_trusted
from tracelake.stream.control_events import EpisodesPurged
from tracelake.stream.episode_events import TRACE_PREFIX, EpisodeEnded, Payload
from tracelake.stream.event import Event

_RUN_TYPES = [name for name in CONTROL_TYPES if name.startswith("run.")]
_STANDING = {"runs": (_RUN_TYPES, rows.run_rows), "incidents": (rows.INCIDENT_TYPES, rows.incident_rows)}
"""Later events change these small tables' rows, so a range gives all of them or none."""
_MAX_POSITIONS, _MAX_BYTES = 20_000, 64 * 2**20


@dataclass(frozen=True)
class Change:
    rows: pa.Table
    is_whole: bool = False
    """Whether the rows replace all of the table."""
    revised: Sequence[str] = ()
    """Episodes whose earlier rows go: traces that have got more spans, and those that were purged."""


class Derivation:
    def __init__(self, events: Snapshot, reader: EventReader) -> None:
        self._events, self._reader, self._trust, self._blobs = events, reader, reader.home.trust, reader.home.blobs

    def next_range(self, start: int, marks: list[int]) -> range:
        """It ends at the next watermark, so that it is wholly in a table or wholly not, or sooner to fit in memory."""
        stop = min([start + _MAX_POSITIONS, *(mark for mark in marks if mark > start)])
        query = """SELECT position, strlen(payload), if(starts_with(payload, '{"$blob":"'), payload[11:74], NULL)
                   FROM events WHERE position >= ? AND position < ? ORDER BY position"""
        room = _MAX_BYTES
        for position, size, blob in self._events.tuples(query, start, stop):
            room -= self._blobs.size(blob) if blob and blob.isalnum() else size or 0
            if room < 0:
                return range(start, position + 1)
        return range(start, stop)

    def changes(self, positions: range) -> dict[str, Change]:
        """Only for the tables that change."""
        found: dict[str, list[Row]] = defaultdict(list)
        query = f"SELECT DISTINCT {EPISODE_OF}, type FROM events WHERE position >= ? AND position < ?"
        arrived = self._events.tuples(query, positions.start, positions.stop)
        types = {kind for _, kind in arrived}
        revised = self._add_episodes({name for name, kind in arrived if kind not in CONTROL_TYPES}, positions, found)
        if not types.isdisjoint(rows.TABLED_TYPES):
            for event, payload in self._control(rows.TABLED_TYPES, positions):
                for name, row in rows.control_rows(event, payload):
                    found[name].append(row)
        changes = {name: Change(_as_table(name, each)) for name, each in found.items() if each}
        if EpisodesPurged.type in types:
            self._add_purges(positions, revised)
        changes |= {name: Change(_as_table(name, found[name]), revised=gone) for name, gone in revised.items() if gone}
        for name, (kinds, rows_of) in _STANDING.items():
            if not types.isdisjoint(kinds):
                standing = rows_of(list(self._control(kinds, range(positions.stop))))
                changes[name] = Change(_as_table(name, standing), is_whole=True)
        return changes

    def _add_episodes(self, touched: set[str], positions: range, found: dict[str, list[Row]]) -> dict[str, list[str]]:
        """An episode belongs to the position of whichever of its events arrived last. Returns whose rows must go."""
        traces = {name for name in touched if name.startswith(TRACE_PREFIX)}
        revised, lost = [], []
        for name, whole in self._reader.streams(self._events, traces | self._ended(touched - traces)).items():
            stream = [each for each in whole if each[0] < positions.stop]
            try:
                episode = self._reader.record_of(name, stream)
            except LostBlob as error:
                found["lost_blobs"].append({"episode_id": name, "blob": error.digest})
                lost.append(name)
                continue
            if episode and episode[0] in positions:
                for table, more in rows.of_episode(episode[1]).items():
                    found[table] += more
                if name in traces and any(
                    at < positions.start and is_trusted(each, self._trust) for at, each in stream
                ):
                    revised.append(name)
        # A trace may get the span whose blob is lost after others.
        revised += [name for name in lost if name in traces]
        return defaultdict(list, {table: [*revised] for table in rows.TRACE_TABLES}, lost_blobs=lost)

    def _add_purges(self, positions: range, revised: dict[str, list[str]]) -> None:
        """An episode's row in `episodes` gives way to what the first of its purges keeps."""

        def purged(among: range) -> set[str]:
            purges = (each for _, each in self._control([EpisodesPurged.type], among))
            return {name for each in purges if isinstance(each, EpisodesPurged) for name in each.episode_ids}

        new = purged(positions)
        for table in rows.CONTENT_TABLES:
            revised[table] += new
        revised["episodes"] += new - purged(range(positions.start))

    def _ended(self, names: set[str]) -> set[str]:
        if not names:
            return set()
        query = "SELECT DISTINCT stream_id FROM events WHERE type = ? AND stream_id BETWEEN ? AND ?"
        return names.intersection(
            name for (name,) in self._events.tuples(query, EpisodeEnded.type, min(names), max(names))
        )

    def _control(self, types: list[str], positions: range) -> Iterator[tuple[Event, Payload]]:
        return self._reader.trusted(self._events, types, positions)


def _as_table(name: str, found: list[Row]) -> pa.Table:
    # As one array of structs, Arrow reads the rows without coming back to Python for each column.
    return pa.Table.from_struct_array(pa.array(found, pa.struct(SCHEMAS[name])))
