"""Runs, their curves and their reports."""

import re
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse

from tracelake.api.queries import episodes, runs
from tracelake.api.reader import home_option
from tracelake.core.errors import BadInput, NotFound
from tracelake.core.plots import Plot, plot
from tracelake.lakehouse.liveness import way_on
from tracelake.lakehouse.query import Row
from tracelake.server.rendering import page
from tracelake.server.state import AppState, State

router = APIRouter()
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
_MAX_COMPARED = 6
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
        running, machinery = episodes.running(state.lake.reader, snapshot, run_id), state.status(snapshot)
    more: Row = {"settings": [*runs.settings_of(run["config"])], "has_report": _report(state, run_id).is_file()}
    more["way_on"] = way_on(run, home_option(state.lake.home.path))
    return page(
        request, "run", run=run, plots=_plots([run]), latest=latest, running=running, machinery=machinery, **more
    )


@router.get("/runs/{run_id}/report")
def report_page(state: State, run_id: str) -> Response:
    if not (re.fullmatch(r"\w[\w.-]{0,99}", run_id) and _report(state, run_id).is_file()):
        raise NotFound(f"Run {run_id} has no report yet. `tracelake report RUN` writes one.")
    return FileResponse(_report(state, run_id), headers={"Content-Security-Policy": _REPORT_POLICY})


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


@router.get("/evaluations")
def evaluations_page(request: Request, state: State) -> Response:
    with state.tables() as snapshot:
        return page(request, "evaluations", evaluations=runs.evaluations(snapshot))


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
