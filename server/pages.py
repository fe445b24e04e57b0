"""The pages. Each is drawn here in full, so every view has a URL, and the script only keeps it fresh."""

import re
import time
from itertools import islice
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import parse_qs

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse, RedirectResponse

from tracelake.api.queries import console, episodes, lineage, runs
from tracelake.core.errors import BadInput, NotFound
from tracelake.core.plots import Plot, plot
from tracelake.lakehouse.query import Row
from tracelake.lakehouse.status import dead_letter_counts
from tracelake.server.guard import COOKIE, cookie_for, is_same
from tracelake.server.json_routes import Page
from tracelake.server.metrics import CONTENT_TYPE, exposition
from tracelake.server.rendering import page
from tracelake.server.state import AppState, State

router = APIRouter(include_in_schema=False)
_SHARES = "success", "validation", "violations", "over_refusals", "environment_failures", "replay_share"
_CURVES = {
    "reward": ("Reward", 1),
    "success": ("Success", 1),
    "violations": ("Violations", 0.1),
    "over_refusals": ("Over-refusals", 0.1),
    "environment_failures": ("Environment failures", 0.1),
    "validation": ("Validation success", 1),
    "policy_lag": ("Policy lag", 1),
    "replay_share": ("Replay share", 1),
    "entropy": ("Entropy", 0),
    "sft_loss": ("SFT loss", 0),
}
_MAX_COMPARED, _MAX_ROWS, _MAX_FORM_BYTES = 6, 1000, 2**16
_REPORT_POLICY = "sandbox; default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'"


@router.get("/")
@router.get("/runs")
def runs_page(request: Request, state: State) -> Response:
    with state.tables() as snapshot:
        return page(request, "runs", runs=runs.runs(snapshot), machinery=state.status(snapshot))


@router.get("/runs/{run_id}")
def run_page(request: Request, state: State, run_id: str) -> Response:
    with state.tables() as snapshot:
        run = runs.run(snapshot, run_id)
        latest = episodes.episodes(snapshot, episodes.Filters(run=run_id, size=10))["episodes"]
        running, machinery = episodes.running(state.lake.home.trust, snapshot, run_id), state.status(snapshot)
    more: Row = {"settings": [*runs.settings_of(run["config"])], "has_report": _report(state, run_id).is_file()}
    return page(
        request, "run", run=run, plots=_plots([run]), latest=latest, running=running, machinery=machinery, **more
    )


@router.get("/runs/{run_id}/report")
def report_page(state: State, run_id: str) -> Response:
    if not (re.fullmatch(r"\w[\w.-]{0,99}", run_id) and _report(state, run_id).is_file()):
        raise NotFound(f"Run {run_id} has no report yet. `tracelake report RUN` writes one.")
    return FileResponse(_report(state, run_id), headers={"Content-Security-Policy": _REPORT_POLICY})


@router.get("/metrics")
def metrics_page(state: State) -> Response:
    with state.tables() as snapshot:
        status = state.status(snapshot) | {"dead_letters": sum(dead_letter_counts(state.lake).values())}
        return Response(exposition(snapshot, status), media_type=CONTENT_TYPE)


@router.get("/compare")
def compare_page(request: Request, state: State, run: Annotated[list[str] | None, Query()] = None) -> Response:
    if not 0 < len(names := [*dict.fromkeys(run or ())]) <= _MAX_COMPARED:
        raise BadInput(f"Tick from 1 to {_MAX_COMPARED} runs on the Runs page, and then compare them.")
    with state.tables() as snapshot:
        chosen = [runs.run(snapshot, name) for name in names]
    settings = [dict(runs.settings_of(each["config"])) for each in chosen]
    by_key = {key: [each.get(key) for each in settings] for known in settings for key in known}
    differing = {key: values for key, values in by_key.items() if any(each != values[0] for each in values)}
    return page(request, "compare", runs=chosen, plots=_plots(chosen), differing=differing)


@router.get("/episodes")
def episodes_page(request: Request, state: State, filters: Annotated[episodes.Filters, Query()]) -> Response:
    found: Row = {"total": 0, "success_rate": None, "episodes": [], "error": None}
    with state.tables() as snapshot:
        more = {
            "choices": episodes.choices(snapshot),
            "running": episodes.running(state.lake.home.trust, snapshot, filters.run),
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


@router.get("/evaluations")
def evaluations_page(request: Request, state: State) -> Response:
    with state.tables() as snapshot:
        return page(request, "evaluations", evaluations=runs.evaluations(snapshot))


@router.get("/releases")
def releases_page(request: Request, state: State) -> Response:
    with state.tables() as snapshot:
        return page(request, "releases", releases=lineage.releases(snapshot))


@router.get("/incidents")
def incidents_page(request: Request, state: State) -> Response:
    with state.tables() as snapshot:
        return page(request, "incidents", incidents=episodes.all_incidents(snapshot))


@router.api_route("/sql", methods=["GET", "POST"])
def sql_page(request: Request, state: State, q: str = "") -> Response:
    """As with an episode, it takes a POST to see quarantined content."""
    reveal, began = request.method == "POST", time.perf_counter()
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


@router.api_route("/login", methods=["GET", "POST"])
async def login_page(request: Request, state: State, then: str = "/") -> Response:
    if state.token is None:
        return RedirectResponse("/", 303)
    if request.method == "GET":
        return page(request, "login", is_wrong=False)
    form = b""
    async for part in request.stream():
        if len(form := form + part) > _MAX_FORM_BYTES:
            break
    if not is_same(parse_qs(form.decode(errors="replace")).get("token", [""])[0], state.token):
        return page(request, "login", 401, is_wrong=True)
    response = RedirectResponse(then if re.match(r"/\w", then) else "/", 303)
    response.set_cookie(
        COOKIE, cookie_for(state.token), httponly=True, samesite="lax", secure=request.url.scheme == "https"
    )
    return response


def _report(state: AppState, run_id: str) -> Path:
    return state.lake.home.run_folder(run_id) / "report.html"


def _plots(chosen: list[Row]) -> list[tuple[Plot, bool]]:
    """Each with whether it shows a share."""
    found = []
    for name, (title, top) in _CURVES.items():
        # Side by side, runs are lined up where their RL begins. A fork keeps its origin's steps.
        aligned = len(chosen) > 1 and name != "sft_loss" and not any(run["forked_from"] for run in chosen)
        points = (
            (run["run_id"], row["step"] - (aligned and (run["rl_start"] or 0)), row[name])
            for run in chosen
            for row in run["curves"]
        )
        if drawn := plot(title, "RL update" if aligned else "step", points, top, least=1):
            found.append((drawn, name in _SHARES))
    return found
