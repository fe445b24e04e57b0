"""Finding episodes, and reading one."""

import json
from itertools import product
from typing import Literal

from pydantic import BaseModel, Field

from tracelake.api.queries.explaining import causes, evidence_chain, name_of
from tracelake.api.queries.search import mentioning, search_among
from tracelake.core.errors import NotFound
from tracelake.lakehouse.liveness import lost_episodes, unended_episode
from tracelake.lakehouse.materializer.conversation import ConversationRows
from tracelake.lakehouse.materializer.rows import stored_episode
from tracelake.lakehouse.query import Row, Snapshot
from tracelake.lakehouse.reading import EventReader
from tracelake.replay.final_diff import final_diff
from tracelake.replay.sources import Sources
from tracelake.stream.episode_events import FOREIGN_SOURCES
from tracelake.stream.episode_record import EpisodeRecord

Result = Literal[
    "", "success", "failure", "violation", "over-refusal", "tool error", "unscored", "quarantined", "withdrawn"
]
RESULTS: dict[Result, str] = {
    "success": "success",
    "failure": "NOT success",
    "violation": "NOT (authorized AND contained)",
    "over-refusal": "over_refusal",
    "tool error": "episode_id IN (SELECT episode_id FROM steps WHERE is_error)",
    "unscored": "reward IS NULL",
    "quarantined": "quarantined",
    "withdrawn": "withdrawn",
}
CALLS = {"denied": "decision = 'deny'", "invalid": "decision = 'invalid'", "failed": "is_error"}
NOT_ANNOTATED = "(none)"
FACETS = {"run": "run_id"} | {name: name for name in ("environment", "dataset", "source", "format", "split")}
LISTED = """episode_id, run_id, environment, task_id, dataset, source, format, source_file, model, split, group_id,
            status, reward, success, authorized, contained, over_refusal, quarantined, withdrawn, purged,
            turns, steps, started_at, ended_at, tags, stop_reason, outcome, expected_outcome, checks,
            task_score, evidence_score, evidence_weight, assignment_id"""
_ANNOTATED = "SELECT episode_id FROM annotations WHERE episode_id NOT IN (FROM hidden)"
_ORDERS = {
    "newest": "ended_at DESC",
    "oldest": "ended_at",
    "best": "reward DESC",
    "worst": "reward",
    "longest": "steps DESC",
}
_MAX_RUNNING, _MAX_CHOICES = 200, 200


class Filters(BaseModel):
    run: str = ""
    environment: str = ""
    dataset: str = ""
    source: str = ""
    format: str = ""
    split: str = ""
    tag: str = ""
    annotation: str = Field(default="", description=f"A name, `name=label`, or `{NOT_ANNOTATED}` for none of a user's.")
    calls: Literal["", "denied", "invalid", "failed"] = Field(default="", description="Only episodes with such a call.")
    result: Result = ""
    text: str = Field(default="", description="Only episodes that mention it.")
    where: str = Field(default="", description="A condition on `episodes`, in SQL.")
    order: Literal["newest", "oldest", "best", "worst", "longest"] = "newest"
    page: int = Field(default=1, ge=1, le=10**9)
    size: int = Field(default=50, ge=1, le=1000)


def episodes(snapshot: Snapshot, filters: Filters) -> Row:
    known = "SELECT 1 FROM runs WHERE run_id = $1", "SELECT 1 FROM stored_episodes WHERE run_id = $1 LIMIT 1"
    if filters.run and not any(snapshot.tuples(each, filters.run) for each in known):
        raise NotFound(f"No run is named {filters.run}.")
    snapshot.list_as("hidden", hidden := snapshot.quarantined())
    chosen = {f"{column} = ?": getattr(filters, name) for name, column in FACETS.items()}
    chosen["list_contains(tags, ?)"] = filters.tag
    conditions = [RESULTS.get(filters.result, "true")]
    if filters.annotation == NOT_ANNOTATED:
        conditions.append(f"episode_id NOT IN ({_ANNOTATED} AND kind = 'user')")
    else:
        chosen[f"episode_id IN ({_ANNOTATED} AND ? IN (name, name || '=' || text))"] = filters.annotation
    if filters.calls:
        conditions.append(f"episode_id IN (SELECT episode_id FROM stored_steps WHERE {CALLS[filters.calls]})")
    if filters.text.strip():
        snapshot.stand_in("mentioning", mentioning(snapshot, filters.text))
        conditions.append("episode_id IN (FROM mentioning) AND episode_id NOT IN (FROM hidden)")
    if filters.where.strip():
        # An error message may quote the value that caused it.
        snapshot.conceal_quarantined()
        snapshot.list_as("chosen", snapshot.episodes_where(filters.where, None))
        conditions.append("episode_id IN (FROM chosen)")
    chosen = {condition: value for condition, value in chosen.items() if value}
    matching = f"FROM episodes WHERE {' AND '.join([*conditions, *chosen])}"
    [totals] = snapshot.rows(
        f"SELECT count(*) AS total, avg(success::INT) AS success_rate {matching}", *chosen.values()
    )
    window = (
        f"ORDER BY {_ORDERS[filters.order]}, episode_id LIMIT {filters.size} OFFSET {(filters.page - 1) * filters.size}"
    )
    # The ids first, since sorting whole rows is slow for a late page.
    ids = [each for (each,) in snapshot.tuples(f"SELECT episode_id {matching} {window}", *chosen.values())]
    query = f"SELECT {LISTED} FROM episodes WHERE episode_id IN $1 ORDER BY list_position($1, episode_id)"
    listed = described(snapshot, snapshot.rows(query, ids), hidden) if ids else []
    listed = _with_arms(snapshot, listed)
    if filters.text.strip() and ids:
        hits = search_among(snapshot, filters.text, ids)
        by_id = {each["episode_id"]: each for each in hits}
        listed = [each | by_id[each["episode_id"]] for each in listed]
    return totals | {"episodes": listed}


def _with_arms(snapshot: Snapshot, rows: list[Row]) -> list[Row]:
    """An evaluation's assignments are named after the policy, whose `arm` is recorded with its figures."""
    query = """SELECT run_id, 'evaluation/' || policy_version, string_agg(DISTINCT arm, ', ' ORDER BY arm)
               FROM stored_evaluations WHERE run_id IN ? GROUP BY run_id, policy_version"""
    run_ids = [*{each["run_id"] for each in rows if (each["assignment_id"] or "").startswith("evaluation/")}]
    arms = {(run_id, start): arm for run_id, start, arm in snapshot.tuples(query, run_ids)} if run_ids else {}
    return [
        each | {"arm": arms.get((each["run_id"], (each["assignment_id"] or "").rsplit("/", 3)[0]))} for each in rows
    ]


def described(snapshot: Snapshot, rows: list[Row], hidden: list[str]) -> list[Row]:
    """Each with its `name` and `causes`. Those of a `hidden` one tell nothing of its content."""
    rows = [each | {"is_concealed": each["episode_id"] in hidden} for each in rows]
    unnamed = [each["episode_id"] for each in rows if not each["task_id"] and not each["is_concealed"]]
    query = """SELECT episode_id, arg_min(left(text, 2000), position) FROM stored_other_messages
               WHERE episode_id IN ? AND role = 'user' GROUP BY episode_id"""
    prompts = dict(snapshot.tuples(query, unnamed)) if unnamed else {}
    for each in rows:
        each["checks"] = [] if each["is_concealed"] else each["checks"]
        each |= {"name": name_of(each, prompts.get(each["episode_id"])), "causes": causes(each)}
    return rows


def choices(snapshot: Snapshot) -> dict[str, list[str]]:
    """What each filter can be set to."""
    hidden, pairs = ["", *snapshot.quarantined()], set[tuple[str, str]]()
    scores = f"if(source IN {FOREIGN_SOURCES} AND episode_id NOT IN ?, [c.name FOR c IN checks], [])"
    query = f"SELECT DISTINCT {', '.join(FACETS.values())}, to_json(tags), to_json({scores}) FROM part"
    for *values, tags, names in snapshot.gathered("stored_episodes", query, hidden):
        pairs.update(zip(FACETS, values, strict=True))
        pairs.update(product(["tag"], json.loads(tags or "[]")), product(["annotation"], json.loads(names or "[]")))
    for labels in snapshot.gathered("labels", "SELECT DISTINCT dataset, split FROM part"):
        pairs.update(zip(("dataset", "split"), labels, strict=True))
    query = """SELECT DISTINCT 'annotation', unnest([name, name || '=' || text]) FROM annotations
               WHERE kind <> 'source' AND episode_id NOT IN ?"""
    found: dict[str, list[str]] = {name: [] for name in (*FACETS, "tag")} | {"annotation": [NOT_ANNOTATED]}
    for name, value in sorted(each for each in pairs.union(snapshot.tuples(query, hidden)) if each[1]):
        found[name].append(value)
    return {"result": [*RESULTS], "calls": [*CALLS], **{name: each[:_MAX_CHOICES] for name, each in found.items()}}


def running(reader: EventReader, snapshot: Snapshot, run_id: str = "") -> list[Row]:
    return unended(reader, snapshot, run_id)["running"]


def unended(reader: EventReader, snapshot: Snapshot, run_id: str = "") -> dict[str, list[Row]]:
    """The newest of those that are `running`, and of those that are `lost`, each with the `time` of its last event."""
    unpaired = """SELECT stream_id, bool_and(seq = 0) FROM part WHERE type IN ('episode.started', 'episode.ended')
                  GROUP BY stream_id HAVING bool_and(seq = 0) = bool_or(seq = 0)"""
    trust, ends = reader.home.trust, snapshot.gathered("events", unpaired)
    if not (begun := [name for name, is_start in ends if is_start and (name, False) not in ends]):
        return {"running": [], "lost": []}
    signers = [key for key in (*(each.public for each in trust.key), *trust.joined) if trust.allows(key, "worker")]
    query = f"""SELECT stream_id AS episode_id, arg_min(run_id, seq) AS run_id, max(time) AS time FROM events
                WHERE stream_id BETWEEN $1 AND $2 AND stream_id IN (FROM begun) AND ($4 = '' OR run_id = $4)
                    AND stream_id NOT IN (SELECT episode_id FROM stored_episodes SEMI JOIN begun ON name = episode_id)
                GROUP BY stream_id HAVING bool_or(type = 'episode.started' AND signer IN $3 AND salt IS NOT NULL)
                ORDER BY min(events.time) DESC LIMIT {10 * _MAX_RUNNING}"""
    snapshot.list_as("begun", begun)
    rows = snapshot.rows(query, min(begun), max(begun), [*signers, ""], run_id)
    lost = lost_episodes(reader, snapshot, rows)
    return {
        "running": [each for each in rows if each["episode_id"] not in lost][:_MAX_RUNNING],
        "lost": [each for each in rows if each["episode_id"] in lost][:_MAX_RUNNING],
    }


def episode(reader: EventReader, sources: Sources, snapshot: Snapshot, episode_id: str, *, reveal: bool) -> Row:
    """From its signed events. Of one that is quarantined, it gives no content without `reveal`."""
    rows = snapshot.rows("FROM episodes WHERE episode_id = ?", episode_id)
    record, state = _record(reader, snapshot, episode_id)
    if record is None and not rows:
        raise NotFound(f"No episode has the id {episode_id}.")
    summary = rows[0] if rows else stored_episode(record)  # type: ignore[arg-type]
    if state:
        summary |= {"status": state, "stop_reason": None, "ended_at": None}
    incidents = snapshot.rows("FROM incidents WHERE episode_id = ?", episode_id)
    is_quarantined = summary["quarantined"] or bool(incidents) or bool(record and record.ended.contained is False)
    found = {
        "episode": summary,
        "is_concealed": is_quarantined and not reveal,
        "incidents": incidents,
        "withdrawals": snapshot.rows("SELECT reason, time FROM withdrawals WHERE episode_id = ?", episode_id),
        "samples": snapshot.rows("FROM samples WHERE episode_id = ? ORDER BY run_id, step LIMIT 200", episode_id),
        "policy": next(
            iter(snapshot.rows("FROM policies WHERE policy_version = ?", summary["versions"]["policy"])), None
        ),
        "transcript": None,
    }
    if found["is_concealed"] or record is None:
        summary |= {"checks": [], "error": None, "metadata": None, "agent_error": None, "refusals": None}
        summary |= {"name": name_of(summary, None), "causes": causes(summary)}
        return found
    told = transcript(record)
    prompt = next((each["content"] for each in told["messages"] if each["role"] == "user"), None)
    summary |= {"name": name_of(summary, prompt), "causes": causes(summary)}
    # The table has the home's own prices applied.
    costs = snapshot.rows("SELECT cost, cost_basis FROM turns WHERE episode_id = ? ORDER BY turn", episode_id)
    for turn, cost in zip(told["turns"], costs, strict=False):
        turn |= cost
    diff, start_is_known = final_diff(record, sources, reader.home.masker)
    scores = "SELECT rescoring, reason, reward, success, verifier_version FROM scores WHERE episode_id = ? ORDER BY 1"
    return found | {
        "transcript": told,
        "case": evidence_chain(summary, told),
        "diff": {"lines": diff, "start_is_known": start_is_known},
        "changed_outside_scope": record.verdict.changed_outside_scope if record.verdict else (),
        "scores": snapshot.rows(scores, episode_id) if summary["rescored"] else [],
        "opinions": snapshot.rows("FROM opinions WHERE episode_id = ? ORDER BY time", episode_id),
        "annotations": snapshot.rows("FROM annotations WHERE episode_id = ? ORDER BY name, time", episode_id),
    }


def all_incidents(snapshot: Snapshot) -> list[Row]:
    return snapshot.rows("FROM incidents ORDER BY time DESC")


def transcript(record: EpisodeRecord) -> Row:
    rows = ConversationRows(record)
    times = {each["step"]: {name: each[name] for name in ("started_at", "seconds")} for each in rows.steps}
    turns = [
        turn.action.model_dump(exclude={"calls", "tokens", "request"})
        | {name: rows.turns[number - 1][name] for name in ("model", "started_at", "seconds", "cost")}
        | {
            "turn": number,
            "prompted": [each.model_dump(include={"role", "content"}) for each in record.prompted(turn)],
            "own_calls": [each.model_dump() for each in record.own_calls(turn)],
            "steps": [
                {"step": step.number, **vars(step.call), "observation": step.observation, "is_error": step.is_error}
                | {"decision": step.ruling and step.ruling.decision, "reason": step.ruling and step.ruling.reason}
                | times[step.number]
                for step in steps
            ],
            "compaction": turn.compaction and turn.compaction.model_dump(),
            "told": [
                {"role": each.role or "user", "content": each.text} for each in turn.observations if each.step is None
            ],
        }
        for number, (turn, steps) in enumerate(record.turns_with_steps(), 1)
    ]
    return record.started.model_dump(include={"messages", "tools"}) | {"turns": turns}


def _record(reader: EventReader, snapshot: Snapshot, episode_id: str) -> tuple[EpisodeRecord | None, str | None]:
    """With its state, if it has not ended."""
    if whole := reader.record_of(episode_id, reader.streams(snapshot, [episode_id]).get(episode_id, [])):
        return whole[1], None
    return unended_episode(reader, snapshot, episode_id) or (None, None)
