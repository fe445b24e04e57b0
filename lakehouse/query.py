"""SQL over fixed versions of the tables, with DuckDB. It can read them and nothing else."""

import glob
import re
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self

import duckdb
import pyarrow as pa

from tracelake.core.background import in_background
from tracelake.core.errors import BadInput, TracelakeError
from tracelake.core.outages import Result
from tracelake.core.recent import Recent
from tracelake.core.storage import Folder
from tracelake.lakehouse.databases import database_of_its_own, last_confined_database, shared_database
from tracelake.lakehouse.query_errors import blamed_on_query, damage_reported
from tracelake.lakehouse.result_columns import printable, told_apart
from tracelake.lakehouse.schemas import SCHEMAS, TEXT_TABLES
from tracelake.lakehouse.table import Table, quoted
from tracelake.lakehouse.views import VIEWS, stored_name
from tracelake.lakehouse.watermarks import POSITION, SOURCE

Row = dict[str, Any]
_CATALOG = re.compile(r"show|information_schema|pg_\w+|duckdb_\w+|pragma\w*|sqlite_\w+|query\w*")
"""Words by which a query can reach a table that it does not name."""
_READ_BY_VIEW = re.compile(r"(?:FROM|JOIN) (\w+)")
_AMENDED_BY = {"turns": ["prices"], "episodes": ["rescores", "withdrawals", "labels"]}
_NONE_TAINTED = "SELECT policy_version, run_id, step, stage, []::VARCHAR[] AS ways FROM policies WHERE false"
"""For a home with no withdrawal, since the real view takes long to plan."""
_CONTENT_COLUMNS = "error", "checks", "metadata", "agent_error", "refusals"
_gathered = Recent[object, tuple[frozenset[str], frozenset[tuple[Any, ...]]]](300_000)


class Snapshot:
    def __init__(
        self,
        tables: Sequence[Table],
        *,
        views: bool = False,
        confined: bool = False,
        memory: str | None = None,
        lost_runs: Callable[[Table], list[str]] | None = None,
    ) -> None:
        """With `views`, `tables` must be all of them. Past `memory`, such as "1GB", a query spills to disk.

        Only a `confined` one takes a user's SQL. Its database can open no other file.
        `lost_runs` is asked whenever a query names `runs`, since a process dies without changing any table.
        """
        self._closing, self._confined, self._storage = ExitStack(), confined, tables[0].storage
        local = (each for each in tables if isinstance(each.storage, Folder))
        files = tuple(file for each in local for file in each.files()) if confined else None
        if memory:
            self._database = self._closing.enter_context(database_of_its_own(files, memory))
        else:
            self._database = shared_database() if files is None else last_confined_database(files)
        self.connection = self._closing.enter_context(self._database.connection.cursor())
        self.connection.execute("SET enable_progress_bar = false")
        # Each is bound when a query first names it, since binding them all takes longer than most queries do.
        self._tables = {stored_name(each.name) if views else each.name: each for each in tables}
        self._unbound: dict[str, Table | str] = dict(self._tables)
        self._expired, self._reading, self._concealed = threading.Event(), threading.Lock(), ""
        self._lost_runs, self._lost = lost_runs, list[str]()
        if views:
            self._unbound |= VIEWS | _shortcuts({each.name: each for each in tables})

    def suppose(self, table: str, rows: list[Row]) -> None:
        """Let the views see these rows in place of the table's own."""
        self._unbound.pop(table, None)
        # Their shortcuts may hold no longer.
        for name in ("episodes", "tainted_policies"):
            self.connection.execute(f"DROP VIEW IF EXISTS {name}")
            self._unbound[name] = VIEWS[name]
        self.connection.register(table, pa.Table.from_pylist(rows, SCHEMAS[table]))

    def stand_in(self, view: str, rows: pa.Table) -> None:
        """For a view whose rows are known already. The views that read it then read these."""
        self._unbound.pop(view, None)
        self.connection.execute(f"DROP VIEW IF EXISTS {view}")
        self.connection.register(view, rows)

    def files_of(self, *tables: str) -> tuple[str, ...]:
        """While they are the same, so are those stored tables' rows."""
        return tuple(file for name in tables for file in self._tables[name].files())

    def list_as(self, name: str, texts: Collection[str]) -> None:
        """For `IN (FROM name)`, which unlike a parameter is quick with any number of them."""
        self.connection.register(name, pa.table({"name": pa.array(list(texts), pa.string())}))

    def gathered(self, table: str, query: str, *parameters: object) -> frozenset[tuple[Any, ...]]:
        """The different rows that a query over `part` gives for a stored table, which it may get in several parts.

        Files never change, so those that it has been asked of before are not read again. It conceals nothing.
        """
        stored = self._tables[table]
        key, files = (stored.storage.uri, query, repr(parameters)), frozenset(stored.files())
        read, found = _gathered.get(key) or (frozenset(), frozenset())
        if not read <= files:
            read, found = frozenset(), frozenset()
        if files != read:
            self._outlast(lambda: self.connection.register("part", self._relation(stored, sorted(files - read))))
            found = found.union(self.tuples(query, *parameters))
            self.connection.unregister("part")
            _gathered.add(key, (files, found), len(found) + len(files))
        return found

    def quarantined(self) -> list[str]:
        breaches = self.gathered("stored_episodes", "SELECT episode_id FROM part WHERE quarantined")
        return sorted(each for (each,) in breaches | self.gathered("incidents", "SELECT episode_id FROM part"))

    def conceal_quarantined(self) -> None:
        """Leave those episodes' content out of the tables from now on."""
        if self._concealed or not (episode_ids := self.quarantined()):
            return
        streams = self.gathered("stored_annotations", "SELECT stream_id FROM part WHERE episode_id IN ?", episode_ids)
        self._concealed = f"IN ({', '.join(map(quoted, [*episode_ids, *(each for (each,) in streams)]))})"
        for name, table in self._tables.items():
            if name not in self._unbound and table.name in ("events", "episodes", *TEXT_TABLES):
                self._outlast(partial(self._bind_one, name, table))

    @contextmanager
    def time_limit(self, seconds: float, is_stopping: Callable[[], bool]) -> Iterator[None]:
        ended, expired, deadline = threading.Event(), self._expired, time.monotonic() + seconds

        def interrupt() -> None:
            # Again and again, since an interrupt between two queries is lost.
            while not ended.wait(0.05):
                if is_stopping() or time.monotonic() > deadline:
                    expired.set()
                    self.connection.interrupt()

        (watch := threading.Thread(target=interrupt, daemon=True)).start()
        try:
            yield
        except TracelakeError:
            if not expired.is_set():
                raise
            if is_stopping():
                raise TracelakeError("the server is stopping") from None
            raise BadInput(f"SQL: stopped at the time limit of {seconds:g} seconds") from None
        finally:
            ended.set()
            watch.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._closing.__exit__(*error)

    def execute(self, query: str, *parameters: object) -> duckdb.DuckDBPyConnection:
        with damage_reported():
            self._bind(query)
            return self.connection.execute(query, parameters)

    def rows(self, query: str, *parameters: object) -> list[Row]:
        return list(self.stream(query, *parameters))

    def tuples(self, query: str, *parameters: object) -> list[tuple[Any, ...]]:
        """Faster than `rows`, for columns of numbers and text."""
        return self._outlast(lambda: self.execute(query, *parameters).fetchall())

    def stream(self, query: str, *parameters: object) -> Iterator[Row]:
        for batch in self.batches(query, *parameters):
            yield from batch.to_pylist()

    def batches(self, query: str, *parameters: object, rows: int = 1024) -> Iterator[pa.RecordBatch]:
        """No other query may run on this snapshot until the last has been read."""
        if self._storage.waits:
            # Half of a result cannot be taken back, so one that may have to be asked for again is read whole first.
            yield from self.arrow(query, *parameters).to_batches(rows)
            return
        with damage_reported():
            yield from self.relation(query, *parameters).to_arrow_reader(rows)

    def arrow(self, query: str, *parameters: object) -> pa.Table:
        return self._outlast(lambda: self.relation(query, *parameters).to_arrow_table())

    def _outlast(self, work: Callable[[], Result]) -> Result:
        return self._storage.outlast(damage_reported()(work))

    def relation(self, query: str, *parameters: object) -> duckdb.DuckDBPyRelation:
        self._bind(query)
        return self.connection.sql(query, params=parameters)

    def select(self, query: str) -> tuple[list[str], Iterator[tuple[object, ...]]]:
        """Run a user's query, and return its column names and its rows."""
        result = self._selected(query, ())
        with blamed_on_query():
            names = result.columns
            casts = ["" if (to := printable(each)) == each else f"::{to}" for each in result.types]
            if any(casts):
                result = result.project(", ".join(f"#{place}{cast}" for place, cast in enumerate(casts, 1)))
            reader = self._stoppable(lambda: result.to_arrow_reader(256))
            self._closing.callback(self._abandon, reader)
            return told_apart(names), self._tuples(reader)

    def select_table(self, query: str, *parameters: object) -> pa.Table:
        with blamed_on_query():
            table = self._stoppable(lambda: self._selected(query, parameters).to_arrow_reader(2**17).read_all())
        return table.rename_columns(told_apart(table.column_names))

    def _stoppable(self, work: Callable[[], Result]) -> Result:
        """Python hears Ctrl-C only when DuckDB returns, so DuckDB works in another thread."""
        if threading.current_thread() is not threading.main_thread():
            return work()
        future, thread = in_background(work, daemon=False)
        try:
            return future.result()
        finally:
            while not future.done():
                self.connection.interrupt()
                thread.join(0.05)

    def _selected(self, query: str, parameters: Sequence[object]) -> duckdb.DuckDBPyRelation:
        assert self._confined
        # If it names no table, that may be a typing mistake, and DuckDB can suggest the right name.
        self._bind(query if _words(query) & (self._tables.keys() | VIEWS.keys()) else "show")
        with blamed_on_query():
            statements = self.connection.extract_statements(query)
            if len(statements) != 1 or statements[0].type != duckdb.StatementType.SELECT:
                raise BadInput("SQL only reads: give exactly one SELECT (in a PIVOT, list the values with IN)")
            return self.connection.sql(statements[0], params=parameters or None)

    def episodes_where(self, condition: str, among: Collection[str] | None) -> list[str]:
        return self._outlast(lambda: self._episodes_where(condition, among))

    def _episodes_where(self, condition: str, among: Collection[str] | None) -> list[str]:
        assert self._confined
        self._bind(f"episodes {condition}")
        with blamed_on_query():
            # Parsed as one expression, so that it can close no bracket and add no clause.
            episodes = self.connection.view("episodes").filter(duckdb.SQLExpression(condition))
            if among is not None:
                wanted = self.connection.from_arrow(pa.table({"episode_id": pa.array(list(among), pa.string())}))
                episodes = episodes.join(wanted, "episode_id", "semi")
            return [each for (each,) in self._stoppable(episodes.select("episode_id").order("episode_id").fetchall)]

    def _abandon(self, reader: pa.RecordBatchReader) -> None:
        """A query goes on when its rows are not read to the end, and whoever frees it then would wait for it."""
        self.connection.interrupt()
        with self._reading:
            reader.close()

    def _tuples(self, reader: pa.RecordBatchReader) -> Iterator[tuple[object, ...]]:
        def next_batch() -> pa.RecordBatch | None:
            with self._reading:
                return next(reader, None)

        with blamed_on_query():
            while (batch := self._stoppable(next_batch)) is not None:
                if self._expired.is_set():
                    raise duckdb.InterruptException
                yield from zip(*(each.to_pylist() for each in batch.columns), strict=True)

    def _bind(self, query: str) -> None:
        words = _words(query)
        for name in [*self._unbound] if any(map(_CATALOG.fullmatch, words)) else words:
            if source := self._unbound.pop(name, None):
                self._outlast(partial(self._bind_one, name, source))
        if "runs" in words and self._lost_runs and (lost := self._lost_runs(self._tables["runs"])) != self._lost:
            status = f"if(run_id IN ({', '.join(map(quoted, lost)) or 'NULL'}), 'lost', status) AS status"
            self.connection.register("runs", self._relation(self._tables["runs"]).project(f"* REPLACE ({status})"))
            self._lost = lost

    def _bind_one(self, name: str, source: Table | str) -> None:
        if isinstance(source, Table):
            self.connection.register(name, self._shown(source))
        else:
            self._bind(" ".join(_READ_BY_VIEW.findall(source)))
            self.connection.execute(f"CREATE TEMP VIEW {name} AS {source}")

    def _shown(self, table: Table) -> duckdb.DuckDBPyRelation:
        rows, theirs = self._relation(table), self._concealed
        if theirs and table.name == "episodes":
            blanked = (f"if(episode_id {theirs}, NULL, {each}) AS {each}" for each in _CONTENT_COLUMNS)
            return rows.project(f"* REPLACE ({', '.join(blanked)})")
        if theirs and table.name in ("events", *TEXT_TABLES):
            return rows.filter(f"{'stream_id' if table.name == 'events' else 'episode_id'} NOT {theirs}")
        return rows

    def _relation(self, table: Table, only: Sequence[str] = ()) -> duckdb.DuckDBPyRelation:
        if not (files := only or table.files()):
            return self.connection.from_arrow(SCHEMAS[table.name].empty_table())
        if not isinstance(table.storage, Folder):
            # DuckDB would have to download an extension to read from S3.
            from pyarrow import dataset

            from tracelake.core.bucket import Bucket

            assert isinstance(table.storage, Bucket)
            keys = [file.removeprefix("s3://") for file in files]
            return self.connection.from_arrow(
                dataset.dataset(keys, table.schema(), "parquet", table.storage.filesystem)
            )
        return self.connection.read_parquet([glob.escape(file) for file in files], hive_partitioning=False)


def _shortcuts(tables: dict[str, Table]) -> dict[str, str]:
    """Views that would change nothing: no row is ahead of `episodes`, and the tables that amend them are empty."""
    last = tables["episodes"]
    untainted = {} if tables["withdrawals"].files() else {"tainted_policies": _NONE_TAINTED}
    return untainted | {
        name: f"SELECT * FROM {stored_name(name)}"
        for name in ("turns", "steps", "other_messages", "episodes")
        if tables[name].mark(SOURCE) == last.mark(SOURCE) and tables[name].mark(POSITION) <= last.mark(POSITION)
        if not any(tables[each].files() for each in _AMENDED_BY.get(name, ()))
    }


def _words(query: str) -> set[str]:
    return set(re.findall(r"\w+", query.lower()))
