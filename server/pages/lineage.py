"""Checkpoints, releases and incidents."""

from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from tracelake.api.queries import episodes, lineage, releases
from tracelake.lakehouse.query import Row
from tracelake.replay.corrections.withdrawal import resume_commands
from tracelake.server.json_routes import Page
from tracelake.server.lineage_graph import families
from tracelake.server.rendering import page
from tracelake.server.state import State

router = APIRouter()
_PATIENCE_SECONDS = 0.15


@router.get("/lineage")
def lineage_page(request: Request, state: State) -> Response:
    with state.tables() as snapshot:
        policies = lineage.all_policies(state.lake.home, snapshot)
        found = lineage.overview(state.lake.home, snapshot, policies)
        newest_first = [name for (name,) in snapshot.tuples("SELECT run_id FROM runs ORDER BY started_at DESC")]
    rank = {name: place for place, name in enumerate(newest_first)}
    drawn = families(policies, clean := _clean(found))
    drawn.sort(key=lambda lanes: min(rank.get(lane.nodes[0].policy["run_id"], 0) for lane in lanes))
    return page(request, "lineage", 200, families=drawn, clean=clean, commands=resume_commands, **found)


@router.get("/policies")
def step_page(state: State, run: str, step: int) -> Response:
    with state.tables() as snapshot:
        return RedirectResponse(f"/policies/{quote(lineage.version_at(snapshot, run, step), safe='')}", 303)


@router.get("/policies/{version}")
def policy_page(
    request: Request, state: State, version: str, number: Annotated[Page, Query(alias="page")] = 1
) -> Response:
    with state.tables() as snapshot:
        policies = lineage.all_policies(state.lake.home, snapshot)
        found = lineage.policy(state.lake.home, snapshot, policies, version, number)
        found["releases"] = _measured(state.releases.of(snapshot, version, patience=_PATIENCE_SECONDS))
    root = found["stretches"][0]["policies"][0]
    drawn = families(policies, [version, *(clean := _clean(found))])
    found |= {"family": next((lanes for lanes in drawn if lanes[0].nodes[0].policy is root), []), "clean": clean}
    return page(request, "policy", 200, number=number, size=lineage.SAMPLES_A_PAGE, commands=resume_commands, **found)


@router.get("/releases")
def releases_page(request: Request, state: State) -> Response:
    with state.tables() as snapshot:
        return page(request, "releases", releases=_measured(state.releases.of(snapshot, patience=_PATIENCE_SECONDS)))


@router.get("/incidents")
def incidents_page(request: Request, state: State) -> Response:
    with state.tables() as snapshot:
        return page(request, "incidents", incidents=episodes.all_incidents(snapshot))


def _clean(found: Row) -> list[str]:
    return [each["clean"]["policy_version"] for each in found["resume_from"] if each["clean"]]


def _measured(rows: list[Row]) -> list[Row]:
    return [row | {"measures": releases.measures(row)} for row in rows]
