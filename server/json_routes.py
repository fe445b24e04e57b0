"""The JSON API, and the event stream."""

import asyncio
import json
from itertools import islice
from tempfile import TemporaryFile
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Header, HTTPException, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field, ValidationError
from starlette.background import BackgroundTask

from tracelake.api.queries import episodes, groups, lineage, runs
from tracelake.api.queries.search import search
from tracelake.core.display import plain, write_csv
from tracelake.core.errors import BadInput, explain
from tracelake.core.types import Label
from tracelake.evaluation.annotations import Annotation, annotate
from tracelake.server import json_shapes as shapes
from tracelake.server.addresses import refuse_unknown_parameters
from tracelake.server.feed import Wanted
from tracelake.server.json_shapes import replying
from tracelake.server.state import State

router = APIRouter(prefix="/api", responses={**shapes.FAILURE}, dependencies=[Depends(refuse_unknown_parameters)])
Reveal = Annotated[bool, Query(description="Include the content of quarantined episodes.")]
Sql = Annotated[str, Query(description="One SELECT, in DuckDB's dialect.")]
Page = Annotated[int, Query(ge=1, le=10**9)]
_MAX_CLIENTS = 256
_MAX_JSON_ROWS, _MAX_BODY_BYTES = 100_000, 2**20


class Subscription(BaseModel):
    run: list[str] = Field(default=[], description="Only these runs' events.")
    episode: list[str] = Field(default=[], description="Only these episodes' events.")
    type: list[str] = Field(default=[], description="Only events of these types.")
    run_id: list[str] = Field(default=[], description="The same as `run`.")
    episode_id: list[str] = Field(default=[], description="The same as `episode`.")
    start: Literal["now", "beginning"] = Field(default="now", description="Where to begin without an id.")
    reveal: bool = Field(default=False, description="Include the content of quarantined episodes.")
    last_event_id: str = Field(default="", description="For a client that cannot set the header.")


class NewAnnotation(Annotation):
    episodes: list[str] = Field(default=[], description="Ids, or their starts.")
    where: str | None = Field(default=None, description="A condition on `episodes`, in SQL.")
    author: Label = "api"


@router.get("/events/stream", response_class=StreamingResponse, responses={200: {"content": {"text/event-stream": {}}}})
async def stream_events(
    state: State, asked: Annotated[Subscription, Query()], last_event_id: Annotated[str, Header()] = ""
) -> Response:
    """Server-Sent Events. Each one's data is an event as the log holds it, with its `partition` and `offset`."""
    if state.feed.clients >= _MAX_CLIENTS:
        raise HTTPException(503, f"the stream has its limit of {_MAX_CLIENTS} clients", {"Retry-After": "5"})
    place = await state.feed.place(last_event_id or asked.last_event_id, from_start=asked.start == "beginning")
    runs, episode_ids = frozenset(asked.run + asked.run_id), frozenset(asked.episode + asked.episode_id)
    wanted = Wanted(runs, episode_ids, frozenset(asked.type), asked.reveal)
    state.feed.quarantined.update(await asyncio.to_thread(state.quarantined))
    return StreamingResponse(
        state.feed.messages(place, wanted), media_type="text/event-stream", headers={"X-Accel-Buffering": "no"}
    )


@router.get("/status", responses=replying(shapes.STATUS))
def get_status(state: State) -> Response:
    """An object with `events`, `episodes`, the lag as `unread_records` and `underived_events`, and `workers`."""
    with state.tables() as snapshot:
        return _json(state.status(snapshot))


@router.get("/runs", responses=replying(shapes.RUNS))
def list_runs(state: State) -> Response:
    """A list of runs, newest first, each with its `config`, last `step` and latest `success_rate`."""
    with state.tables() as snapshot:
        return _json(runs.runs(snapshot))


@router.get("/runs/{run_id}", responses=replying(shapes.RUN))
def get_run(state: State, run_id: str) -> Response:
    """A run with its `evaluations`, and its `curves` as a list of figures by `step`."""
    with state.tables() as snapshot:
        return _json(runs.run(snapshot, run_id))


@router.get("/episodes", responses=replying(shapes.EPISODES))
def list_episodes(state: State, filters: Annotated[episodes.Filters, Query()]) -> Response:
    """One page of ended `episodes`, the `total` that match, and those that are `running` or `lost`."""
    with state.tables(confined=bool(filters.where)) as snapshot:
        return _json(episodes.episodes(snapshot, filters) | episodes.unended(state.lake.reader, snapshot, filters.run))


@router.get("/episodes/{episode_id}", responses=replying(shapes.EPISODE))
def get_episode(state: State, episode_id: str, reveal: Reveal = False) -> Response:
    """Its row as `episode`, its `transcript` and `diff`, the `samples` that used it, `opinions` and `annotations`."""
    with state.tables() as snapshot:
        return _json(episodes.episode(state.lake.reader, state.sources, snapshot, episode_id, reveal=reveal))


@router.get("/search", responses=replying(shapes.SEARCH))
def search_episodes(
    state: State,
    q: Annotated[str, Query(description="A word or a phrase, in any letter case.")],
    where: Annotated[str | None, Query(description="A condition on `episodes`, in SQL.")] = None,
    limit: Annotated[int, Query(ge=1, le=_MAX_JSON_ROWS)] = 1000,
    reveal: Reveal = False,
) -> Response:
    """The newest `episodes` that mention the text, each with an `excerpt`, and whether there are `more`."""
    with state.asked(reveal=reveal) as snapshot:
        found = search(snapshot, q, where, limit + 1)
    return _json({"episodes": found[:limit], "more": len(found) > limit})


@router.post("/annotations", responses=replying(shapes.ANNOTATED), openapi_extra=shapes.taking(NewAnnotation))
async def add_annotations(request: Request, state: State) -> Response:
    """Give a label or a score to the `episodes` named, or to those for which `where` holds."""
    body = bytearray()
    async for chunk in request.stream():
        if len(body := body + chunk) > _MAX_BODY_BYTES:
            raise HTTPException(413, f"the body is larger than the limit of {_MAX_BODY_BYTES // 2**20} MiB")
    try:
        asked = NewAnnotation.model_validate_json(body)
    except ValidationError as error:
        raise BadInput(f"the body: {explain(error)}") from None

    def record() -> int:
        with state.asked(reveal=False) as snapshot:
            return annotate(state.lake.home, snapshot, asked, asked.episodes, asked.where)

    return _json({"annotations": await asyncio.to_thread(record)})


@router.get("/groups", responses=replying(shapes.GROUP))
def get_group(state: State, group_id: Annotated[str, Query(alias="id")]) -> Response:
    """A list of the attempts at one task, best first, each with its `penalty`, `advantage` and `transcript`."""
    with state.tables() as snapshot:
        return _json(groups.with_transcripts(state.lake.reader, snapshot, groups.attempts(snapshot, group_id)))


@router.get("/lineage", responses=replying(shapes.LINEAGE))
def get_lineage(state: State) -> Response:
    """Every checkpoint, in `stretches` of one run and stage, the `withdrawals`, and where to `resume_from`."""
    with state.tables() as snapshot:
        return _json(lineage.overview(state.lake.home, snapshot, lineage.all_policies(state.lake.home, snapshot)))


@router.get("/policies/{version}", responses=replying(shapes.POLICY))
def get_policy(state: State, version: str, page: Page = 1) -> Response:
    """A checkpoint as `policy`, its `update`, a page of its `samples`, and its ancestors in `stretches`."""
    with state.tables() as snapshot:
        found = lineage.policy(
            state.lake.home, snapshot, lineage.all_policies(state.lake.home, snapshot), version, page
        )
        return _json(found | {"releases": state.releases.of(snapshot, version, patience=state.query_seconds / 2)})


@router.get("/evaluations", responses=replying(shapes.EVALUATIONS))
def list_evaluations(state: State) -> Response:
    """The rows of `evaluations`, newest first."""
    with state.tables() as snapshot:
        return _json(runs.evaluations(snapshot))


@router.get("/releases", responses=replying(shapes.RELEASES))
def list_releases(state: State) -> Response:
    """Each decision, newest first, with its present `status` and the `objections` of `release check`."""
    with state.tables() as snapshot:
        return _json(state.releases.of(snapshot, patience=state.query_seconds / 2))


@router.get("/incidents", responses=replying(shapes.INCIDENTS))
def list_incidents(state: State) -> Response:
    """The rows of `incidents`, newest first."""
    with state.tables() as snapshot:
        return _json(episodes.all_incidents(snapshot))


@router.get("/sql", responses=replying(shapes.many(shapes.ANY_OBJECT)))
def run_sql(state: State, q: Sql, reveal: Reveal = False) -> Response:
    """A list of row objects. More than 100,000 are refused."""
    with state.results(q, reveal=reveal) as (columns, rows):
        found = [dict(zip(columns, row, strict=True)) for row in islice(rows, _MAX_JSON_ROWS + 1)]
    if len(found) > _MAX_JSON_ROWS:
        raise BadInput(f"SQL: more than the limit of {_MAX_JSON_ROWS:,} rows; add a LIMIT, or ask for CSV")
    return _json(found)


@router.get("/sql.csv", response_class=StreamingResponse, responses={200: {"content": {"text/csv": {}}}})
def download_sql(state: State, q: Sql, reveal: Reveal = False) -> Response:
    """All rows as CSV. A cell that a spreadsheet would run as a formula starts with an apostrophe."""
    # Written out first, so that a query that fails halfway gives an error and not half a file.
    file = TemporaryFile("w+", encoding="utf-8", newline="")  # noqa: SIM115
    try:
        with state.results(q, reveal=reveal) as (columns, rows):
            write_csv(file, columns, rows)
    except BaseException:
        file.close()
        raise
    file.seek(0)
    headers = {"Content-Disposition": 'attachment; filename="query.csv"'}
    return StreamingResponse(iter(lambda: file.read(2**20), ""), 200, headers, "text/csv", BackgroundTask(file.close))


def _json(value: object) -> Response:
    return Response(json.dumps(plain(value)), media_type="application/json")
