"""From a checkpoint to what made it, and to what it made."""

from itertools import groupby

from tracelake.core.errors import NotFound
from tracelake.lakehouse.query import Row, Snapshot

SAMPLES_A_PAGE = 100
_POLICIES = """
    SELECT p.*, ways, coalesce(u.episodes, 0) AS episodes, loss, u.reward, coalesce(withdrawn, 0) AS withdrawn
    FROM policies p LEFT JOIN updates u USING (policy_version) LEFT JOIN tainted_policies t USING (policy_version)
    LEFT JOIN (SELECT policy_version, count(DISTINCT episode_id) AS withdrawn FROM samples
               WHERE episode_id IN (SELECT episode_id FROM withdrawals) GROUP BY 1) USING (policy_version)
    ORDER BY p.run_id, p.step"""


def overview(snapshot: Snapshot) -> Row:
    query = """SELECT reason, time, count(*) AS episodes, min(episode_id) AS episode_id FROM withdrawals
               GROUP BY ALL ORDER BY time DESC LIMIT 200"""
    return {"stretches": _stretches(snapshot.rows(_POLICIES)), "withdrawals": snapshot.rows(query)}


def policy(snapshot: Snapshot, version: str, page: int = 1) -> Row:
    policies = {row["policy_version"]: row for row in snapshot.rows(_POLICIES)}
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
        for source, target, way in snapshot.tuples(links, version)
        if (other := source if target == version else target) in policies
    ]
    [(played,)] = snapshot.tuples("SELECT count(*) FROM stored_episodes WHERE versions.policy = ?", version)
    return {
        "policy": policies[version] | {"played": played},
        "update": next(iter(snapshot.rows("FROM updates WHERE policy_version = ?", version)), None),
        "stretches": _stretches([*line.values()][::-1]),
        "related": related,
        "samples": snapshot.rows(samples, version, (page - 1) * SAMPLES_A_PAGE),
        "evaluations": snapshot.rows("FROM evaluations WHERE policy_version = ? ORDER BY time", version),
        "releases": releases(snapshot, version),
    }


def releases(snapshot: Snapshot, version: str | None = None) -> list[Row]:
    query = """SELECT release_id, status, policy_version, run_id, step, reasons, thresholds, figures, time,
                   len(episode_ids) AS episodes
               FROM releases LEFT JOIN policies USING (policy_version) WHERE $1 IS NULL OR policy_version = $1
               ORDER BY time DESC"""
    return snapshot.rows(query, version)


def _stretches(policies: list[Row]) -> list[Row]:
    """Neighbouring checkpoints of one run and stage."""
    return [
        {"run_id": run_id, "stage": stage, "policies": [*members]}
        for (run_id, stage), members in groupby(policies, lambda row: (row["run_id"], row["stage"]))
    ]
