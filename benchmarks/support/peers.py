"""Installing a peer apart from tracelake, and running servers on loopback."""

import os
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tracelake.core.files import cache_folder

_START_SECONDS = 180


def installed(*wanted: str) -> Path:
    """The `bin` folder of a virtual environment with these packages, made on first use."""
    folder = cache_folder() / "peers" / "-".join(wanted)
    if not (folder / "ready").exists():
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--clear", "--python", sys.executable, folder], check=True)
        subprocess.run([*uv, "pip", "install", "--python", folder / "bin" / "python", *wanted], check=True)
        (folder / "ready").touch()
    return folder / "bin"


def node_command(script: Path, *wanted: str) -> list:
    """Runs a copy of the script beside these npm packages, which are installed on first use."""
    if not (copy := cache_folder() / "peers" / wanted[0] / script.name).exists():
        options = ["--prefix", copy.parent, "--ignore-scripts", "--no-audit", "--no-fund", "--silent"]
        subprocess.run(["npm", "install", *options, *wanted], check=True)
    return ["node", shutil.copy(script, copy)]


@contextmanager
def running(command: list, ready_url: str, output: Path, **variables: str) -> Iterator[subprocess.Popen]:
    with output.open("wb") as file:
        process = subprocess.Popen(
            command, env=os.environ | variables, cwd=output.parent, stdout=file, stderr=file, start_new_session=True
        )
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not _answers(ready_url):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{output.read_text()[-2000:]}")
            time.sleep(0.2)
        yield process
    finally:
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, number)
                process.wait(20)


def _answers(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(url, timeout=5):
        return True
    return False
