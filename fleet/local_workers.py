"""Worker processes that a run starts for itself on this machine."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

from tracelake.core.errors import TracelakeError
from tracelake.fleet.worker_process import WorkerProcess
from tracelake.policy.config import Device
from tracelake.policy.tuning import tune_process
from tracelake.stream.home import Home

_LEAVING_SECONDS = 10


@contextmanager
def local_workers(home: Path, count: int, slots: int, device: Device) -> Iterator[Callable[[], None]]:
    """Yields a check that raises once all of them have died. They leave when this process ends, however it ends."""
    # deltalake panics after a fork.
    context = multiprocessing.get_context("spawn")
    threads = max(1, (os.cpu_count() or 1) // (count + 1))
    theirs, ours = context.Pipe(duplex=False)
    processes = [context.Process(target=_serve, args=(home, slots, device, threads, theirs)) for _ in range(count)]

    def check() -> None:
        if processes and not any(process.is_alive() for process in processes):
            raise TracelakeError("all of the run's worker processes have stopped")

    try:
        for process in processes:
            process.start()
        yield check
    finally:
        ours.close()
        for process in (each for each in processes if each.pid):
            process.join(_LEAVING_SECONDS)
            process.kill()


def _serve(home_path: Path, slots: int, device: Device, threads: int, parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    tune_process(threads)
    try:
        with Home(home_path) as home:
            WorkerProcess(home, slots, device, _announce).serve(is_leaving=parent.poll)
    except TracelakeError as error:
        _announce(f"error in a worker: {error}")


def _announce(text: str) -> None:
    print(text if text.isprintable() else ascii(text), file=sys.stderr, flush=True)
