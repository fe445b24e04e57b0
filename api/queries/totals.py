"""The sums that a monitoring system watches."""

from collections import Counter, defaultdict

from tracelake.lakehouse.query import Row, Snapshot

_MAX_NAMES, _MAX_NAME_CHARS, _MAX_RUNS = 50, 100, 20
STATUSES = "completed", "truncated", "failed", "abandoned"
DECISIONS = "allow", "deny", "invalid", "none"
_EPISODES = f"""
    SELECT coalesce(environment, dataset, '') AS name,
        {", ".join(f"count_if(status = '{each}') AS {each}" for each in STATUSES)},
        count(reward) AS scored, count_if(success) AS success, count_if(over_refusal) AS over_refusal,
        count_if(NOT (authorized AND contained)) AS violation, count_if(len(unread) > 0) AS unread
    FROM episodes GROUP BY ALL ORDER BY min(ended_at), name"""
_CALLS = f"""
    SELECT coalesce(environment, dataset, '') AS name, count_if(is_error) AS errors,
        {", ".join(f"count_if(coalesce(decision, 'none') = '{each}') AS {each}" for each in DECISIONS)}
    FROM steps JOIN episodes USING (episode_id) GROUP BY ALL"""
_USAGE = """
    SELECT coalesce(model, '') AS name, sum(prompt_tokens) AS prompt, sum(completion_tokens) AS completion,
        sum(cached_tokens) AS cached, sum(reasoning_tokens) AS reasoning, sum(cost) AS cost,
        count(*) AS turns, count(*) - count(cost) AS unpriced
    FROM turns JOIN (SELECT episode_id, ended_at FROM stored_episodes) USING (episode_id)
    GROUP BY ALL ORDER BY min(ended_at), name"""
_NEWEST_RUNS = f"""
    SELECT run_id, status, max(step) AS step, arg_max(reward, step) AS reward,
        epoch(coalesce(max(time), started_at)) AS updated
    FROM runs LEFT JOIN updates USING (run_id) WHERE kind = 'training'
    GROUP BY run_id, status, started_at ORDER BY status = 'running' DESC, started_at DESC LIMIT {_MAX_RUNS}"""


def by_environment(snapshot: Snapshot) -> dict[str, Counter[str]]:
    """Other agents' episodes count under their dataset."""
    return _summed([*snapshot.rows(_EPISODES), *snapshot.rows(_CALLS)])


def by_model(snapshot: Snapshot) -> dict[str, Counter[str]]:
    return _summed(snapshot.rows(_USAGE))


def by_status(snapshot: Snapshot, table: str) -> Counter[str]:
    return Counter(dict(snapshot.tuples(f"SELECT status, count(*) FROM {table} GROUP BY status")))


def newest_runs(snapshot: Snapshot) -> list[Row]:
    return snapshot.rows(_NEWEST_RUNS)


def _summed(rows: list[Row]) -> dict[str, Counter[str]]:
    """A trace may name anything, and each name is a time series. The first names keep theirs, and so never shift."""
    sums: dict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        name = row.pop("name")[:_MAX_NAME_CHARS]
        sums[name if name in sums or len(sums) < _MAX_NAMES else "(other)"].update(
            {key: value or 0 for key, value in row.items()}
        )
    return sums
