"""Each decision as it stands now, by the code of `release check`."""

import json
import threading
from concurrent.futures import Future, wait

from tracelake.api.queries.remembered import LINEAGE, RESULTS, bind_tainted, remembered, remembered_rows
from tracelake.core.background import in_background
from tracelake.core.errors import TracelakeError
from tracelake.evaluation import release_limits
from tracelake.evaluation.examination import incident_faults, objections
from tracelake.evaluation.release_state import causes, next_steps
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.query import Row, Snapshot
from tracelake.lakehouse.run_history import as_signed
from tracelake.replay.sources import Sources

_RELEASES = """
    SELECT release_id, status, policy_version, run_id, step, reasons, thresholds, figures, time,
        len(episode_ids) AS episodes, number = max(number) OVER (PARTITION BY policy_version) AS is_last
    FROM releases LEFT JOIN policies USING (policy_version) WHERE $1 IS NULL OR policy_version = $1
    ORDER BY time DESC"""
_EVIDENCE = """
    SELECT release_id, list(DISTINCT run_id ORDER BY run_id)
    FROM (SELECT release_id, unnest(episode_ids) AS episode_id FROM stored_releases) JOIN evaluated USING (episode_id)
    GROUP BY ALL"""
_DECIDED = """
    SELECT policy_version FROM policies SEMI JOIN stored_releases USING (policy_version)
    WHERE run_id = ? ORDER BY step DESC"""
_VIEW_READS = *LINEAGE, "stored_releases", "rescores", "incidents"
_CHECK_READS = "releases", "incidents", "withdrawals", "rescores", "capabilities"
_ALSO_READ = """
    SELECT (SELECT count(*) FROM stored_evaluations WHERE split = 'test'), count(DISTINCT (environment, revisions))
    FROM stored_episodes"""


class Releases:
    """A check takes longer than a page may. So it runs aside, and its outcome serves until what it read changes."""

    def __init__(self, lake: Lake) -> None:
        self._lake = _AsStored(lake.home, lake.reader.assemble)
        self._checks: dict[str, tuple[object, Future[list[str]]]] = {}
        self._starting, self._checking = threading.Lock(), threading.Lock()

    def of(self, snapshot: Snapshot, version: str | None = None, *, patience: float) -> list[Row]:
        """One whose check is not done after `patience` seconds has the status `checking`, and never `released`."""
        bind_tainted(snapshot)
        if not (rows := remembered_rows(snapshot, _VIEW_READS, _RELEASES, version)):
            return []
        evidence = dict(snapshot.tuples(_EVIDENCE))
        read = *map(self._lake.table, _CHECK_READS), remembered_rows(snapshot, RESULTS, _ALSO_READ)
        checks = {row["release_id"]: self._check(row, read) for row in rows if row["is_last"]}
        wait(checks.values(), patience)
        told = remembered(snapshot, _VIEW_READS, ("causes", version), lambda: [self._told(snapshot, r) for r in rows])
        for row, known in zip(rows, told, strict=True):
            check = checks.get(row["release_id"])
            found = self._outcome(row["release_id"], check) if check and check.done() else None
            if row["status"] == "released":
                row["status"] = "checking" if found is None else "held" if found else "released"
            row |= known | {"is_checked": found is not None} | ({} if found is None else {"objections": found})
            row["lifted"] = release_limits.lifted(json.loads(row["thresholds"]))
            row["evidence_runs"] = evidence.get(row["release_id"], [])
        return rows

    def of_run(self, snapshot: Snapshot, run_id: str, *, patience: float) -> list[Row]:
        """The last decision on each of its policies, from the latest step back."""
        decided = (self.of(snapshot, version, patience=patience) for (version,) in snapshot.tuples(_DECIDED, run_id))
        return [row for rows in decided for row in rows if row["is_last"]]

    def _told(self, snapshot: Snapshot, row: Row) -> Row:
        """What the tables tell without a check."""
        has_causes = row["status"] == "void" or (row["is_last"] and row["status"] != "released")
        is_held = row["is_last"] and row["status"] == "held"
        return {
            "objections": [*incident_faults(snapshot.rows("FROM incidents ORDER BY time"))] if is_held else [],
            "causes": causes(snapshot, row["release_id"]) if has_causes else [],
            "next_steps": next_steps(self._lake.home, snapshot, row["policy_version"]) if row["is_last"] else [],
        }

    def _check(self, row: Row, read: object) -> Future[list[str]]:
        with self._starting:
            known = self._checks.get(name := row["release_id"])
            if not known or (known[0] != read and known[1].done()):
                self._checks[name] = known = read, in_background(lambda: self._checked(row), daemon=False)[0]
        # One that is still under way began too early to count.
        return known[1] if known[0] == read else Future()

    def _checked(self, row: Row) -> list[str]:
        if row["status"] == "refused":
            return []
        with self._checking:
            if not threading.main_thread().is_alive():
                raise TracelakeError("the server is stopping")
            return objections(self._lake, as_signed(self._lake, row) if row["run_id"] else None, Sources(self._lake))

    def _outcome(self, release_id: str, check: Future[list[str]]) -> list[str]:
        try:
            return check.result()
        except TracelakeError as error:
            # The cause may pass, so the next reader tries again.
            with self._starting:
                self._checks.pop(release_id, None)
            return [f"it could not be checked: {error}"]


class _AsStored(Lake):
    """The page that asks has had the tables brought up to date."""

    def refresh(self, *, events_only: bool = False) -> None:
        pass

    def finish_building(self) -> None:
        raise TracelakeError("the tables are being built again")


def measures(release: Row) -> dict[str, list[release_limits.Measure]]:
    """Under the name of each environment, and then of general capability."""
    figures, limits = json.loads(release["figures"]), json.loads(release["thresholds"])
    found = {}
    for name, each in figures.get("environments", {}).items():
        found[name] = [*release_limits.environment_measures(each, limits)]
        found[name] += [release_limits.injection_measure(each, limits)] if "injected_tasks" in each else []
    kept = [*release_limits.capability_measures(figures["capability"], limits)] if figures.get("capability") else []
    return found | ({"General capability": kept} if kept else {})
