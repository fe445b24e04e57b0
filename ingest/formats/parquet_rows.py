"""A Parquet file's rows as the JSON records that they stand for."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow import parquet

from tracelake.core.types import as_text
from tracelake.ingest.byte_streams import check_expansion
from tracelake.ingest.formats.shapes import Malformed

_ROWS_AT_ONCE = 64


def rows_in(file: BinaryIO, size: int) -> Iterator[tuple[str, Any]]:
    try:
        table = parquet.ParquetFile(file)
        check_expansion(
            sum(table.metadata.row_group(each).total_byte_size for each in range(table.num_row_groups)), size
        )
        rows = (row for batch in table.iter_batches(_ROWS_AT_ONCE) for row in batch.to_pylist(maps_as_pydicts="lossy"))
        for number, row in enumerate(rows, 1):
            yield f"row {number}", _plain(row)
    except (pa.ArrowException, OSError, OverflowError) as error:
        raise Malformed(f"not a whole Parquet file: {error}") from None


def _plain(value: object) -> object:
    """A column has every field that any of its rows has, so a null stands for one that is missing."""
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return [*map(_plain, value)]
    return as_text(value) if isinstance(value, str | bytes | int | float | None) else str(value)
