"""The SQL console."""

import time
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from fastapi import APIRouter, Request, Response

from tracelake.api.queries import console
from tracelake.core.display import exactly, plain
from tracelake.core.errors import BadInput
from tracelake.server.rendering import page
from tracelake.server.state import State

router = APIRouter()
_MAX_ROWS, _MAX_CELLS, _MAX_CHARS, _MAX_CELL_CHARS = 1000, 6000, 400_000, 1000


@router.api_route("/sql", methods=["GET", "POST"])
def sql_page(request: Request, state: State, q: str = "") -> Response:
    """As with an episode, it takes a POST to see quarantined content."""
    # A browser sends every line break of a form as CRLF, also inside a string.
    q = q.replace("\r\n", "\n")
    found: dict[str, Any] = {"columns": [], "rows": [], "error": None}
    with state.tables() as snapshot:
        found |= {"schema": console.schema(snapshot), "quarantined": len(snapshot.quarantined())}
    reveal, began = request.method == "POST", time.perf_counter()
    if q.strip():
        try:
            with state.results(q, reveal=reveal) as (columns, rows):
                found |= {"columns": columns, "rows": _first(rows), "has_more": next(rows, None) is not None}
        except BadInput as error:
            found["error"] = str(error)
    found |= {"seconds": time.perf_counter() - began, "limit": state.query_seconds}
    return page(request, "sql", 200, query=q, reveal=reveal, examples=console.EXAMPLES, **found)


def _first(rows: Iterator[tuple[object, ...]]) -> list[list[object]]:
    """As many as a browser lays out quickly, so fewer of wide ones."""
    shown, chars = list[list[object]](), 0
    for row in rows:
        shown.append(cells := [*map(_cell, row)])
        chars += sum(len(each) for each in cells if isinstance(each, str))
        if len(shown) >= min(_MAX_ROWS, _MAX_CELLS // len(row)) or chars > _MAX_CHARS:
            break
    return shown


def _cell(value: object) -> object:
    """A number, None, or text."""
    if value is None or type(value) in (int, float):
        return value
    if isinstance(value, Decimal) and not isinstance(number := plain(value), str):
        return number
    text = value if isinstance(value, str) else exactly(value[:_MAX_CELL_CHARS] if isinstance(value, list) else value)
    return text if len(text) <= _MAX_CELL_CHARS else text[:_MAX_CELL_CHARS] + "…"
