"""Runs, their curves and their reports."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse, HTMLResponse

from tracelake.api.queries import episodes, runs
from tracelake.api.queries.outcome import outcome, stored_report
from tracelake.core.errors import BadInput
from tracelake.evaluation.report.disclosures import Disclosures
from tracelake.evaluation.report.verdict import ARM_NAMES, sign
from tracelake.evaluation.report.writing import report_page
from tracelake.lakehouse.liveness import way_on
from tracelake.lakehouse.query import Row
from tracelake.replay.corrections.withdrawal import resume_commands
from tracelake.server.charts import MAX_LINES, SMOOTHINGS, charts
from tracelake.server.json_routes import Page
from tracelake.server.rendering import page
from tracelake.server.state import State

router = APIRouter()
_EVALUATIONS_A_PAGE = 100
Smoothing = Literal["none", "light", "strong", "heavy"]
_REPORT_HEADERS = {
    "Content-Security-Policy": "sandbox; default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'"
}


@router.get("/")
@router.get("/runs")
def runs_page(request: Request, state: State) -> Response:
    with state.tables() as snapshot:
        return page(request, "runs", runs=runs.runs(snapshot), machinery=state.status(snapshot))


@router.get("/runs/{run_id}")
def run_page(
    request: Request, state: State, run_id: str, smooth: Smoothing = "light", by: runs.Part | None = None
) -> Response:
    with state.tables() as snapshot:
        run = runs.run(snapshot, run_id)
        parts = runs.curves_by(snapshot, run_id, by) if by else {run_id: run["curves"]}
        found = outcome(state.lake.home, snapshot, run) | {
            "latest": episodes.episodes(snapshot, episodes.Filters(run=run_id, size=10))["episodes"],
            "running": episodes.running(state.lake.reader, snapshot, run_id) if run["status"] == "running" else [],
            "machinery": state.status(snapshot),
            "releases": state.releases.of_run(snapshot, run_id, patience=0),
        }
    lines = dict([*parts.items()][:MAX_LINES])
    found |= _curves(lines, smooth) | {"by": by, "left_out": len(parts) - len(lines)}
    found |= {"settings": [*runs.settings_of(run["config"])], "way_on": way_on(run)}
    return page(request, "run", 200, run=run, arms=ARM_NAMES, sign=sign, commands=resume_commands, **found)


@router.get("/runs/{run_id}/report")
def run_report(state: State, run_id: str) -> Response:
    """While a run goes on, and for one that ended on another machine, it is made now and not stored."""
    with state.asked(reveal=False) as snapshot:
        is_stored = stored_report(state.lake.home, runs.summary(snapshot, run_id))
        if is_stored and (file := state.lake.home.run_folder(run_id) / "report.html").is_file():
            return FileResponse(file, headers=_REPORT_HEADERS)
        report = Disclosures(state.lake, snapshot, run_id, state.sources).all()
    return HTMLResponse(report_page(report), headers=_REPORT_HEADERS)


@router.get("/compare")
def compare_page(
    request: Request, state: State, run: Annotated[list[str] | None, Query()] = None, smooth: Smoothing = "light"
) -> Response:
    if not 0 < len(names := [*dict.fromkeys(run or ())]) <= MAX_LINES:
        raise BadInput(f"Tick from 1 to {MAX_LINES} runs on the Runs page, and then compare them.")
    with state.tables() as snapshot:
        chosen = [runs.run(snapshot, name) for name in names]
    settings = [dict(runs.settings_of(each["config"])) for each in chosen]
    by_key = {key: [each.get(key) for each in settings] for known in settings for key in known}
    differing = {key: values for key, values in by_key.items() if any(each != values[0] for each in values)}
    # Side by side, runs are lined up where their RL begins. A fork keeps its origin's steps.
    is_aligned = len(chosen) > 1 and not any(each["forked_from"] for each in chosen)
    origins = {each["run_id"]: each["rl_start"] or 0 for each in chosen} if is_aligned else None
    curves = _curves({each["run_id"]: each["curves"] for each in chosen}, smooth, origins)
    return page(request, "compare", 200, runs=chosen, differing=differing, **curves)


@router.get("/evaluations")
def evaluations_page(
    request: Request, state: State, run: str | None = None, number: Annotated[Page, Query(alias="page")] = 1
) -> Response:
    with state.tables() as snapshot:
        found = runs.evaluations(snapshot, run and runs.summary(snapshot, run)["run_id"])
    return page(request, "evaluations", 200, evaluations=found, run=run, number=number, size=_EVALUATIONS_A_PAGE)


def _curves(lines: dict[str, list[Row]], smooth: str, origins: dict[str, int] | None = None) -> Row:
    drawn = [*charts(lines, SMOOTHINGS[smooth], origins)]
    return {"charts": drawn, "names": [*lines], "smooth": smooth, "smoothings": SMOOTHINGS}
