"""SQL over fixed versions of the tables, with DuckDB. It can read them and nothing else."""

import atexit
import glob
import re
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, Self

import duckdb
import pyarrow as pa

from tracelake.lakehouse.schemas import SCHEMAS
from tracelake.lakehouse.table import Table
from tracelake.stream.errors import BadInput, TracelakeError

Row = dict[str, Any]
_VIEWS = Path(__file__).with_name("views.sql").read_text()
_BEHIND_VIEWS = set(re.findall(r"stored_(\w+)", _VIEWS))
_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}


class Snapshot:
    def __init__(self, tables: Sequence[Table], *, views: bool = False, private: bool = False) -> None:
        """With `views`, `tables` must be all of them. With that or `private`, it is a database of its own."""
        self._closing = ExitStack()
        database = _database(self._closing) if views or private else _shared_database()
        self.connection = self._closing.enter_context(database.cursor())
        self.connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        allowed: list[str] = []
        with _damage_reported():
            for table in tables:
                name = f"stored_{table.name}" if views and table.name in _BEHIND_VIEWS else table.name
                if files := table.files():
                    patterns = [glob.escape(file) for file in files]
                    self.connection.register(name, self.connection.read_parquet(patterns, hive_partitioning=False))
                    allowed += [*files, *patterns]
                else:
                    self.connection.register(name, SCHEMAS[table.name].empty_table())
            if views:
                self.connection.execute(_VIEWS)
                self.connection.execute("SET allowed_paths = ?", [allowed])
                self.connection.execute("SET enable_external_access = false; SET lock_configuration = true")

    def suppose(self, table: str, rows: list[Row]) -> None:
        """Let the views see these rows in place of the table's own."""
        self.connection.register(table, pa.Table.from_pylist(rows, SCHEMAS[table]))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    def rows(self, query: str, *parameters: object) -> list[Row]:
        return list(self.stream(query, *parameters))

    def stream(self, query: str, *parameters: object) -> Iterator[Row]:
        with _damage_reported():
            for batch in self.connection.sql(query, params=parameters).to_arrow_reader(4096):
                yield from batch.to_pylist()

    def select(self, query: str) -> tuple[list[str], Iterator[tuple[object, ...]]]:
        """Run a user's query, and return its column names and its rows."""
        with _blamed_on_query():
            statements = self.connection.extract_statements(query)
            if len(statements) != 1 or statements[0].type != duckdb.StatementType.SELECT:
                raise BadInput("SQL only reads: give exactly one SELECT (in a PIVOT, list the values with IN)")
            reader = self.connection.sql(statements[0]).to_arrow_reader(1024)
        return _told_apart(reader.schema.names), _tuples(reader)

    def episodes_where(self, condition: str, among: Collection[str] | None) -> list[str]:
        with _blamed_on_query():
            # Parsed as one expression, so that it can close no bracket and add no clause.
            episodes = self.connection.view("episodes").filter(duckdb.SQLExpression(condition))
            if among is not None:
                wanted = self.connection.from_arrow(pa.table({"episode_id": pa.array(list(among), pa.string())}))
                episodes = episodes.join(wanted, "episode_id", "semi")
            return [episode_id for (episode_id,) in episodes.select("episode_id").order("episode_id").fetchall()]


def _database(closing: ExitStack) -> duckdb.DuckDBPyConnection:
    spill = closing.enter_context(tempfile.TemporaryDirectory(prefix="tracelake-"))
    return closing.enter_context(duckdb.connect(config=_SETTINGS | {"temp_directory": spill}))


@cache
def _shared_database() -> duckdb.DuckDBPyConnection:
    """Starting one takes longer than most of our own queries. Each cursor has its own temporary views."""
    closing = ExitStack()
    atexit.register(closing.close)
    database = _database(closing)
    # A table's files never change, and most of a small query is reading their footers.
    database.execute("SET GLOBAL parquet_metadata_cache = true")
    return database


def _tuples(reader: pa.RecordBatchReader) -> Iterator[tuple[object, ...]]:
    with _blamed_on_query():
        for batch in reader:
            yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)


def _told_apart(names: list[str]) -> list[str]:
    """A join may give two columns one name, and a JSON object would keep only one of them."""
    different: list[str] = []
    for name in names:
        numbered = (f"{name}_{number}" for number in count(1) if f"{name}_{number}" not in (*names, *different))
        different.append(next(numbered) if name in different else name)
    return different


@contextmanager
def _blamed_on_query() -> Iterator[None]:
    try:
        yield
    except (duckdb.Error, pa.ArrowException, OSError, OverflowError, TypeError, ValueError) as error:
        raise BadInput(f"SQL: {error}") from None


@contextmanager
def _damage_reported() -> Iterator[None]:
    try:
        yield
    except (duckdb.Error, OSError) as error:
        cure = "Delete a damaged table's folder to rebuild it; `events` only while the log still holds everything"
        raise TracelakeError(f"a table could not be read: {error}. {cure}") from error
