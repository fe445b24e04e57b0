"""Taking episodes out of use, and naming what learned from them. The view `tainted_policies` does the tracing."""

from dataclasses import dataclass

from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.query import Row, Snapshot
from tracelake.policy.checkpoint_files import CheckpointFiles
from tracelake.replay.corrections.standing import Standing
from tracelake.stream.control_events import EpisodesWithdrawn
from tracelake.stream.home import Home

_NAMED = "run_id", "step", "policy_version"


@dataclass
class Withdrawal:
    condition: str
    episode_ids: list[str]
    new_episode_ids: list[str]
    """Those that are not withdrawn yet."""
    tainted: list[Row]
    """The policies that these episodes reached, whatever else is withdrawn."""
    resume_from: list[Row]
    """For each run with such a policy, its last checkpoint that no withdrawal has reached, if it has one."""
    voided_releases: list[str]
    recorded: bool = False


def plan_withdrawal(lake: Lake, condition: str) -> Withdrawal:
    known = Standing(lake).withdrawn
    with lake.snapshot() as snapshot:
        episode_ids = snapshot.episodes_where(condition, None)
        these = [{"episode_id": each} for each in episode_ids]
        snapshot.suppose("withdrawals", these)
        tainted = snapshot.rows("SELECT * FROM tainted_policies ORDER BY run_id, step")
        voided = [row["release_id"] for row in snapshot.rows("SELECT release_id FROM releases WHERE status = 'void'")]
        snapshot.suppose("withdrawals", [{"episode_id": each} for each in known] + these)
        resume_from = _last_clean(CheckpointFiles(lake.home), snapshot, tainted)
    return Withdrawal(
        condition, episode_ids, [each for each in episode_ids if each not in known], tainted, resume_from, voided
    )


def record_withdrawal(home: Home, plan: Withdrawal, reason: str) -> None:
    withdrawn = tuple(plan.new_episode_ids)
    home.record_decision(EpisodesWithdrawn(episode_ids=withdrawn, reason=reason, condition=plan.condition))
    plan.recorded = True


def _last_clean(files: CheckpointFiles, snapshot: Snapshot, tainted: list[Row]) -> list[Row]:
    """It may lie in the run that this one started from. A checkpoint that has been removed is passed over."""
    query = "SELECT *, policy_version IN (SELECT policy_version FROM tainted_policies) AS tainted FROM policies"
    policies = {row["policy_version"]: row for row in snapshot.rows(query)}
    firsts: dict[str, Row] = {}
    for row in sorted(tainted, key=lambda row: (row["stage"] == "sft_continued", row["step"])):
        firsts.setdefault(row["run_id"], row)
    found = []
    for run_id, first in sorted(firsts.items()):
        policy: Row | None = policies[first["policy_version"]]
        removed = None
        while policy and (policy["tainted"] or not files.exists(policy["path"])):
            removed = removed or (None if policy["tainted"] else policy)
            policy = policies.get(policy["parent"])
        clean, later = (each and {name: each[name] for name in _NAMED} for each in (policy, removed))
        found.append(
            {"run_id": run_id, "first_tainted_step": first["step"], "clean": clean, "later_but_removed": later}
        )
    return found
