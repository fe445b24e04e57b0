"""Evidence as SQLite tables, which an agent's SQL can read and nothing more."""

import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import count
from typing import Annotated, Any

from pydantic import Field

from tracelake.sandbox.tools import ToolError

Sql = Annotated[str, Field(min_length=1, max_length=8000)]
_MAX_ROWS, _MAX_SUMMARIES, _MAX_VALUE_BYTES, _MAX_COLUMNS = 50, 40, 16_384, 64
# Counted in instructions and not in seconds, so that a replay stops at the same place.
_INSTRUCTIONS_AT_ONCE, _MAX_ROUNDS = 1000, 1000
_READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE, sqlite3.SQLITE_FUNCTION}
_REFUSED_FUNCTIONS = {"load_extension", "random", "randomblob", "zeroblob"}
_REFUSED_FUNCTIONS |= {"current_date", "current_time", "current_timestamp"}
_TIME_FUNCTIONS = "date", "time", "datetime", "julianday", "unixepoch", "strftime"
_EXPLAINED = {
    "interrupted": "the query does too much work; narrow it",
    "user-defined function raised exception": "there is no clock or time zone here; give a time from the evidence",
}


def database_of(tables: Mapping[str, tuple[Sequence[str], Iterable[Sequence[object]]]]) -> bytes:
    """A SQLite file, from each table's columns and rows."""
    with closing(sqlite3.connect(":memory:")) as connection:
        for name, (columns, rows) in tables.items():
            connection.execute(f"CREATE TABLE {name} ({', '.join(columns)})")
            connection.executemany(f"INSERT INTO {name} VALUES ({', '.join('?' * len(columns))})", rows)
        connection.commit()
        return connection.serialize()


def opened(database: bytes) -> sqlite3.Connection:
    """A copy of its own, on which statements only read, and stop at a limit."""
    connection = sqlite3.connect(":memory:")
    connection.deserialize(database)
    connection.text_factory = lambda value: value.decode(errors="replace")
    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _MAX_VALUE_BYTES)
    connection.setlimit(sqlite3.SQLITE_LIMIT_COLUMN, _MAX_COLUMNS)
    # Its first use declares a table, which the authorizer would take for a write.
    connection.execute("SELECT * FROM json_each('[]'), json_tree('[]')")
    connection.set_authorizer(_authorize)
    rounds = count()
    connection.set_progress_handler(lambda: next(rounds) > _MAX_ROUNDS, _INSTRUCTIONS_AT_ONCE)
    return connection


def answer(database: bytes, sql: str) -> str:
    """The first rows, under a line of column names."""
    with closing(opened(database)) as connection, closing(sqlite3.connect(":memory:")) as plain:
        for name in _TIME_FUNCTIONS:
            connection.create_function(name, -1, partial(_without_a_clock, plain, name))
        try:
            cursor = connection.execute(sql)
            rows = cursor.fetchmany(_MAX_ROWS + 1)
        except (sqlite3.Error, ValueError) as error:
            raise ToolError(_EXPLAINED.get(str(error), str(error))) from None
    if not cursor.description:
        raise ToolError("expected a SELECT")
    header = [column[0] for column in cursor.description]
    lines = [" | ".join("" if value is None else str(value) for value in row) for row in [header, *rows[:_MAX_ROWS]]]
    return "\n".join([*lines, *[f"[only the first {_MAX_ROWS} rows]"] * (len(rows) > _MAX_ROWS)])


def summaries(database: bytes, table: str, columns: Sequence[str], value: str) -> str:
    """The `summary` of the first rows in which one of the columns equals the value. Only that may be the agent's."""
    texts = ", ".join(f"CAST({each} AS TEXT)" for each in columns)
    with closing(opened(database)) as connection:
        found = connection.execute(f"SELECT summary FROM {table} WHERE ? IN ({texts})", [value]).fetchall()
    more = [f"[{len(found) - _MAX_SUMMARIES} more; use query]"] * (len(found) > _MAX_SUMMARIES)
    return "\n".join([*(line for [line] in found[:_MAX_SUMMARIES]), *more]) or "nothing found"


def _without_a_clock(plain: sqlite3.Connection, name: str, *arguments: Any) -> Any:
    """A replay would read another time."""
    times = [str(each).lower() for each in arguments[name == "strftime" :]]
    if not times or "subsec" in times[0] or any(word in each for each in times for word in ("now", "localtime", "utc")):
        raise ValueError(name)
    return plain.execute(f"SELECT {name}({', '.join('?' * len(arguments))})", arguments).fetchone()[0]


def _authorize(action: int, _first: str | None, second: str | None, *_: str | None) -> int:
    is_refused = action == sqlite3.SQLITE_FUNCTION and second in _REFUSED_FUNCTIONS
    return sqlite3.SQLITE_OK if action in _READING and not is_refused else sqlite3.SQLITE_DENY
