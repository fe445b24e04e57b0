"""Running `tracelake` as a user does, in a process of its own."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from forking import Forked, forked_for_shells

SUPPORT = str(Path(__file__).parent)
TOY_EXPERIMENT = str(Path(SUPPORT, "toy.toml"))


def environment(home, **more):
    return os.environ | {"TRACELAKE_HOME": str(home), "PYTHONPATH": SUPPORT, "OMP_NUM_THREADS": "1"} | more


def spawn(home, *arguments, **variables):
    command = [Path(sys.executable).with_name("tracelake"), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment(home, **variables), text=True, **pipes)


def fork(home, *arguments, **variables):
    return Forked([*map(str, arguments)], environment(home, **variables))


def tracelake(home, *arguments, exits=0, **variables):
    # Only a new interpreter reads its own variables.
    start = spawn if any(name.startswith("PYTHON") and name != "PYTHONPATH" for name in variables) else fork
    process = start(home, *arguments, **variables)
    stdout, stderr = process.communicate(timeout=600)
    assert process.returncode == exits, stdout + stderr
    assert "Traceback" not in stderr, stderr
    return subprocess.CompletedProcess(arguments, exits, stdout, stderr)


def shell(script, folder, variables):
    with forked_for_shells() as forking:
        command, variables = ["bash", "-ec", script], variables | forking
        return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=600)


def as_json(home, *arguments, **options):
    return json.loads(tracelake(home, *arguments, "--json", **options).stdout)


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result
