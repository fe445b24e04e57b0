"""Running `tracelake` as a user does, in a process of its own."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from forking import PYTHON, Forked

SUPPORT = str(Path(__file__).parent)
TOY_EXPERIMENT = str(Path(SUPPORT, "toy.toml"))
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def environment(home, **more):
    return os.environ | {"TRACELAKE_HOME": str(home), "PYTHONPATH": SUPPORT, "OMP_NUM_THREADS": "1"} | more


def spawn(home, *arguments, **variables):
    command = [Path(sys.executable).with_name("tracelake"), *map(str, arguments)]
    return subprocess.Popen(command, env=environment(home, **variables), **PIPES)


def fork(home, *arguments, **variables):
    # Not by its first line, since a test may change PATH.
    command = [sys.executable, "-IS", PYTHON.with_name("tracelake"), *map(str, arguments)]
    return Forked(command, env=environment(home, **variables), stdin=subprocess.DEVNULL, **PIPES)


def torchrun(home, *arguments):
    """With two ranks, on loopback."""
    command = [PYTHON, Path(sys.executable).with_name("torchrun"), "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", *arguments]
    variables = environment(home, GLOO_SOCKET_IFNAME="lo", PYTHON_EXEC=str(PYTHON))
    return subprocess.run(command, env=variables, timeout=300, **PIPES)


def tracelake(home, *arguments, exits=0, **variables):
    # Only a new interpreter reads its own variables.
    start = spawn if any(name.startswith("PYTHON") and name != "PYTHONPATH" for name in variables) else fork
    process = start(home, *arguments, **variables)
    stdout, stderr = process.communicate(timeout=600)
    assert process.returncode == exits, stdout + stderr
    assert "Traceback" not in stderr, stderr
    return subprocess.CompletedProcess(arguments, exits, stdout, stderr)


def shell(script, folder, variables):
    variables = variables | {"PATH": f"{PYTHON.parent}:{Path(sys.executable).parent}:{os.environ['PATH']}"}
    return subprocess.run(["bash", "-ec", script], cwd=folder, env=variables, timeout=600, **PIPES)


def as_json(home, *arguments, **options):
    return json.loads(tracelake(home, *arguments, "--json", **options).stdout)


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while True:
        began = time.thread_time()
        if result := condition():
            return result
        assert time.monotonic() < deadline, "the condition never held"
        # One that reads a whole log would otherwise take a core from what it waits for.
        time.sleep(max(0.02, 2 * (time.thread_time() - began)))
