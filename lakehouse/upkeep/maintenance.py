"""The clean-up that goes with keeping the tables up to date. It never touches an event, a blob or a checkpoint."""

import time
from collections.abc import Collection, Iterator
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial

from tracelake.core.errors import BadInput, LogGap, TracelakeError
from tracelake.core.leases import Lease
from tracelake.lakehouse.materializer.erasure import MAINTENANCE_LOCK
from tracelake.lakehouse.materializer.events_to_tables import materialize
from tracelake.lakehouse.schemas import SCHEMAS
from tracelake.lakehouse.tables import Tables
from tracelake.lakehouse.upkeep.vacuum import vacuum
from tracelake.lakehouse.watermarks import stored_offsets
from tracelake.stream.home import Home
from tracelake.stream.log.embedded import EmbeddedLog

_PACE_SECONDS = 15
_MAINTENANCE_SECONDS = 1800
_QUIET_SECONDS = 120
# For `tail`, which reads only the log.
_RECORDS_KEPT = 200


def keep_up(lake: Tables, partitions: Collection[int] | None = None) -> None:
    """Materialize, and clean up if nobody has for a while."""
    materialize(lake, partitions)
    if lake.home.is_read_only:
        return
    marker = lake.home.path / MAINTENANCE_LOCK
    if not marker.exists():
        marker.touch()
    elif time.time() - marker.stat().st_mtime > _MAINTENANCE_SECONDS:
        with lake.home.leases.attempt(MAINTENANCE_LOCK) as lease:
            marker.touch()
            if lease:
                _clean_up(lake, lease, everything=False)
    if _log_is_at_rest(lake.home):
        with lake.home.leases.attempt(MAINTENANCE_LOCK) as held:
            if held and (log := lake.home.embedded_log()):
                with closing(log):
                    _trim(lake, log, _read_up_to(lake, log) - _RECORDS_KEPT)


def maintain(lake: Tables, *, everything: bool) -> None:
    """Now, and with compaction. `everything` keeps no old version, and no record that the tables have."""
    if everything:
        require_no_run(lake.home, "--all")
    materialize(lake)
    with lake.home.leases.holding(MAINTENANCE_LOCK) as lease:
        for name in SCHEMAS:
            lake.table(name).compact()
        _clean_up(lake, lease, everything=everything)


def require_no_run(home: Home, purpose: str) -> None:
    if running := home.live_runs():
        raise TracelakeError(f"{purpose} removes files that run {running[0]} may be reading; stop it first")


def rounds(lake: Tables, *, shared: bool) -> Iterator[str | None]:
    """Keep up once for each item, which says why that failed, if it did.

    It outlasts an outage or a full disk, but not a gap.

    With `shared`, it reads only the partitions that Kafka gives it among the materializers.
    """
    while True:
        try:
            lake.home.reload()
            keep_up(lake, lake.home.log.share() if shared else None)
            trouble = None
        except (LogGap, BadInput):
            raise
        except (TracelakeError, OSError) as error:
            trouble = f"{error}. Trying again."
        yield trouble


class ThrottledSync:
    """For a process that writes often, and so brings the derived tables up to date only now and then."""

    def __init__(self, lake: Tables) -> None:
        self._lake, self._due = lake, 0.0

    def keep_up(self) -> None:
        if time.monotonic() >= self._due:
            self._lake.home.tables.outlast(partial(keep_up, self._lake))
            self._due = time.monotonic() + _PACE_SECONDS


def _log_is_at_rest(home: Home) -> bool:
    """Then it need not keep what the tables hold too, at several times their size."""
    if home.locations.kafka or "log_hours" in home.settings.maintenance.model_fields_set:
        return False
    if len(home.log.bounds()[0]) <= 2 * _RECORDS_KEPT:
        return False
    # Merely opening the log makes an empty write-ahead file.
    files = [each.stat() for name in ("log.sqlite", "log.sqlite-wal") if (each := home.path / name).exists()]
    is_quiet = all(time.time() - each.st_mtime > _QUIET_SECONDS for each in files if each.st_size)
    # A learner may read its episodes only after a long update.
    return is_quiet and not home.live_runs()


def _read_up_to(lake: Tables, log: EmbeddedLog) -> int:
    return stored_offsets(lake.table("events"), log, [0])[0]


def _trim(lake: Tables, log: EmbeddedLog, first: int) -> None:
    if first > log.starts()[0]:
        # From here on the tables hold the only copy.
        lake.home.tables.sync()
        log.trim(first)


def _clean_up(lake: Tables, lease: Lease, *, everything: bool) -> None:
    settings = lake.home.settings.maintenance
    for name in SCHEMAS:
        vacuum(partial(lake.table, name), lease, settings.table_hours, everything=everything)
    if log := lake.home.embedded_log():
        with closing(log):
            first = _read_up_to(lake, log)
            if not everything:
                # A span's time is its sender's, and one far in the future must not hold the log until then.
                now, age = datetime.now(UTC), timedelta(hours=settings.log_hours)
                query = 'SELECT least(min("offset"), ?) AS first FROM events WHERE log = ? AND time BETWEEN ? AND ?'
                with lake.stored("events") as snapshot:
                    [(first,)] = snapshot.tuples(query, first, log.name, now - age, now + age)
            _trim(lake, log, first)
            if everything:
                log.rewrite()
