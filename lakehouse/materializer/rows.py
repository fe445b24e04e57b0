"""The rows that events give to the derived tables. Raise `schemas.REVISION` with any change."""

import json
from collections.abc import Iterable, Iterator, Sequence

from tracelake.core.sequences import shared_length
from tracelake.lakehouse.materializer.conversation import ConversationRows
from tracelake.lakehouse.query import Row
from tracelake.lakehouse.schemas import SCHEMAS, TEXT_TABLES
from tracelake.stream.control_events import (
    AnnotationGiven,
    AssignmentsAccepted,
    CapabilityMeasured,
    EpisodesLabelled,
    EpisodesPurged,
    EpisodesRescored,
    EpisodesWithdrawn,
    EvaluationCompleted,
    IncidentClosed,
    IncidentOpened,
    OpinionGiven,
    PolicyPublished,
    PriceSet,
    ReleaseDecided,
    RunEnded,
    RunResumed,
    RunStarted,
    UpdateCommitted,
)
from tracelake.stream.episode_events import Payload
from tracelake.stream.episode_record import EpisodeRecord
from tracelake.stream.event import Event

TABLED_TYPES = [
    kind.type
    for kind in (
        PolicyPublished,
        UpdateCommitted,
        AssignmentsAccepted,
        EvaluationCompleted,
        CapabilityMeasured,
        EpisodesWithdrawn,
        EpisodesRescored,
        ReleaseDecided,
        EpisodesLabelled,
        EpisodesPurged,
        OpinionGiven,
        AnnotationGiven,
        PriceSet,
    )
]
TRACE_TABLES = "turns", "steps", "other_messages", "episodes"
"""Those that a trace of spans has rows in."""
CONTENT_TABLES = *TEXT_TABLES, "lost_blobs"
"""Those that a purge takes rows from, beside `episodes`."""
INCIDENT_TYPES = [IncidentOpened.type, IncidentClosed.type]


def as_stored(table: str, rows: Iterable[Row]) -> list[Row]:
    """Rows here may hold more keys than their table has columns, or fewer."""
    return [{column: row.get(column) for column in SCHEMAS[table].names} for row in rows]


def stored_episode(record: EpisodeRecord) -> Row:
    return as_stored("episodes", [_episode_row(record, len(record.steps()))])[0]


def of_episode(record: EpisodeRecord) -> dict[str, list[Row]]:
    """By table."""
    conversation = ConversationRows(record)
    return {
        "episodes": [_episode_row(record, len(conversation.steps))],
        "turns": conversation.turns,
        "steps": conversation.steps,
        "other_messages": conversation.other_messages,
        "trajectories": _trajectory_rows(record),
    }


def _episode_row(record: EpisodeRecord, steps: int) -> Row:
    started, verdict = record.started, record.verdict
    return {
        **started.model_dump(exclude={"messages", "tools", "scope", "budget"}),
        **(verdict.model_dump(include={"checks", "expected_outcome", "final_state"}) if verdict else {}),
        **record.ended.model_dump(),
        "episode_id": record.id,
        "agent_name": started.agent and started.agent.name,
        "agent_kind": started.agent and started.agent.kind,
        "agent_version": started.agent and started.agent.version,
        "agent_error": record.exit and record.exit.error,
        "refusals": [each.reason for each in record.refusals] if started.agent else None,
        "run_id": record.first.run_id,
        "versions": vars(record.first.versions),
        "quarantined": record.ended.contained is False,
        "withdrawn": False,
        "rescored": False,
        "purged": False,
        "evidence_weight": (started.reward_weights or {}).get("evidence"),
        "turns": len(record.turns),
        "steps": steps,
        "hash": record.last.hash,
        "started_at": started.time or record.first.time,
        "ended_at": record.ended.time or record.last.time,
    }


def _trajectory_rows(record: EpisodeRecord) -> list[Row]:
    """A segment whose context mostly begins a later one, its trunk, holds only the rest. The view joins the two."""
    rows, segments, trunk = list[Row](), record.segments(), None
    about = {"episode_id": record.id, "tokenizer_hash": record.started.tokenizer_hash}
    for number, segment in reversed([*enumerate(segments)]):
        ids, mask = segment.token_ids, segment.action_mask
        rows.append(row := vars(segment) | about | {"segment": number, "temperature": record.temperature})
        shared = 0 if trunk is None else shared_length(ids, segments[trunk].token_ids)
        shared = min(shared, mask.index(True) if segment.logprobs else len(mask))
        if 2 * shared > len(ids):
            row |= {"trunk": trunk, "shared": shared, "token_ids": ids[shared:], "action_mask": mask[shared:]}
            rows[-1 - (trunk or 0) + number]["shared"] = 0
        else:
            trunk = number
    return rows[::-1]


def control_rows(event: Event, payload: Payload) -> Iterator[tuple[str, Row]]:
    """Rows with the names of their tables."""
    origin: Row = {"run_id": event.run_id, "time": event.time}
    if isinstance(payload, PolicyPublished | UpdateCommitted):
        origin |= vars(payload.policy)
        yield "policies", origin
    if isinstance(payload, UpdateCommitted):
        counts = {"episodes": len(payload.samples), "left_out": json.dumps(payload.left_out)}
        yield "updates", origin | vars(payload) | vars(payload.metrics) | counts
        for ordinal, sample in enumerate(payload.samples):
            yield "samples", origin | vars(sample) | {"ordinal": ordinal}
    elif isinstance(payload, EvaluationCompleted):
        yield "evaluations", origin | _evaluation_row(payload, 0)
    elif isinstance(payload, AssignmentsAccepted) and payload.purpose == "evaluation":
        for episode in payload.episodes.values():
            yield "evaluated", origin | vars(episode)
    elif isinstance(payload, CapabilityMeasured):
        yield "capabilities", origin | vars(payload) | {"benchmarks": json.dumps(payload.benchmarks)}
    elif isinstance(payload, EpisodesWithdrawn):
        for episode_id in payload.episode_ids:
            yield (
                "withdrawals",
                origin | {"episode_id": episode_id, "reason": payload.reason, "condition": payload.condition},
            )
    elif isinstance(payload, EpisodesPurged):
        for remains in payload.remains:
            yield (
                "episodes",
                remains.model_dump() | {"withdrawn": True, "rescored": False, "purged": True, "checks": []},
            )
            yield "withdrawals", origin | {"episode_id": remains.episode_id, "reason": payload.reason}
    elif isinstance(payload, EpisodesLabelled):
        for episode_id in payload.episode_ids:
            yield "labels", vars(payload) | {"episode_id": episode_id}
    elif isinstance(payload, OpinionGiven):
        yield "opinions", origin | vars(payload) | vars(payload.episode)
    elif isinstance(payload, AnnotationGiven):
        more = {"kind": "model-labelled" if payload.judge_version else "user", "stream_id": event.stream_id}
        yield "annotations", origin | vars(payload) | vars(payload.episode) | more
    elif isinstance(payload, PriceSet):
        yield "prices", origin | vars(payload)
    elif isinstance(payload, EpisodesRescored):
        for score in payload.scores:
            yield "rescores", origin | score.model_dump() | {"rescoring": payload.number, "reason": payload.reason}
        for each in payload.evaluations:
            yield "evaluations", origin | {"run_id": each.run_id} | _evaluation_row(each.evaluation, payload.number)
    elif isinstance(payload, ReleaseDecided):
        texts = {"thresholds": json.dumps(payload.thresholds), "figures": json.dumps(payload.figures)}
        yield "releases", origin | vars(payload) | texts


def _evaluation_row(evaluation: EvaluationCompleted, rescoring: int) -> Row:
    return vars(evaluation) | {"tasks": evaluation.tasks or evaluation.episodes, "rescoring": rescoring}


def incident_rows(events: Sequence[tuple[Event, Payload]]) -> list[Row]:
    """The present state of every incident, from all `incident.*` events."""
    closings = {
        payload.incident_id: {"status": "closed", "closing_reason": payload.reason, "closed_at": event.time}
        for event, payload in reversed(events)
        if isinstance(payload, IncidentClosed)
    }
    still_open = {"status": "open", "closing_reason": None, "closed_at": None}
    return [
        vars(payload) | {"run_id": event.run_id, "time": event.time} | closings.get(payload.incident_id, still_open)
        for event, payload in events
        if isinstance(payload, IncidentOpened)
    ]


def run_rows(events: Sequence[tuple[Event, Payload]]) -> list[Row]:
    """The present state of every run, from all `run.*` events."""
    runs: dict[str | None, Row] = {}
    for event, payload in sorted(events, key=lambda each: (getattr(each[1], "attempt", 0), each[0].seq)):
        run = runs.get(event.run_id, {})
        if isinstance(payload, RunStarted):
            runs[event.run_id] = {
                "run_id": event.run_id,
                "kind": payload.kind,
                "config": json.dumps(payload.config),
                "platform": json.dumps(payload.platform),
                "status": "running",
                "attempts": 1,
                "forked_from": payload.fork and f"{payload.fork.run_id}:{payload.fork.step}",
                "started_at": event.time,
            }
        elif isinstance(payload, RunResumed):
            run |= {"status": "running", "reason": None, "attempts": payload.attempt, "ended_at": None}
        elif isinstance(payload, RunEnded):
            run |= {"status": payload.status, "reason": payload.reason, "ended_at": event.time}
    return list(runs.values())
