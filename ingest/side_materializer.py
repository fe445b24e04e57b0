"""A second process that brings the tables up to date while a long import is still reading."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tracelake.core.errors import TracelakeError
from tracelake.core.process import collect_less_often, tune_for_queries


class SideMaterializer:
    """It only saves time. The import's own last round does whatever is left, and reports what goes wrong."""

    def __init__(self, home: Path) -> None:
        self._home = home
        self._process: subprocess.Popen[bytes] | None = None

    def notify(self) -> None:
        """The log has grown, and more will come."""
        # Not multiprocessing, which would run a user's script again. In a session of its own, Ctrl-C misses it.
        self._process = self._process or subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, self._home], stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        )
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            self._process.stdin.write(b".")

    def finish(self) -> None:
        if self._process:
            self.notify()
            self._process.communicate()

    def close(self) -> None:
        if self._process:
            with self._process:
                self._process.kill()


def _follow(path: Path) -> None:
    collect_less_often()
    tune_for_queries()
    from tracelake.ingest.lakes import open_lake
    from tracelake.stream.home import Home

    with suppress(TracelakeError, OSError), Home(path) as home:
        lake = open_lake(home)
        while os.read(0, 4096):
            lake.refresh()


if __name__ == "__main__":
    _follow(Path(sys.argv[1]))
