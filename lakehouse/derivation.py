"""The derived tables' share of a range of positions in `events`. Any cut of the ranges gives the same rows."""

from collections.abc import Iterator
from contextlib import suppress

import pyarrow as pa

from tracelake.lakehouse import rows
from tracelake.lakehouse.lake import CONTROL_TYPES, Checked, read_streams, read_trusted
from tracelake.lakehouse.query import Row, Snapshot
from tracelake.lakehouse.schemas import DERIVED, SCHEMAS
from tracelake.stream.blobs import Blobs
from tracelake.stream.chain import signed_chain
from tracelake.stream.episode_events import EpisodeEnded, Payload
from tracelake.stream.errors import MalformedEvent
from tracelake.stream.event import Event
from tracelake.stream.keys import Trust
from tracelake.stream.recording import Recording

REWRITTEN = ("runs", "incidents")
"""Later events change these small tables' rows, so each range gives all of them."""
_RUN_TYPES = [name for name in CONTROL_TYPES if name.startswith("run.")]
_MAX_POSITIONS = 20_000


def next_range(start: int, marks: list[int]) -> range:
    """From `start` up to the next table's watermark, so that a range is wholly in a table or wholly not."""
    return range(start, min([start + _MAX_POSITIONS, *(mark for mark in marks if mark > start)]))


class Derivation:
    def __init__(self, events: Snapshot, trust: Trust, blobs: Blobs, checked: Checked | None = None) -> None:
        self._events, self._trust, self._blobs, self._checked = events, trust, blobs, checked

    def tables(self, positions: range) -> dict[str, pa.Table]:
        found: dict[str, list[Row]] = {name: [] for name in DERIVED}
        for recording in self._completed_in(positions):
            found["episodes"].append(rows.episode_row(recording))
            found["turns"] += rows.turn_rows(recording)
            found["steps"] += rows.step_rows(recording)
            found["trajectories"] += rows.trajectory_rows(recording)
        for event, payload in self._control(rows.TABLED_TYPES, positions):
            for name, row in rows.control_rows(event, payload):
                found[name].append(row)
        standing = list(self._control([*_RUN_TYPES, *rows.INCIDENT_TYPES], range(positions.stop)))
        found["runs"], found["incidents"] = rows.run_rows(standing), rows.incident_rows(standing)
        return {name: pa.Table.from_pylist(each, SCHEMAS[name]) for name, each in found.items()}

    def _completed_in(self, positions: range) -> Iterator[Recording]:
        """An episode belongs to the position of whichever of its events arrived last."""
        touched = """SELECT DISTINCT stream_id FROM events
                     WHERE position >= ? AND position < ? AND type NOT IN ?"""
        query = f"SELECT DISTINCT stream_id FROM events WHERE type = ? AND stream_id IN ({touched})"
        ended = self._events.rows(query, EpisodeEnded.type, positions.start, positions.stop, CONTROL_TYPES)
        for stream in read_streams(self._events, [row["stream_id"] for row in ended], self._checked).values():
            arrival = {event.hash: position for position, event in reversed(stream)}
            chain = signed_chain([event for _, event in stream], self._trust)
            if chain and max(arrival[event.hash] for event in chain) in positions:
                # An episode that cannot be read must not hold up the others. `audit` reports it.
                with suppress(MalformedEvent):
                    yield Recording.of(chain, self._blobs)

    def _control(self, types: list[str], positions: range) -> Iterator[tuple[Event, Payload]]:
        return read_trusted(self._events, types, positions, self._trust, self._blobs)
