"""Checkpoints, releases and incidents."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from tracelake.api.queries import episodes, lineage
from tracelake.server.json_routes import Page
from tracelake.server.rendering import page
from tracelake.server.state import State

router = APIRouter()


@router.get("/lineage")
def lineage_page(request: Request, state: State) -> Response:
    with state.tables() as snapshot:
        return page(request, "lineage", 200, **lineage.overview(snapshot))


@router.get("/policies/{version}")
def policy_page(
    request: Request, state: State, version: str, number: Annotated[Page, Query(alias="page")] = 1
) -> Response:
    with state.tables() as snapshot:
        found = lineage.policy(snapshot, version, number)
    return page(request, "policy", 200, number=number, size=lineage.SAMPLES_A_PAGE, **found)


@router.get("/releases")
def releases_page(request: Request, state: State) -> Response:
    with state.tables() as snapshot:
        return page(request, "releases", releases=lineage.releases(snapshot))


@router.get("/incidents")
def incidents_page(request: Request, state: State) -> Response:
    with state.tables() as snapshot:
        return page(request, "incidents", incidents=episodes.all_incidents(snapshot))
