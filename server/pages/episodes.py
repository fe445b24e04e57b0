"""Episodes and their groups."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from tracelake.api.queries import episodes
from tracelake.core.errors import BadInput
from tracelake.lakehouse.query import Row
from tracelake.server.json_routes import Page
from tracelake.server.rendering import page
from tracelake.server.state import State

router = APIRouter()


@router.get("/episodes")
def episodes_page(request: Request, state: State, filters: Annotated[episodes.Filters, Query()]) -> Response:
    found: Row = {"total": 0, "success_rate": None, "episodes": [], "error": None}
    with state.tables() as snapshot:
        more = {
            "choices": episodes.choices(snapshot),
            "running": episodes.running(state.lake.reader, snapshot, filters.run),
        }
        try:
            found |= episodes.episodes(snapshot, filters)
        except BadInput as error:
            found["error"] = str(error)
    return page(request, "episodes", 200, filters=filters, results=episodes.RESULTS, **found, **more)


@router.api_route("/episodes/{episode_id}", methods=["GET", "POST"])
def episode_page(
    request: Request, state: State, episode_id: str, number: Annotated[Page, Query(alias="page")] = 1
) -> Response:
    """Quarantined content takes a POST, which no link can make."""
    with state.tables() as snapshot:
        found = episodes.episode(
            state.lake.reader, state.sources, snapshot, episode_id, reveal=request.method == "POST"
        )
    return page(request, "episode", 200, number=number, is_revealed=request.method == "POST", **found)


@router.get("/groups")
def group_page(request: Request, state: State, group_id: Annotated[str, Query(alias="id")]) -> Response:
    with state.tables() as snapshot:
        return page(request, "group", group_id=group_id, members=episodes.group(state.lake.reader, snapshot, group_id))
