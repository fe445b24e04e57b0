"""A short run of benchmarks/faults.py."""

import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "faults.py"


def storm(*options):
    done = subprocess.run([sys.executable, SCRIPT, "--json", *options], capture_output=True, text=True, timeout=600)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def test_every_kind_of_fault_on_both_logs_loses_and_doubles_nothing():
    status, figures = storm("--faults=18")
    assert (status, figures["ratio"]) == (0, 1), figures
    assert len(figures["kafka"]["faults"]) == 9


def test_without_the_offset_check_it_fails():
    status, figures = storm("--faults=8", "--logs=embedded", "--offset-check=off")
    assert status == 1 and figures["embedded"]["doubled"] > 0
