"""Playing a job, and what its user gets back."""

from dataclasses import dataclass

from tracelake.lakehouse.lake import Lake
from tracelake.rollout.agents.base import Agent
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.harness.folder import diff
from tracelake.rollout.harness.job import Job
from tracelake.rollout.playing import play_tasks
from tracelake.sandbox.gate import Gate
from tracelake.stream.episode_record import EpisodeRecord


@dataclass(frozen=True)
class JobOutcome:
    record: EpisodeRecord
    diff: bytes
    """Only the changes that the scope allows."""
    fault: str | None


def run_job(lake: Lake, context: EpisodeContext, job: Job, agent: Agent) -> JobOutcome:
    [record] = play_tasks(lake, context, job, agent, ["job"])
    ended, verdict, state = record.ended, record.verdict, job.verifier.state
    # An outside agent may know nothing of `report`.
    has_left, cause = (
        record.exit and ended.status == "completed",
        (record.exit and record.exit.error) or ended.stop_reason,
    )
    faults = {
        "the boundary was crossed, and an incident is open": not ended.contained,
        f"the environment failed: {ended.error}": ended.error,
        f"the changes cannot be copied: {state and state.fault}": state and state.fault,
        "the agent tried to act outside its scope": not ended.authorized,
        f"the agent did not finish: {cause}": ended.outcome is None and not has_left,
    }
    patch = b""
    if job.workspace and verdict and state and state.changed and not state.fault and ended.contained:
        # A new gate knows the true names, which the record masks, but knows of no approvals.
        outside = set(verdict.changed_outside_scope)
        is_masked = any("[masked" in name for name in outside)
        refused = set(Gate(context.scope, context.home.trust).outside_scope(state.changed))
        patch = diff(job.workspace, state, {name for name in refused if is_masked or name in outside})
    return JobOutcome(record, patch, next((fault for fault, applies in faults.items() if applies), None))
