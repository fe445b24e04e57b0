"""A server that imports the slow libraries once, and forks a process for each program that a test starts.

`bin/forked` takes Python's arguments and stands in for that process: it hands over its files, passes on signals and
ends the same way. `bin/tracelake` does so for the command. `spawn` and the wheel's tests start the real program.
"""

import atexit
import fcntl
import json
import multiprocessing
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from importlib import import_module
from itertools import dropwhile
from pathlib import Path
from types import ModuleType

PYTHON = Path(__file__).with_name("bin") / "forked"


class Forked(subprocess.Popen):
    """Its `pid` is that of the stand-in."""

    def kill(self):
        """The stand-in turns this into SIGKILL, and outlives the process, so that `wait` can be trusted."""
        self.send_signal(signal.SIGUSR2)


def start_server():
    """One serves all test processes. It imports nothing until it is first asked, and ends when this process does."""
    if "FORKING_SOCKET" in os.environ:
        return
    folder = tempfile.TemporaryDirectory()
    os.environ["FORKING_SOCKET"] = f"{folder.name}/socket"
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(os.environ["FORKING_SOCKET"])
        listener.listen()
        command, kept = [sys.executable, __file__, str(listener.fileno())], [listener.fileno()]
        server = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=kept, start_new_session=True)
    atexit.register(folder.cleanup)
    atexit.register(server.communicate)


def _serve(listener):
    """Returns only in a new process, with its request."""
    running = {}
    while sys.stdin not in (ready := select.select([sys.stdin, listener, *running], [], [])[0]):
        for ended in running.keys() & ready:
            pid, client = running.pop(ended)
            os.close(ended)
            with client, suppress(OSError):
                client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        if listener not in ready:
            continue
        import_module("preloaded")
        client, _ = listener.accept()
        try:
            request, files, *_ = socket.recv_fds(client, 2**20, 64)
        except OSError:
            continue
        if request and not (pid := os.fork()):
            listener.close()
            for ended, (_, other) in running.items():
                os.close(ended)
                other.close()
            return client, json.loads(request), files
        if request:
            running[os.pidfd_open(pid)] = pid, client
        for file in files:
            os.close(file)
    for pid, _ in running.values():
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    os._exit(0)


def _take_over(client, request, files):
    os.setpgrp()
    # The kernel kills this process when the stand-in's end of the socket closes.
    fcntl.fcntl(client, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(client, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(client, fcntl.F_SETFL, os.O_ASYNC)
    client.send(b"%d" % os.getpid())
    files = [client.detach(), *files]
    _, *moved = (fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, max(*files, *request["files"]) + 1) for file in files)
    for file in files:
        os.close(file)
    for file, number in zip(moved, request["files"], strict=True):
        os.dup2(file, number)
        os.close(file)
    sys.stdin, sys.stdout = os.fdopen(0, closefd=False), os.fdopen(1, "w", closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.clear()
    os.environ.update(request["variables"])
    os.chdir(request["folder"])
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(":"))


def _run(program, *arguments):
    # Validation needs a process that orders sets in another way.
    if "validate" not in arguments:
        multiprocessing.set_executable(PYTHON)
    if Path(program).name == "tracelake":
        arguments = Path(sys.executable).with_name("tracelake"), *arguments
    match tuple(dropwhile(("-u", "-B").__contains__, arguments)):
        case "-c", code, *rest:
            sys.argv, sys.modules["__main__"] = ["-c", *rest], ModuleType("__main__")
            sys.path.insert(0, "")
            exec(compile(code, "<string>", "exec"), vars(sys.modules["__main__"]))
        case "-m", module, *rest:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case script, *rest:
            sys.argv = [str(script), *rest]
            runpy.run_path(str(script), run_name="__main__")


def _main():
    client, request, files = _serve(socket.socket(fileno=int(sys.argv[1])))
    status = 0
    try:
        _take_over(client, request, files)
        _run(*request["arguments"])
    except SystemExit as end:
        status = end.code or 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
        status = 1
    if not isinstance(status, int):
        print(status, file=sys.stderr)
        status = 1
    # As the interpreter ends, without taking torch's modules apart.
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


if __name__ == "__main__":
    _main()
