"""What has not ended, and has no process any more. No event can say so, since a killed process writes none."""

import shlex
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from tracelake.core.errors import BadInput, LogGap, LogUnavailable, MalformedEvent
from tracelake.core.leases import FileLocks
from tracelake.lakehouse.query import Row, Snapshot
from tracelake.lakehouse.reading import EventReader
from tracelake.lakehouse.table import Table
from tracelake.lakehouse.tables import Tables
from tracelake.lakehouse.watermarks import POSITION, stored_offsets
from tracelake.stream.chain import chain_so_far
from tracelake.stream.control_events import RunEnded, RunResumed
from tracelake.stream.episode_events import EpisodeEnded, EpisodeStarted
from tracelake.stream.episode_record import EpisodeRecord
from tracelake.stream.home import Home
from tracelake.stream.payloads import read_payload
from tracelake.stream.watch import trusted_records

SILENT_FOR = timedelta(hours=6)
"""After so long an episode is given up, if there is no way to ask after its process."""
UNENDED = {
    "running": "It has not ended.",
    "lost": "It never ended, and the process that was recording it is gone.",
}
_UNFINISHED = EpisodeEnded(status="truncated", stop_reason="not ended")
_CHANGES = [RunEnded.type, RunResumed.type]


class LostRuns:
    def __init__(self, lake: Tables, *, asks_the_log: bool = True) -> None:
        self._lake, self._asks_the_log = lake, asks_the_log
        self._unended: tuple[Table | None, list[tuple[str, int]]] = None, []
        self._lost_until: dict[tuple[str, int], float] = {}

    def among(self, runs: Table) -> list[str]:
        """Those that this version of the table has as running."""
        home, now, unended = self._lake.home, time.monotonic(), self._running(runs)
        # Asking a bucket is slow, and its answer is only good to within a lease anyway.
        unheld = [each for each in unended if self._lost_until.get(each, 0) <= now and _is_unheld(home, each[0])]
        if unheld:
            # A run records its end before it lets go, so this comes second.
            with suppress(LogGap, LogUnavailable):
                changed = self._changed_since(runs)
                self._lost_until |= {each: now + home.leases.lapse_seconds for each in unheld if each[0] not in changed}
        return [each[0] for each in unended if self._lost_until.get(each, 0) > now]

    def _running(self, runs: Table) -> list[tuple[str, int]]:
        known, found = self._unended
        if known is not runs:
            with Snapshot([runs]) as snapshot:
                found = snapshot.tuples("SELECT run_id, attempts FROM runs WHERE status = 'running' ORDER BY ALL")
            self._unended = runs, found
        return found

    def _changed_since(self, runs: Table) -> set[str | None]:
        home, events = self._lake.home, self._lake.table("events")
        with Snapshot([events]) as snapshot:
            found = [*self._lake.reader.trusted(snapshot, _CHANGES, range(runs.mark(POSITION), 2**62))]
        if self._asks_the_log:
            for batch in home.log.scan(stored_offsets(events, home.log, home.log.bounds())):
                found += trusted_records((each.value for each in batch.records), _CHANGES, home)
        return {event.run_id for event, _ in found}


def lost_episodes(reader: EventReader, snapshot: Snapshot, unended: Sequence[Row]) -> set[str]:
    """Each row has an `episode_id`, its `run_id`, and a `time` at which it was heard from."""
    lost, long_ago = set[str](), datetime.now(UTC) - SILENT_FOR
    if any(each["run_id"] for each in unended):
        stopped = {name for (name,) in snapshot.tuples("SELECT run_id FROM runs WHERE status IN ('lost', 'failed')")}
        in_runs = (each for each in unended if each["run_id"])
        lost |= {each["episode_id"] for each in in_runs if each["run_id"] in stopped or each["time"] < long_ago}
    if alone := {each["episode_id"]: each["time"] for each in unended if not each["run_id"]}:
        home, locks = reader.home, FileLocks(reader.home.path)
        query = "FROM events WHERE type = ? AND stream_id IN ?"
        for _, event in reader.intact(snapshot.rows(query, EpisodeStarted.type, [*alone])):
            lock = None
            with suppress(MalformedEvent):
                started = read_payload(event, home.blobs)
                lock = isinstance(started, EpisodeStarted) and started.recorder and home.recorder_lock(started.recorder)
            # The file is missing if the recorder is on another machine.
            if not locks.is_held(lock) if lock and (home.path / lock).exists() else alone[event.stream_id] < long_ago:
                lost.add(event.stream_id)
    return lost


def unended_episode(reader: EventReader, snapshot: Snapshot, episode_id: str) -> tuple[EpisodeRecord, str] | None:
    """What there is of one that has no whole record, and its state in `UNENDED`. None if its events are at fault."""
    if snapshot.tuples("SELECT 1 FROM stored_episodes WHERE episode_id = ?", episode_id):
        return None
    stream = reader.streams(snapshot, [episode_id]).get(episode_id, [])
    chain = chain_so_far([event for _, event in stream if event.type != EpisodeEnded.type], reader.home.trust)
    if not chain or chain[0].type != EpisodeStarted.type:
        return None
    heard = {"episode_id": episode_id, "run_id": chain[0].run_id, "time": max(event.time for _, event in stream)}
    state = "lost" if lost_episodes(reader, snapshot, [heard]) else "running"
    return EpisodeRecord.of(chain, reader.home.blobs, _UNFINISHED), state


def way_on(run: Row) -> str | None:
    """The command that goes on with a run that stopped. An evaluation has none."""
    is_stopped = run["status"] in ("lost", "failed") and run["kind"] == "training"
    return f"tracelake resume {shlex.quote(run['run_id'])}" if is_stopped else None


def _is_unheld(home: Home, run_id: str) -> bool:
    with suppress(BadInput, OSError):
        # Homes with tables of their own may share a topic, and a lock in another's folder cannot be seen.
        is_elsewhere = (
            home.locations.kafka and home.files.uri == str(home.path) and not home.run_folder(run_id).exists()
        )
        return not is_elsewhere and not home.is_run_alive(run_id)
    return False
