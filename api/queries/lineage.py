"""From a checkpoint to what made it, and to what it made."""

import posixpath
from functools import cache
from itertools import groupby

from tracelake.api.queries.remembered import LINEAGE, bind_tainted, remembered_rows
from tracelake.api.queries.runs import evaluations
from tracelake.core.errors import NotFound
from tracelake.lakehouse.query import Row, Snapshot
from tracelake.policy.checkpoint_files import CheckpointFiles
from tracelake.replay.corrections.withdrawal import last_clean
from tracelake.stream.home import Home

SAMPLES_A_PAGE = 100
_POLICIES = """
    SELECT p.*, ways, coalesce(u.episodes, 0) AS episodes, loss, u.reward, coalesce(withdrawn, 0) AS withdrawn,
        policy_version IN (SELECT policy_version FROM stored_evaluations WHERE split = 'test') AS is_tested
    FROM policies p LEFT JOIN updates u USING (policy_version) LEFT JOIN tainted_policies t USING (policy_version)
    LEFT JOIN (SELECT policy_version, count(DISTINCT episode_id) AS withdrawn FROM samples
               WHERE episode_id IN (SELECT episode_id FROM withdrawals) GROUP BY 1) USING (policy_version)
    ORDER BY p.run_id, p.step"""


def all_policies(home: Home, snapshot: Snapshot) -> list[Row]:
    """`is_stored` is false for one whose checkpoint has been removed."""
    bind_tainted(snapshot)
    rows = remembered_rows(snapshot, (*LINEAGE, "stored_evaluations"), _POLICIES)
    stored = cache(CheckpointFiles(home).stored)
    return [row | {"is_stored": row["path"] in stored(posixpath.dirname(row["path"]))} for row in rows]


def overview(home: Home, snapshot: Snapshot, policies: list[Row]) -> Row:
    query = """SELECT reason, time, count(*) AS episodes, min(episode_id) AS episode_id FROM withdrawals
               GROUP BY ALL ORDER BY time DESC LIMIT 200"""
    return {
        "stretches": _stretches(policies),
        "withdrawals": snapshot.rows(query),
        "resume_from": last_clean(home, policies, [each for each in policies if each["ways"]]),
    }


def version_at(snapshot: Snapshot, run_id: str, step: int) -> str:
    steps = dict(snapshot.tuples("SELECT step, policy_version FROM policies WHERE run_id = ?", run_id))
    if step not in steps:
        known = f"Its own steps are {min(steps)} to {max(steps)}." if steps else "It has no checkpoint."
        raise NotFound(f"Run {run_id} has no step {step}. {known}")
    return str(steps[step])


def policy(home: Home, snapshot: Snapshot, every: list[Row], version: str, page: int = 1) -> Row:
    policies = {row["policy_version"]: row for row in every}
    if version not in policies:
        raise NotFound(f"No run of this home published the policy {version}.")
    # The view `lineage` would walk back from every policy, and one is enough.
    line: dict[str, Row] = {}
    step: Row | None = policies[version]
    while step and step["policy_version"] not in line:
        line[step["policy_version"]], step = step, policies.get(step["parent"])
    samples = f"""SELECT episode_id, s.origin, lag, s.reward, advantage, weight, environment, task_id, withdrawn, purged
                  FROM samples s LEFT JOIN episodes USING (episode_id) WHERE policy_version = ?
                  ORDER BY withdrawn DESC, ordinal LIMIT {SAMPLES_A_PAGE} OFFSET ?"""
    links = "SELECT source, policy_version, way FROM influences WHERE $1 IN (source, policy_version) ORDER BY ALL"
    related = [
        policies[other] | {"way": way, "is_source": other == source}
        for source, target, way in map(dict.values, remembered_rows(snapshot, LINEAGE, links, version))
        if (other := source if target == version else target) in policies
    ]
    [(played,)] = snapshot.tuples("SELECT count(*) FROM stored_episodes WHERE versions.policy = ?", version)
    own = policies[version]
    tainted = [each for each in line.values() if own["ways"] and each["ways"] and each["run_id"] == own["run_id"]]
    return {
        "policy": own | {"played": played},
        "update": next(iter(snapshot.rows("FROM updates WHERE policy_version = ?", version)), None),
        "stretches": _stretches([*line.values()][::-1]),
        "related": related,
        "samples": snapshot.rows(samples, version, (page - 1) * SAMPLES_A_PAGE),
        "evaluations": evaluations(snapshot, version=version)[::-1],
        "resume_from": last_clean(home, every, tainted),
    }


def _stretches(policies: list[Row]) -> list[Row]:
    """Neighbouring checkpoints of one run and stage."""
    return [
        {"run_id": run_id, "stage": stage, "policies": [*members]}
        for (run_id, stage), members in groupby(policies, lambda row: (row["run_id"], row["stage"]))
    ]
