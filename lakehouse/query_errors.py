"""DuckDB's errors as ours: the fault of a user's query, or of a stored table."""

from collections.abc import Iterator
from contextlib import contextmanager

import duckdb
import pyarrow as pa

from tracelake.core.errors import BadInput, StorageFailed, TracelakeError


@contextmanager
def _interruptible() -> Iterator[None]:
    """DuckDB swallows what a signal's handler raises."""
    try:
        yield
    except RuntimeError as error:
        if str(error) != "Query interrupted":
            raise
        raise KeyboardInterrupt from None


@contextmanager
def blamed_on_query() -> Iterator[None]:
    try:
        with _interruptible():
            yield
    except (duckdb.Error, pa.ArrowException, OSError, OverflowError, TypeError, ValueError) as error:
        # Arrow's words for a failure of the bucket, which DuckDB passes on.
        if "AWS Error" in str(error):
            raise StorageFailed(f"a table could not be read: {error}") from error
        raise BadInput(f"SQL: {error}") from None


@contextmanager
def damage_reported() -> Iterator[None]:
    try:
        with _interruptible():
            yield
    except duckdb.OutOfMemoryException as error:
        raise TracelakeError(f"a query ran out of memory: {str(error).partition(chr(10))[0]}") from error
    except (duckdb.Error, OSError) as error:
        cure = "Try again if a clean-up was under way. A damaged derived table is rebuilt once its folder is deleted"
        raise StorageFailed(f"a table could not be read: {error}. {cure}") from error
