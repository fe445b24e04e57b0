"""A real `transformers serve`, on loopback."""

import json
import socket
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

from commands import environment, wait_for


@contextmanager
def serving_model(folder, scratch):
    """Gives the server's base URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", folder, "--host=127.0.0.1", f"--port={port}"]
    quiet = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def is_up():
        assert server.poll() is None, (scratch / "server.log").read_text()
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
            return True

    with (
        (scratch / "server.log").open("w") as log,
        subprocess.Popen(command, env=environment(scratch, **quiet), stdout=log, stderr=log) as server,
    ):
        try:
            wait_for(is_up)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def complete(url, **body):
    headers = {"Content-Type": "application/json"}
    with urllib.request.urlopen(
        urllib.request.Request(f"{url}/chat/completions", json.dumps(body).encode(), headers)
    ) as reply:
        return json.load(reply)
