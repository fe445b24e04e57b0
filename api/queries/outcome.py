"""What a run has shown, as its page opens with it."""

import json
from contextlib import suppress

from tracelake.api.queries.lineage import all_policies
from tracelake.api.queries.remembered import RESULTS, remembered
from tracelake.core.errors import BadInput
from tracelake.evaluation.report.results import Results
from tracelake.evaluation.report.verdict import verdict
from tracelake.lakehouse.query import Row, Snapshot
from tracelake.replay.corrections.withdrawal import last_clean
from tracelake.stream.home import Home


def outcome(home: Home, snapshot: Snapshot, run: Row) -> Row:
    """The figures are the tables' of now. The checks are the report's, since they read every task again."""
    checks = (stored_report(home, run) or {}).get("checks", {})
    incidents = snapshot.rows("FROM incidents WHERE run_id = ? AND status = 'open' ORDER BY time", run["run_id"])
    found = None
    if run["status"] == "completed":
        claim = remembered(snapshot, RESULTS, ("claim", run["run_id"]), lambda: _claim(snapshot, run["run_id"]))
        found = verdict(
            claim, checks, [each["policy_version"] for each in run["evaluations"] if each["tainted"]], incidents
        )
    policies = all_policies(home, snapshot) if run["tainted_from"] is not None else []
    resume_from = last_clean(home, policies, [p for p in policies if p["ways"] and p["run_id"] == run["run_id"]])
    return {"verdict": found, "checks": checks, "incidents": incidents, "resume_from": resume_from}


def _claim(snapshot: Snapshot, run_id: str) -> Row:
    results = Results(snapshot, run_id)
    return {"status": "completed", "results": results.by_arm(), "comparisons": results.comparisons()}


def stored_report(home: Home, run: Row) -> Row | None:
    """None unless this machine has one from after the run's last end."""
    with suppress(OSError, ValueError, BadInput):
        report: Row = json.loads((home.run_folder(run["run_id"]) / "report.json").read_bytes())
        then = report["claim"]["status"], report["budget"]["run_attempts"]
        return report if run["ended_at"] and then == (run["status"], run["attempts"]) else None
    return None
