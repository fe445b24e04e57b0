import subprocess
import sys
from pathlib import Path

from commands import SUPPORT, TOY_EXPERIMENT, environment
from playing import sql
from running import from_folder


def test_a_run_ends_at_once_and_says_why_when_only_a_follower_fails(lake, toy_model):
    torchrun = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node=2", "--rdzv-backend=c10d"]
    loopback = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    settings = [f"--set={each}" for each in from_folder(toy_model)]
    command = [*torchrun, *loopback, Path(SUPPORT, "failing_rank.py"), "run", TOY_EXPERIMENT, *settings]
    variables = environment(lake.home.path, GLOO_SOCKET_IFNAME="lo")
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1
    assert "error: rank 1 failed: its disk is full" in done.stderr, done.stderr
    lake.refresh()
    assert sql(lake, "SELECT status, reason FROM runs") == [("failed", "rank 1 failed: its disk is full")]
