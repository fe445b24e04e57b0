"""Worker processes that a run starts for itself on this machine."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

from tracelake.core.display import note
from tracelake.core.errors import TracelakeError
from tracelake.core.process import children_blocking, tune_for_models
from tracelake.fleet.worker_process import WorkerProcess
from tracelake.policy.config import Device
from tracelake.policy.model import use_threads
from tracelake.sandbox.environment import Environment
from tracelake.stream.home import Home

_LEAVING_SECONDS = 10


@contextmanager
def local_workers(
    home: Path, count: int, slots: int, device: Device, given: Sequence[Environment]
) -> Iterator[Callable[[], None]]:
    """Yields a check that raises once all of them have died. They leave when this process ends, however it ends."""
    # deltalake panics after a fork.
    context = multiprocessing.get_context("spawn")
    threads = max(1, (os.cpu_count() or 1) // (count + 1))
    theirs, ours = context.Pipe(duplex=False)
    arguments = home, slots, device, given, threads, theirs
    processes = [context.Process(target=_serve, args=arguments) for _ in range(count)]

    def check() -> None:
        if processes and not any(process.is_alive() for process in processes):
            raise TracelakeError("all of the run's worker processes have stopped")

    try:
        with children_blocking(signal.SIGINT):
            for process in processes:
                process.start()
        yield check
    finally:
        ours.close()
        for process in (each for each in processes if each.pid):
            process.join(_LEAVING_SECONDS)
            process.kill()


def _serve(
    home_path: Path, slots: int, device: Device, given: Sequence[Environment], threads: int, parent: Connection
) -> None:
    # Ctrl-C is the run's to answer. Episodes' commands would inherit the mask.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    tune_for_models()
    use_threads(threads)
    try:
        with Home(home_path) as home:
            WorkerProcess(home, slots, device, note, given).serve(is_leaving=parent.poll)
    except TracelakeError as error:
        note(f"error in a worker: {error}")
