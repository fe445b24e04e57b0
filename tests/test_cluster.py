"""A short run of benchmarks/cluster.py."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
KINDS = ["cut_from_all", "kill_broker", "bucket_away", "kill_worker", "second_learner_in_a_cut", "skew_clock"]


def test_a_run_on_a_cluster_goes_through_faults_by_itself_and_each_count_can_fail(tmp_path):
    # With this seed they come in two waves of three.
    options = ["--json", "--seed=7", f"--folder={tmp_path}", f"--faults={len(KINDS)}", "--kinds", *KINDS]
    command = [sys.executable, BENCHMARKS / "cluster.py", *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stdout + done.stderr
    figures = json.loads(done.stdout)
    assert figures["kinds"] == dict.fromkeys(KINDS, 1)
    assert [figures[name] for name in ("lost", "doubled", "restarts_by_hand", "ratio")] == [0, 0, 0, 1]

    counts = runpy.run_path(BENCHMARKS / "support" / "cluster_counts.py")
    lines, evidence = (
        counts["Notes"](tmp_path / "notes").refresh(),
        json.loads((tmp_path / "evidence.json").read_text()),
    )
    stored, tables = evidence["stored"], evidence["tables"]

    def count(lines=lines, **changes):
        found = counts["count"](lines, **evidence | changes)
        assert not found["counts_hold"]
        return found

    def twice(table):
        return tables | {table: tables[table] + tables[table][:1]}

    def ending(**changes):
        ends = [row for row in stored if row["type"] == "episode.ended"]
        changed = [row | {"payload": json.dumps(json.loads(row["payload"]) | changes)} for row in ends]
        return [row for row in stored if row["type"] != "episode.ended"] + changed

    assert count(stored=[row for row in stored if row["type"] != "run.started"])["lost"] == 1
    assert count(stored=stored + stored[:1])["doubled"] == 1
    assert count(tables=twice("updates"))["updates_not_once"] == 1
    assert count(tables=twice("samples"))["assignments_not_once"] == 1
    assert count(tables=twice("evaluated"))["assignments_not_once"] == 1
    assert (
        count(sorted(lines, key=lambda line: "tool_of" not in line))["tools_before_acknowledgement"] == figures["tools"]
    )
    assert count(stored=ending(reward=None))["spoiled_yet_graded"]
    assert count(stored=ending(stop_reason="time_limit"))["spoiled_yet_graded"]
