"""What every route does with an address that is not quite right: a short id, or a parameter that it does not know."""

from urllib.parse import quote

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
"""By the name of a route's path parameter."""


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


def short_id(request: Request) -> tuple[str, str] | None:
    """The path parameter that may be the start of an id, and its value."""
    return next(((name, start) for name, start in request.path_params.items() if name in _IDS), None)


def completions(request: Request, snapshot: Snapshot, name: str, start: str) -> dict[str, str]:
    """The ids that begin so, each with this request's address for it. Empty if the id is whole already."""
    found = [each for (each,) in snapshot.tuples(f"{_IDS[name]} ORDER BY 1 LIMIT {_MOST_COMPLETIONS}", start)]
    route = request.scope["route"].name
    paths = {each: request.app.url_path_for(route, **{name: quote(each, safe="")}) for each in found}
    return {} if start in found else {each: f"{path}?{request.url.query}".rstrip("?") for each, path in paths.items()}
