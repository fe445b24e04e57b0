"""The server's own materializer. It is a process of its own, so that its work delays no page, stream or span."""

import math
import multiprocessing
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

from tracelake.core.errors import TracelakeError
from tracelake.core.process import children_blocking, collect_less_often, tune_for_queries
from tracelake.core.storage import Storage
from tracelake.ingest.lakes import open_lake
from tracelake.ingest.rereading import read_episode
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.upkeep.maintenance import rounds
from tracelake.stream.home import Home

_REST_SECONDS, _PATIENCE_SECONDS, _RESTART_SECONDS = 1.0, 2.0, 5.0
_LULL_SECONDS = 0.15


class BackgroundMaterializer:
    def __init__(self, home: Home, note: Callable[[str], None]) -> None:
        self._home, self._note = home, note
        self._changed = threading.Condition()
        self._begun = self._ended = 0
        self._wanted = 1
        self._rest_ends = self._lull_ends = math.inf
        self._stopping = False
        self._process: BaseProcess | None = None
        self.trouble: str | None = None
        """Why the tables are not moving, if they are not."""
        self._thread = threading.Thread(target=self._run, name="tracelake-materializer", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify_all()
        self._thread.join(_PATIENCE_SECONDS)
        if self._thread.is_alive() and self._process:
            self._process.kill()

    def expect(self) -> None:
        """The server has just logged spans. A round begins once no more come."""
        with self._changed:
            self._lull_ends = time.monotonic() + _LULL_SECONDS
            self._changed.notify_all()

    def freshen(self) -> bool:
        """Wait until the tables hold what the log does now, but not for a backlog. Returns whether they do."""
        with self._changed:
            self._wanted = wanted = self._begun + 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._ended >= wanted or self.trouble, _PATIENCE_SECONDS)
            return self._ended >= wanted and not self.trouble

    def _run(self) -> None:
        while not self._stopping:
            places = self._home.path, self._home.scratch_tables
            ours, theirs = multiprocessing.Pipe()
            process = multiprocessing.get_context("spawn").Process(target=_work, args=(*places, theirs), daemon=True)
            with ours, suppress(EOFError, OSError):
                # A terminal or a service manager signals the whole group, and the server still has requests to answer.
                with theirs, children_blocking(signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                    process.start()
                self._process = process
                while self._next_turn():
                    ours.send(None)
                    self._heard(ours.recv())
                return
            self._heard(self.trouble or "the materializer died. Starting it again.")
            with self._changed:
                self._changed.wait_for(lambda: self._stopping, _RESTART_SECONDS)

    def _next_turn(self) -> bool:
        """False when it is time to stop."""
        with self._changed:
            while not self._stopping and self._wanted <= self._ended:
                if (rest := min(self._rest_ends, self._lull_ends) - time.monotonic()) <= 0:
                    break
                self._changed.wait(rest)
            self._begun, self._rest_ends, self._lull_ends = self._begun + 1, time.monotonic() + _REST_SECONDS, math.inf
            return not self._stopping

    def _heard(self, trouble: str | None) -> None:
        if trouble and trouble != self.trouble and not self._stopping:
            self._note(f"warning: {trouble}")
        with self._changed:
            self.trouble, self._ended = trouble, self._begun
            self._changed.notify_all()


class ServedLake(Lake):
    """It leaves the work of keeping fresh to the materializer."""

    def __init__(self, home: Home, materializer: BackgroundMaterializer) -> None:
        super().__init__(home, read_episode)
        self.materializer = materializer
        self.is_behind = False
        """Whether the last read gave up waiting for it."""

    def refresh(self, *, events_only: bool = False) -> None:
        self.home.reload()
        self.is_behind = not self.materializer.freshen()

    def finish_building(self) -> None:
        """A round ends only when the tables are whole."""
        if not self.materializer.freshen():
            raise TracelakeError(self.materializer.trouble or "the tables are being built again; try again in a moment")


def _work(home_path: Path, scratch_tables: Storage | None, server: Connection) -> None:
    """It ends when the server does, however that ends."""
    collect_less_often()
    tune_for_queries()
    with suppress(EOFError, ConnectionError):
        server.recv()
        try:
            with Home(home_path) as home:
                home.scratch_tables = scratch_tables
                # It takes all partitions: a page should not depend on who else is running.
                for trouble in rounds(open_lake(home), shared=False):
                    server.send(trouble)
                    server.recv()
        except TracelakeError as error:
            server.send(str(error))
