from pathlib import Path

from commands import SUPPORT, TOY_EXPERIMENT, torchrun
from playing import sql
from running import from_folder


def test_a_run_ends_at_once_and_says_why_when_only_a_follower_fails(lake, toy_model):
    settings = [f"--set={each}" for each in from_folder(toy_model)]
    done = torchrun(lake.home.path, Path(SUPPORT, "failing_rank.py"), "run", TOY_EXPERIMENT, *settings)
    assert done.returncode == 1
    assert "error: rank 1 failed: its disk is full" in done.stderr, done.stderr
    lake.refresh()
    assert sql(lake, "SELECT status, reason FROM runs") == [("failed", "rank 1 failed: its disk is full")]
