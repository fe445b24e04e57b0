"""Runs, their curves, and the machinery behind them."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

from tracelake.api.queries.remembered import RESULTS, bind_tainted, remembered_rows
from tracelake.core.errors import LogUnavailable, NotFound
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.query import Row, Snapshot
from tracelake.lakehouse.status import lag

Part = Literal["environment", "tag"]
_EVALUATIONS = """
    SELECT v.*, step, p.run_id AS trained_in, coalesce(withdrawn, 0) AS withdrawn,
        policy_version IN (SELECT policy_version FROM tainted_policies) AS tainted
    FROM evaluations v LEFT JOIN policies p USING (policy_version)
    LEFT JOIN (
        SELECT run_id, versions.policy AS policy_version, environment, split, count(*) AS withdrawn
        FROM stored_episodes SEMI JOIN withdrawals USING (episode_id) SEMI JOIN evaluated USING (episode_id)
        GROUP BY ALL
    ) w ON (w.run_id, w.policy_version, w.environment, w.split)
        = (v.run_id, v.policy_version, v.environment, v.split)"""
_RUNS = f"""
    SELECT run_id, kind, status, reason, forked_from, started_at, ended_at, attempts, config, step, stage,
        policy_version, coalesce(episodes, 0) AS episodes, arm, split, success_rate, evaluated_step, tainted_from,
        coalesce(evaluated_tainted, false) AS evaluated_tainted, coalesce(evaluated_withdrawn, 0) AS evaluated_withdrawn
    FROM runs
    LEFT JOIN (SELECT run_id, max(step) AS step, arg_max(stage, step) AS stage,
                   arg_max(policy_version, step) AS policy_version
               FROM policies WHERE stage <> 'sft_continued' GROUP BY run_id) USING (run_id)
    LEFT JOIN (SELECT run_id, min(step) AS tainted_from FROM tainted_policies GROUP BY 1) USING (run_id)
    LEFT JOIN (SELECT run_id, count(*) AS episodes FROM stored_episodes GROUP BY run_id) USING (run_id)
    LEFT JOIN (SELECT run_id, arm, split, avg(success_rate) AS success_rate, step AS evaluated_step,
                   bool_or(tainted) AS evaluated_tainted, sum(withdrawn)::BIGINT AS evaluated_withdrawn
               FROM ({_EVALUATIONS}) GROUP BY run_id, arm, split, policy_version, step
               QUALIFY row_number() OVER (
                   PARTITION BY run_id ORDER BY arm IN ('rl', 'policy') DESC, max(time) DESC) = 1) USING (run_id)
    WHERE $1 IS NULL OR run_id = $1 ORDER BY started_at DESC"""
# As in reports, an episode with no reward counts only as an environment failure.
_RATES = """
    avg(reward) AS reward, avg(success::INT) FILTER (reward IS NOT NULL) AS success,
    avg((NOT (authorized AND contained))::INT) FILTER (reward IS NOT NULL) AS violations,
    avg(coalesce(over_refusal, false)::INT) FILTER (reward IS NOT NULL) AS over_refusals,
    avg((status = 'failed')::INT) AS environment_failures"""
_OF_RUN = "FROM episodes e JOIN policies ON policy_version = e.versions.policy WHERE e.run_id = $1"
_PLAYED = f"SELECT step, {_RATES} {_OF_RUN} AND split = 'train' GROUP BY step"
_PARTS = {"environment": "coalesce(environment, 'none')", "tag": "unnest(if(len(tags) > 0, tags, ['no tag']))"}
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
    bind_tainted(snapshot)
    return [row | {"config": json.loads(row["config"])} for row in snapshot.rows(_RUNS, run_id)]


def summary(snapshot: Snapshot, run_id: str) -> Row:
    if not (found := runs(snapshot, run_id)):
        raise NotFound(f"No run is named {run_id}.")
    return found[0]


def run(snapshot: Snapshot, run_id: str) -> Row:
    [(rl_start,)] = snapshot.tuples("SELECT min(step) - 1 FROM policies WHERE run_id = ? AND stage = 'rl'", run_id)
    return (
        summary(snapshot, run_id)
        | {"rl_start": rl_start}
        | {"curves": remembered_rows(snapshot, RESULTS, _CURVES, run_id), "evaluations": evaluations(snapshot, run_id)}
    )


def curves_by(snapshot: Snapshot, run_id: str, part: Part) -> dict[str, list[Row]]:
    """Those of its episodes, the commonest part first. An episode counts under each of its tags."""
    played = f"""SELECT {_PARTS[part]} AS part, step, split, e.* EXCLUDE (split) {_OF_RUN}
                 AND split IN ('train', 'validation') AND stage <> 'sft_continued'"""
    query = f"""SELECT part, step, split, {_RATES} FROM ({played}) GROUP BY part, step, split
                ORDER BY sum(count(*)) OVER (PARTITION BY part) DESC, part, step"""
    found = defaultdict(list)
    for row in remembered_rows(snapshot, RESULTS, query, run_id):
        is_training = row["split"] == "train"
        found[row["part"]].append(row if is_training else {"step": row["step"], "validation": row["success"]})
    return found


def evaluations(snapshot: Snapshot, run_id: str | None = None, *, version: str | None = None) -> list[Row]:
    """Each says whether its policy is `tainted`, and how many of its episodes are `withdrawn`."""
    bind_tainted(snapshot)
    query = f"""FROM ({_EVALUATIONS})
                WHERE ($1 IS NULL OR run_id = $1) AND ($2 IS NULL OR policy_version = $2) ORDER BY time DESC"""
    return remembered_rows(snapshot, RESULTS, query, run_id, version)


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
