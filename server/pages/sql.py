"""The SQL console."""

import time
from itertools import islice
from typing import Any

from fastapi import APIRouter, Request, Response

from tracelake.api.queries import console
from tracelake.core.errors import BadInput
from tracelake.server.rendering import page
from tracelake.server.state import State

router = APIRouter()
_MAX_ROWS = 1000


@router.api_route("/sql", methods=["GET", "POST"])
def sql_page(request: Request, state: State, q: str = "") -> Response:
    """As with an episode, it takes a POST to see quarantined content."""
    reveal, began = request.method == "POST", time.perf_counter()
    # A browser sends every line break of a form as CRLF, also inside a string.
    q = q.replace("\r\n", "\n")
    found: dict[str, Any] = {"columns": [], "rows": [], "error": None}
    if q.strip():
        try:
            with state.results(q, reveal=reveal) as (columns, rows):
                found |= {"columns": columns, "rows": [*islice(rows, _MAX_ROWS + 1)]}
        except BadInput as error:
            found["error"] = str(error)
    found |= {"seconds": time.perf_counter() - began, "limit": state.query_seconds, "most": _MAX_ROWS}
    with state.tables() as snapshot:
        [(hidden,)] = snapshot.tuples("SELECT count(*) FROM stored_episodes WHERE quarantined")
        found |= {"schema": console.schema(snapshot), "quarantined": hidden}
    return page(request, "sql", 200, query=q, reveal=reveal, examples=console.EXAMPLES, **found)
