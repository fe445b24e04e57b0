"""`/metrics`, in Prometheus's text format. All are gauges, since a purge, a re-score or a late span can lower a sum."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from tracelake.api.queries import totals
from tracelake.core.display import harmless
from tracelake.lakehouse.query import Row, Snapshot

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_Metric = tuple[str, str, tuple[str, ...], Mapping[Any, Any]]
"""A name, its meaning, the names of its labels, and a value for each set of labels."""
_LAG = {
    "events": "Events in the lake.",
    "unread_records": "Records of the log that the lake has yet to read.",
    "underived_events": "Events that the derived tables have yet to take in.",
    "lost_records": "Records that the log dropped before the lake had read them.",
}


def exposition(snapshot: Snapshot, status: Row) -> bytes:
    registry = CollectorRegistry()
    for name, meaning, labels, values in (*_store(status), *_runs(snapshot), *_episodes(snapshot), *_usage(snapshot)):
        samples = {key: value for key, value in values.items() if value is not None}
        # One without labels would show as 0 when it is not known.
        if labels or samples:
            gauge = Gauge(f"tracelake_{name}", meaning, labels, registry=registry)
            for key, value in samples.items():
                (gauge.labels(*map(harmless, key)) if labels else gauge).inc(float(value))
    return generate_latest(registry)


def _store(status: Row) -> Iterator[_Metric]:
    is_healthy = "events" in status and not status["trouble"]
    yield "materializer_up", "1 while the log answers and the tables follow it.", (), {(): is_healthy}
    yield from ((name, meaning, (), {(): status.get(name)}) for name, meaning in _LAG.items())
    yield "dead_letters", "Unreadable records that nobody has settled.", (), {(): status["dead_letters"]}
    workers, states = (
        Counter(each["state"] for each in status["workers"]),
        ("playing", "idle", "waiting", "lost", "left"),
    )
    yield "workers", "Workers heard from in ten minutes.", ("state",), _each(workers, *states)


def _runs(snapshot: Snapshot) -> Iterator[_Metric]:
    runs, incidents = (totals.by_status(snapshot, table) for table in ("runs", "incidents"))
    yield "runs", "Runs.", ("status",), _each(runs, "running", "completed", "failed", "lost")
    yield "incidents", "Episodes that crossed their boundary.", ("status",), _each(incidents, "open", "closed")
    newest = totals.newest_runs(snapshot)
    for name, column, meaning in (
        ("run_step", "step", "The number of a run's last update."),
        ("run_reward", "reward", "The mean reward of its last update."),
        ("run_updated_timestamp_seconds", "updated", "When it made its last update, or else began."),
    ):
        yield name, meaning, ("run",), {(run["run_id"],): run[column] for run in newest}
    running = {(run["run_id"],): run["status"] == "running" for run in newest}
    yield "run_running", "1 until a run has ended or is lost.", ("run",), running
    lost = {(run["run_id"],): run["status"] == "lost" for run in newest}
    yield "run_lost", "1 from the death of a run's process until it is resumed.", ("run",), lost


def _episodes(snapshot: Snapshot) -> Iterator[_Metric]:
    sums, by = totals.by_environment(snapshot), "environment"
    results = "scored", "success", "violation", "over_refusal"
    yield "episodes", "Ended episodes.", (by, "status"), _parts(sums, *totals.STATUSES)
    yield "episode_results", "Episodes with a reward, and with each result.", (by, "result"), _parts(sums, *results)
    yield "unread_episodes", "Episodes with a part that was not understood.", (by,), _one(sums, "unread")
    yield "tool_calls", "Tool calls, by the gate's decision.", (by, "decision"), _parts(sums, *totals.DECISIONS)
    yield "tool_errors", "Tool calls whose result was an error.", (by,), _one(sums, "errors")


def _usage(snapshot: Snapshot) -> Iterator[_Metric]:
    sums, kinds = totals.by_model(snapshot), ("prompt", "completion", "cached", "reasoning")
    meaning = "Tokens. Cached ones are part of the prompt, and reasoning is part of the completion."
    yield "tokens", meaning, ("model", "kind"), _parts(sums, *kinds)
    yield "cost_dollars", "The cost of the turns that have one, in US dollars.", ("model",), _one(sums, "cost")
    yield "turns", "Turns of agents.", ("model",), _one(sums, "turns")
    yield "unpriced_turns", "Turns whose cost is not known.", ("model",), _one(sums, "unpriced")


def _each(counts: Counter[str], *keys: str) -> dict[tuple[str, ...], int]:
    """Zeros too, or an alert would miss the first rise."""
    return {(key,): counts[key] for key in keys}


def _parts(sums: dict[str, Counter[str]], *keys: str) -> dict[tuple[str, ...], int]:
    return {(name, key): each[key] for name, each in sums.items() for key in keys}


def _one(sums: dict[str, Counter[str]], key: str) -> dict[tuple[str, ...], int]:
    return {(name,): each[key] for name, each in sums.items()}
