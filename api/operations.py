"""Looking after a home."""

import time
from contextlib import suppress
from pathlib import Path

from tracelake.api.reader import Reader
from tracelake.api.traces import StrPath
from tracelake.core.display import counted
from tracelake.lakehouse.audit.tables import AuditReport, audit
from tracelake.lakehouse.materializer import log_to_events
from tracelake.lakehouse.query import Row
from tracelake.lakehouse.status import sizes
from tracelake.lakehouse.upkeep import backup, dead_letters, maintenance
from tracelake.lakehouse.views import spark_script
from tracelake.rollout import incidents
from tracelake.stream.episode_record import EpisodeRecord


class Operations(Reader):
    def audit(self) -> AuditReport:
        """Check chains, signatures, tables and data quality."""
        self.home.reload()
        return audit(self._lake, None if self.home.is_read_only else self.home.path / "audit" / "index.html")

    def maintain(self, *, everything: bool = False) -> tuple[dict[str, int], dict[str, int]]:
        """Compact and clean up now. Returns the sizes before and after."""
        with self._writing() as lake:
            before = sizes(self.home)
            maintenance.maintain(lake, everything=everything)
        return before, sizes(self.home)

    def materialize(self, *, skip_gap: bool = False) -> int:
        """Bring the Delta tables up to date, for other tools. Returns the number of events."""
        for gap in log_to_events.skip_gap(self._lake) if skip_gap else ():
            self._note(f"warning: {gap}")
        maintenance.keep_up(self._lake)
        return self._lake.length

    def materialize_until_interrupted(self, interval: float) -> int:
        said = None
        with suppress(KeyboardInterrupt):
            for trouble in maintenance.rounds(self._lake, shared=True):
                if (news := f"warning: {trouble}" if trouble else f"{counted(self._lake.length, 'event')}") != said:
                    self._note(said := news)
                time.sleep(interval)
        return self._lake.length

    def back_up(self, out: StrPath) -> backup.Manifest:
        return backup.back_up(self._lake, Path(out))

    def retry_dead_letters(self) -> tuple[int, int]:
        """Returns how many were recovered, and how many still cannot be read."""
        with self._writing() as lake:
            recovered = dead_letters.retry(lake)
        return recovered, sum(1 for _ in dead_letters.unsettled(lake))

    def discard_dead_letters(self, reason: str) -> int:
        with self._writing() as lake:
            return dead_letters.discard(lake, reason)

    def spark_views(self) -> str:
        return spark_script(self._reading().home.stored_tables)

    def incidents(self) -> list[Row]:
        with self._writing() as lake:
            return incidents.incidents(lake)

    def incident(self, incident_id: str) -> tuple[Row, EpisodeRecord | None]:
        """With its quarantined episode."""
        incident = incidents.find_incident(self._lake, incident_id)
        return incident, self._lake.records([incident["episode_id"]]).get(incident["episode_id"])

    def close_incident(self, incident_id: str, reason: str) -> Row:
        with self._writing() as lake:
            return incidents.close_incident(lake, incident_id, reason)
