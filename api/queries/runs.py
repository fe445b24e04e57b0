"""Runs, their curves, and the machinery behind them."""

import json
from collections.abc import Iterator

from tracelake.core.errors import LogUnavailable, NotFound
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.query import Row, Snapshot
from tracelake.lakehouse.status import lag

_RUNS = """
    SELECT run_id, kind, status, reason, forked_from, started_at, ended_at, config, step, stage, policy_version,
        coalesce(episodes, 0) AS episodes, arm, split, success_rate, evaluated_step
    FROM runs
    LEFT JOIN (SELECT run_id, max(step) AS step, arg_max(stage, step) AS stage,
                   arg_max(policy_version, step) AS policy_version
               FROM policies WHERE stage <> 'sft_continued' GROUP BY run_id) USING (run_id)
    LEFT JOIN (SELECT run_id, count(*) AS episodes FROM stored_episodes GROUP BY run_id) USING (run_id)
    LEFT JOIN (SELECT v.run_id, arm, split, avg(success_rate) AS success_rate, step AS evaluated_step
               FROM evaluations v LEFT JOIN policies USING (policy_version)
               GROUP BY v.run_id, arm, split, policy_version, step
               QUALIFY row_number() OVER (
                   PARTITION BY v.run_id ORDER BY arm IN ('rl', 'policy') DESC, max(time) DESC) = 1) USING (run_id)
    WHERE $1 IS NULL OR run_id = $1 ORDER BY started_at DESC"""
# As in reports, an episode with no reward counts only as an environment failure.
_PLAYED = """
    SELECT step, avg(reward) AS reward, avg(success::INT) FILTER (reward IS NOT NULL) AS success,
        avg((NOT (authorized AND contained))::INT) FILTER (reward IS NOT NULL) AS violations,
        avg(coalesce(over_refusal, false)::INT) FILTER (reward IS NOT NULL) AS over_refusals,
        avg((status = 'failed')::INT) AS environment_failures
    FROM episodes e JOIN policies ON policy_version = e.versions.policy
    WHERE e.run_id = $1 AND split = 'train' GROUP BY step"""
_TRAINED = """
    SELECT step, avg(lag) AS policy_lag, avg((origin = 'replay')::INT) AS replay_share FROM samples
    WHERE run_id = $1 AND origin <> 'demonstration' GROUP BY step"""
_UPDATED = """
    SELECT step, if(stage = 'rl', entropy, NULL) AS entropy, if(stage = 'sft', loss, NULL) AS sft_loss FROM updates
    WHERE run_id = $1 AND stage <> 'sft_continued'"""
_VALIDATED = """
    SELECT step, avg(success_rate) AS validation FROM evaluations v JOIN policies USING (policy_version)
    WHERE v.run_id = $1 AND split = 'validation' AND stage <> 'sft_continued' GROUP BY step"""
_CURVES = f"""FROM ({_PLAYED}) FULL JOIN ({_TRAINED}) USING (step) FULL JOIN ({_UPDATED}) USING (step)
              FULL JOIN ({_VALIDATED}) USING (step) ORDER BY step"""


def runs(snapshot: Snapshot, run_id: str | None = None) -> list[Row]:
    return [row | {"config": json.loads(row["config"])} for row in snapshot.rows(_RUNS, run_id)]


def run(snapshot: Snapshot, run_id: str) -> Row:
    if not (found := runs(snapshot, run_id)):
        raise NotFound(f"No run is named {run_id}.")
    [(rl_start,)] = snapshot.tuples("SELECT min(step) - 1 FROM policies WHERE run_id = ? AND stage = 'rl'", run_id)
    return (
        found[0]
        | {"rl_start": rl_start}
        | {"curves": snapshot.rows(_CURVES, run_id), "evaluations": evaluations(snapshot, run_id)}
    )


def evaluations(snapshot: Snapshot, run_id: str | None = None) -> list[Row]:
    query = """SELECT v.*, step FROM evaluations v LEFT JOIN policies USING (policy_version)
               WHERE $1 IS NULL OR v.run_id = $1 ORDER BY time DESC"""
    return snapshot.rows(query, run_id)


def settings_of(config: Row, prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in config.items():
        yield from settings_of(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def status(lake: Lake, snapshot: Snapshot) -> Row:
    try:
        behind = vars(lag(lake))
    except LogUnavailable:
        behind = {}
    [counts] = snapshot.rows("SELECT count(*) AS episodes FROM stored_episodes")
    return behind | counts
