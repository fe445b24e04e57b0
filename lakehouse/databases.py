"""The DuckDB databases that snapshots query, and what each may open."""

import glob
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, lru_cache
from typing import Any

import duckdb

_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    # Left on, it would keep the files themselves in memory, up to most of the machine's.
    "enable_external_file_cache": False,
}


class Database:
    """Starting one takes longer than most queries, so snapshots share it. Each cursor has its own temporary views."""

    def __init__(self, allowed_files: Sequence[str] | None = None, memory: str | None = None) -> None:
        closing = ExitStack()
        self.close = weakref.finalize(self, closing.close)
        # As the process exits, a thread in the background may still be using it.
        closing.enter_context(suppress(duckdb.Error))
        spill = closing.enter_context(tempfile.TemporaryDirectory(prefix="tracelake-"))
        limits = {"temp_directory": spill} | ({"memory_limit": memory} if memory else {})
        self.connection = closing.enter_context(duckdb.connect(config=_SETTINGS | limits))
        # A table's files never change, and most of a small query is reading their footers.
        self.connection.execute("SET GLOBAL parquet_metadata_cache = true; SET GLOBAL TimeZone = 'UTC'")
        if allowed_files is not None:
            self.connection.execute("SET allowed_paths = ?", [[*{*allowed_files, *map(glob.escape, allowed_files)}]])
            self.connection.execute("SET allowed_configs = ['enable_progress_bar']")
            self.connection.execute("SET enable_external_access = false; SET lock_configuration = true")


shared_database, last_confined_database = cache(Database), lru_cache(maxsize=1)(Database)
_idle: dict[bool, tuple[object, Database]] = {}
"""By whether it is confined."""


@contextmanager
def database_of_its_own(files: tuple[str, ...] | None, memory: str) -> Iterator[Database]:
    """A limit on memory holds for a whole database. The last one that ended well serves the next page too."""
    with ExitStack() as closing:
        made_for, database = _idle.pop(files is not None, (None, None))
        database = database if database and made_for == (files, memory) else Database(files, memory)
        closing.callback(database.close)
        yield database
        closing.pop_all()
        _idle[files is not None] = (files, memory), database
