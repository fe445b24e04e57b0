"""Taking episodes out of use, and naming what learned from them. The view `tainted_policies` does the tracing."""

import posixpath
import shlex
from dataclasses import dataclass
from functools import cache

from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.query import Row, Snapshot
from tracelake.policy.checkpoint_files import CheckpointFiles
from tracelake.replay.corrections.standing import Standing
from tracelake.stream.control_events import EpisodesWithdrawn
from tracelake.stream.home import Home

_NAMED = "run_id", "step", "policy_version"
_POLICIES = "SELECT p.*, ways FROM policies p LEFT JOIN tainted_policies USING (policy_version)"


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
        resume_from = last_clean(lake.home, snapshot.rows(_POLICIES), tainted)
    return Withdrawal(
        condition, episode_ids, [each for each in episode_ids if each not in known], tainted, resume_from, voided
    )


def record_withdrawal(home: Home, plan: Withdrawal, reason: str) -> None:
    withdrawn = tuple(plan.new_episode_ids)
    home.record_decision(EpisodesWithdrawn(episode_ids=withdrawn, reason=reason, condition=plan.condition))
    plan.recorded = True


def resume_points(home: Home, snapshot: Snapshot, run_id: str) -> list[Row]:
    """As `last_clean`, for one run."""
    policies = snapshot.rows(_POLICIES)
    return last_clean(home, policies, [each for each in policies if each["ways"] and each["run_id"] == run_id])


def last_clean(home: Home, policies: list[Row], tainted: list[Row]) -> list[Row]:
    """For each run among `tainted`, where to go on from. Each of all the `policies` has the `ways` of its taint.

    That may lie in the run that this one started from. A checkpoint that has been removed is passed over.
    """
    by_version, stored = {row["policy_version"]: row for row in policies}, cache(CheckpointFiles(home).stored)
    firsts: dict[str, Row] = {}
    for row in sorted(tainted, key=lambda row: (row["stage"] == "sft_continued", row["step"])):
        firsts.setdefault(row["run_id"], row)
    found = []
    for run_id, first in sorted(firsts.items()):
        policy: Row | None = by_version[first["policy_version"]]
        removed = None
        while policy and (policy["ways"] or policy["path"] not in stored(posixpath.dirname(policy["path"]))):
            removed = removed or (None if policy["ways"] else policy)
            policy = by_version.get(policy["parent"])
        clean, later = (each and {name: each[name] for name in _NAMED} for each in (policy, removed))
        found.append(
            {"run_id": run_id, "first_tainted_step": first["step"], "clean": clean, "later_but_removed": later}
        )
    return found


def resume_commands(point: Row) -> tuple[str, str]:
    """The one that goes on from its clean checkpoint, and the one that puts a later one back. Either may be empty."""
    clean, later = point["clean"], point["later_but_removed"]
    return (
        f"tracelake resume {shlex.quote(clean['run_id'])} --from-step {clean['step']}" if clean else "",
        f"tracelake reproduce {shlex.quote(later['run_id'])} --restore {later['step']}" if later else "",
    )
