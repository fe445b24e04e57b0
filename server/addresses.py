"""What every route does with an address that is not quite right: a short id, or a parameter that it does not know."""

import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote, urlencode

from fastapi import Request
from fastapi.dependencies.utils import get_flat_params
from fastapi.params import Header, Path

from tracelake.core.errors import BadInput
from tracelake.lakehouse.query import Snapshot
from tracelake.lakehouse.reading import EPISODE_OF

_MOST_COMPLETIONS = 10
_IDS = {
    "episode_id": f"""SELECT DISTINCT {EPISODE_OF} FROM events
                      WHERE starts_with(stream_id, $1) AND type IN ('episode.started', 'span.received')""",
    "run_id": "SELECT run_id FROM runs WHERE starts_with(run_id, $1)",
    "version": """SELECT policy_version FROM policies
                  WHERE starts_with(policy_version, $1) OR run_id || ':' || step = $1""",
}
"""By the name of a route's parameter."""
_IDS["run"] = _IDS["run_id"]


def unknown_parameters(request: Request) -> str | None:
    """In words, if there are any."""
    fields = get_flat_params(request.scope["route"].dependant)
    known = [each.alias for each in fields if not isinstance(each.field_info, Path | Header)]
    if not (unknown := [name[:40] for name in request.query_params if name not in known]):
        return None
    return f"{', '.join(unknown[:10])}: not a parameter of this address, which takes {', '.join(known) or 'none'}"


async def refuse_unknown_parameters(request: Request) -> None:
    """A program would not see a notice, and would take the answer for that to its question."""
    if fault := unknown_parameters(request):
        raise BadInput(fault)


def bad_parameter(fault: Mapping[str, Any]) -> str:
    """A fault that pydantic found, in the user's words."""
    words = re.sub(r"^(Input|String) (?=should)|'', ", "", fault["msg"])
    plain = {
        "missing": "is missing",
        "int_parsing": "should be a whole number",
        "bool_parsing": "should be true or false",
    }
    return f"{fault['loc'][-1]} {plain.get(fault['type'], words)}"


def short_ids(request: Request) -> list[tuple[str, str]]:
    """The parameters, of the path or the query, that may be the start of an id, with their values."""
    given = [*request.path_params.items(), *request.query_params.multi_items()]
    return [(name, start) for name, start in given if name in _IDS and start][:_MOST_COMPLETIONS]


def completions(request: Request, snapshot: Snapshot, name: str, start: str) -> dict[str, str]:
    """The ids that begin so, each with this request's address for it. Empty if the id is whole already."""

    def address(whole: str) -> str:
        def completed(pairs: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
            return [(name, whole) if pair == (name, start) else pair for pair in pairs]

        segments = {key: quote(value, safe="") for key, value in completed(request.path_params.items())}
        path = request.app.url_path_for(request.scope["route"].name, **segments)
        return f"{path}?{urlencode(completed(request.query_params.multi_items()))}".rstrip("?")

    found = [each for (each,) in snapshot.tuples(f"{_IDS[name]} ORDER BY 1 LIMIT {_MOST_COMPLETIONS}", start)]
    return {} if start in found else {each: address(each) for each in found}
