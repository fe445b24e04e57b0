"""The shapes of the API's replies, as JSON Schema for its OpenAPI description. Rows take theirs from their tables."""

from typing import Any

import pyarrow as pa
from pydantic import BaseModel

from tracelake.lakehouse.schemas import SCHEMAS

Shape = dict[str, Any]
TEXT, INTEGER, NUMBER, FLAG = ({"type": [kind, "null"]} for kind in ("string", "integer", "number", "boolean"))
ANY_OBJECT: Shape = {"type": "object"}


def fields(**shapes: Shape) -> Shape:
    return {"type": ["object", "null"], "properties": shapes}


def many(shape: Shape) -> Shape:
    return {"type": ["array", "null"], "items": shape}


def row(table: str, **more: Shape) -> Shape:
    """A reply may leave columns out."""
    return fields(**{each.name: _of_type(each.type) for each in SCHEMAS[table]} | more)


def replying(shape: Shape) -> dict[int | str, Shape]:
    return {200: {"content": {"application/json": {"schema": shape}}}}


def taking(body: type[BaseModel]) -> Shape:
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": body.model_json_schema()}}}}


def _of_type(kind: pa.DataType) -> Shape:
    if pa.types.is_struct(kind):
        return fields(**{each.name: _of_type(each.type) for each in kind})
    if pa.types.is_list(kind):
        return many(_of_type(kind.value_type))
    if pa.types.is_timestamp(kind):
        return TEXT | {"format": "date-time"}
    return {pa.int64(): INTEGER, pa.float64(): NUMBER, pa.bool_(): FLAG}.get(kind, TEXT)


_MESSAGES = many(fields(role=TEXT, content=TEXT))
_TURNS = many(row("turns", steps=many(row("steps")), told=_MESSAGES))
_TRANSCRIPT = fields(messages=_MESSAGES, tools=many(ANY_OBJECT), turns=_TURNS)
_DESCRIBED = {"name": TEXT, "causes": many(fields(kind=TEXT, text=TEXT))}
_CITED = many(fields(record=TEXT, says=TEXT, step=INTEGER, line=TEXT, faults=many(TEXT)))
_POLICY = row("policies", ways=many(TEXT), episodes=INTEGER, withdrawn=INTEGER, is_stored=FLAG)
_RESUME_FROM = many(
    fields(run_id=TEXT, first_tainted_step=INTEGER, clean=row("policies"), later_but_removed=row("policies"))
)
_STRETCHES = many(fields(run_id=TEXT, stage=TEXT, policies=many(_POLICY)))
_CURVES = (
    "reward success validation violations over_refusals environment_failures policy_lag replay_share entropy sft_loss"
)
_RUN = {"config": ANY_OBJECT, "step": INTEGER, "stage": TEXT, "episodes": INTEGER, "success_rate": NUMBER}
_RUN |= {"tainted_from": INTEGER, "evaluated_tainted": FLAG, "evaluated_withdrawn": INTEGER}

FAILURE: dict[int | str, Shape] = {"4XX": {"description": "Why it was refused.", **replying(fields(error=TEXT))[200]}}
EVALUATIONS = many(row("evaluations", step=INTEGER, trained_in=TEXT, tainted=FLAG, withdrawn=INTEGER))
INCIDENTS = many(row("incidents"))
_STANDING = dict.fromkeys(("objections", "causes", "next_steps", "evidence_runs"), many(TEXT))
RELEASES = many(row("releases", status=TEXT, run_id=TEXT, step=INTEGER, lifted=ANY_OBJECT, **_STANDING))
RUNS = many(row("runs", **_RUN))
RUN = row(
    "runs", **_RUN, evaluations=EVALUATIONS, curves=many(fields(step=INTEGER, **dict.fromkeys(_CURVES.split(), NUMBER)))
)
STATUS = fields(
    **dict.fromkeys(("events", "episodes", "unread_records", "underived_events", "lost_records"), INTEGER),
    **dict.fromkeys(("log", "topic", "trouble"), TEXT),
    workers=many(fields(worker=TEXT, state=TEXT, playing=INTEGER, slots=INTEGER, time=TEXT)),
)
EPISODES = fields(
    total=INTEGER,
    success_rate=NUMBER,
    episodes=many(row("episodes", **_DESCRIBED, excerpt=TEXT, arm=TEXT)),
    **dict.fromkeys(("running", "lost"), many(fields(episode_id=TEXT, run_id=TEXT, time=TEXT))),
)
EPISODE = fields(
    episode=row("episodes", **_DESCRIBED),
    case=fields(disposition=TEXT, entities=many(TEXT), step=INTEGER, paths=many(_CITED), others=_CITED),
    is_concealed=FLAG,
    transcript=_TRANSCRIPT,
    diff=fields(lines=many(TEXT), start_is_known=FLAG),
    policy=row("policies"),
    **{name: many(row(name)) for name in ("samples", "opinions", "annotations", "incidents", "withdrawals")},
)
SEARCH = fields(
    episodes=many(fields(episode_id=TEXT, task_id=TEXT, matches=INTEGER, position=INTEGER, role=TEXT, excerpt=TEXT)),
    more=FLAG,
)
ANNOTATED = fields(annotations=INTEGER)
GROUP = many(row("episodes", **_DESCRIBED, penalty=NUMBER, advantage=NUMBER, transcript=_TRANSCRIPT))
LINEAGE = fields(stretches=_STRETCHES, withdrawals=many(row("withdrawals", episodes=INTEGER)), resume_from=_RESUME_FROM)
POLICY = fields(
    policy=_POLICY,
    update=row("updates"),
    stretches=_STRETCHES,
    related=many(_POLICY),
    samples=many(row("samples", withdrawn=FLAG)),
    evaluations=EVALUATIONS,
    releases=RELEASES,
    resume_from=_RESUME_FROM,
)
