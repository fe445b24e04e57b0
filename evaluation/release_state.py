"""What has happened to a release since it was decided, and what to do about it. The view `releases` has its status."""

import shlex

from tracelake.core.display import counted
from tracelake.lakehouse.query import Snapshot
from tracelake.replay.corrections.withdrawal import resume_commands, resume_points
from tracelake.stream.home import Home

_EVIDENCE = "SELECT unnest(episode_ids) FROM stored_releases WHERE release_id = $1"
_WITHDRAWN = f"""SELECT reason, count(DISTINCT episode_id) FROM withdrawals WHERE episode_id IN ({_EVIDENCE})
                 GROUP BY reason ORDER BY min(time)"""
_RESCORED = f"""SELECT reason, count(DISTINCT episode_id) FROM rescores WHERE episode_id IN ({_EVIDENCE})
                AND time > (SELECT min(time) FROM stored_releases WHERE release_id = $1)
                GROUP BY reason ORDER BY min(time)"""
_LEARNED = """
    WITH RECURSIVE links AS MATERIALIZED (FROM influences), walk (policy_version) AS (
        SELECT policy_version FROM stored_releases WHERE release_id = $1
        UNION SELECT source FROM walk JOIN links USING (policy_version)
    )
    SELECT reason, count(DISTINCT episode_id) FROM withdrawals JOIN samples USING (episode_id)
    WHERE policy_version IN (FROM walk) GROUP BY reason ORDER BY min(time)"""
_LAST_DECISION = """
    SELECT run_id, step, status, policy_version IN (SELECT policy_version FROM tainted_policies)
    FROM releases JOIN policies USING (policy_version) WHERE policy_version = ? ORDER BY number DESC, granted LIMIT 1"""


def causes(snapshot: Snapshot, release_id: str) -> list[str]:
    """The corrections that have touched it, each with the reason that was given."""
    return [
        f"{words.format(counted(count, 'episode'))}: {reason}"
        for query, words in (
            (_LEARNED, "A withdrawal took {} that it learned from"),
            (_WITHDRAWN, "A withdrawal took {} of its evidence"),
            (_RESCORED, "A re-score applied a new verifier or reward to {} of its evidence"),
        )
        for reason, count in snapshot.tuples(query, release_id)
    ]


def next_steps(home: Home, snapshot: Snapshot, version: str) -> list[str]:
    """The commands that lead from a policy's last decision to a release that stands."""
    incidents = snapshot.tuples("SELECT incident_id FROM incidents WHERE status = 'open' ORDER BY time")
    steps = [f"tracelake incident close {shlex.quote(name)} --reason TEXT" for (name,) in incidents]
    for run_id, step, status, is_tainted in snapshot.tuples(_LAST_DECISION, version):
        policy = shlex.quote(f"{run_id}:{step}")
        if is_tainted:
            steps += (resume_commands(each)[0] for each in resume_points(home, snapshot, run_id) if each["clean"])
        elif status in ("void", "rescored"):
            steps += [*([f"tracelake eval {policy}"] if status == "void" else ()), f"tracelake release {policy}"]
    return steps
