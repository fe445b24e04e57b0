"""Episodes and their groups."""

import getpass
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from tracelake.api.queries import episodes, groups
from tracelake.api.queries.search import MAX_CHARS
from tracelake.core.errors import BadInput, NotFound
from tracelake.lakehouse.liveness import UNENDED
from tracelake.lakehouse.query import Row
from tracelake.server.json_routes import Page
from tracelake.server.rendering import page
from tracelake.server.state import State
from tracelake.server.texts import holds
from tracelake.server.timeline import timeline, took, usage

router = APIRouter()
_TURNS_A_PAGE = 200


@router.get("/episodes")
def episodes_page(request: Request, state: State, filters: Annotated[episodes.Filters, Query()]) -> Response:
    found: Row = {"total": 0, "success_rate": None, "episodes": [], "error": None}
    # Caught outside the block, which puts the time limit into words.
    try:
        with state.tables(confined=bool(filters.where)) as snapshot:
            found["choices"] = episodes.choices(snapshot)
            found |= episodes.unended(state.lake.reader, snapshot, filters.run)
            found |= episodes.episodes(snapshot, filters)
    except BadInput as error:
        has_page = {"choices", "running"} <= found.keys()
        if isinstance(error, NotFound) or not has_page:
            raise
        found["error"] = str(error)
    return page(request, "episodes", 200, filters=filters, **found)


@router.api_route("/episodes/{episode_id}", methods=["GET", "POST"])
def episode_page(
    request: Request,
    state: State,
    episode_id: str,
    number: Annotated[Page, Query(alias="page")] = 1,
    text: Annotated[str, Query(max_length=MAX_CHARS)] = "",
    whole: int | None = None,
) -> Response:
    """Quarantined content takes a POST, which no link can make. `whole` is a turn that is not to be cut."""
    reveal = request.method == "POST"
    with state.tables() as snapshot:
        found = episodes.episode(state.lake.reader, state.sources, snapshot, episode_id, reveal=reveal)
    turns = found["transcript"]["turns"] if found["transcript"] else []
    if text.strip() and "page" not in request.query_params and turns[_TURNS_A_PAGE:]:
        number = 1 + next((place for place, turn in enumerate(turns) if holds(turn, text)), 0) // _TURNS_A_PAGE
    shown = turns[(number - 1) * _TURNS_A_PAGE : number * _TURNS_A_PAGE]
    steps = [step | {"turn": turn["turn"]} for turn in turns for step in turn["steps"]]
    found |= {"turns": shown, "steps": steps, "timeline": timeline(shown), "usage": usage(turns), "unended": UNENDED}
    found |= {"number": number, "size": _TURNS_A_PAGE, "sought": text, "whole": whole, "is_revealed": reveal}
    found["took"] = took(found["episode"], turns)
    return page(request, "episode", 200, author="dashboard" if state.token else getpass.getuser(), **found)


@router.get("/groups")
def group_page(
    request: Request,
    state: State,
    group_id: Annotated[str, Query(alias="id")],
    a: str = "",
    b: str = "",
    number: Annotated[Page, Query(alias="page")] = 1,
    whole: int | None = None,
) -> Response:
    with state.tables() as snapshot:
        members = groups.attempts(snapshot, group_id)
        pair = groups.with_transcripts(state.lake.reader, snapshot, groups.pair(members, a, b))
    one, other = (each["transcript"] for each in pair)
    found = {"group_id": group_id, "members": members, "pair": pair, "number": number, "whole": whole, "sought": ""}
    difference = groups.first_difference(one, other) if one and other else None
    return page(request, "group", 200, difference=difference, size=_TURNS_A_PAGE // 2, **found)
