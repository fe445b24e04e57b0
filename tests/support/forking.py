"""The `tracelake` command in a process that is forked from one with the slow libraries already imported.

Importing them takes longer than most tests' commands do. `spawn` and the wheel's tests start the real program.
"""

import atexit
import json
import multiprocessing
import os
import signal
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from pathlib import Path
from unittest.mock import patch

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["preloaded"])


def _started(*arguments):
    # The server reads no sys.path but this.
    with patch.dict(os.environ, PYTHONPATH=str(Path(__file__).parent)):
        forkserver.ensure_running()
    (process := PROCESSES.Process(target=_run, args=arguments)).start()
    return process


class Forked:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, arguments, environment):
        (out, their_out), (err, their_err) = PROCESSES.Pipe(duplex=False), PROCESSES.Pipe(duplex=False)
        with out, err, their_out, their_err:
            self._process = _started(arguments, environment, their_out, their_err)
            self.stdout, self.stderr = (os.fdopen(os.dup(each.fileno())) for each in (out, err))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stdout.close()
        self.stderr.close()
        self.wait(60)

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            self._give_up(timeout)
        return self.returncode

    def communicate(self, timeout=None):
        with self.stdout, self.stderr, ThreadPoolExecutor() as readers:
            try:
                texts = tuple(readers.map(lambda stream: stream.read(), (self.stdout, self.stderr), timeout=timeout))
            except TimeoutError:
                self._give_up(timeout)
        self.wait(timeout)
        return texts

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self._process.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _give_up(self, timeout):
        """Its children may hold the pipes too."""
        os.killpg(self._process.pid, signal.SIGKILL)
        raise subprocess.TimeoutExpired("tracelake", timeout)


@contextmanager
def forked_for_shells():
    """Variables under which a shell's `tracelake` is forked too."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            request, streams, *_ = socket.recv_fds(self.request, 2**20, 2)
            with Connection(streams[0]) as out, Connection(streams[1]) as err:
                process = _started(*json.loads(request), out, err)
            process.join()
            self.request.send(b"%d" % process.exitcode)

    class Server(socketserver.ThreadingUnixStreamServer):
        socket_type = socket.SOCK_SEQPACKET

    with tempfile.TemporaryDirectory() as folder, Server(f"{folder}/socket", Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        folders = Path(__file__).with_name("bin"), Path(sys.executable).parent, os.environ["PATH"]
        try:
            yield {"FORKING_SOCKET": server.server_address, "PATH": ":".join(map(str, folders))}
        finally:
            server.shutdown()


def _run(arguments, environment, out, err):
    from tracelake.cli.main import main

    os.setpgrp()
    for number, pipe in enumerate((out, err), 1):
        os.dup2(pipe.fileno(), number)
        pipe.close()
    sys.stdout = os.fdopen(1, "w", closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(environment.get("PWD", ".") if "FORKING_SOCKET" in environment else ".")
    sys.path[:0] = filter(None, environment["PYTHONPATH"].split(":"))
    sys.argv = ["tracelake", *arguments]
    try:
        main()
    finally:
        atexit._run_exitfuncs()
