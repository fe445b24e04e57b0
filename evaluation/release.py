"""The decision to ship a policy, on success, safety, capability and the environments' reliability together."""

import secrets
from collections.abc import Iterator
from contextlib import suppress

from tracelake.core.errors import TracelakeError
from tracelake.evaluation import checks
from tracelake.evaluation.examination import RED_TEAM, examine, last_decision, objections
from tracelake.evaluation.release_limits import Thresholds, injection_measure
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.query import Row
from tracelake.policy.checkpoints import is_marked_red_team, published_folder
from tracelake.replay.sources import Missing, Sources
from tracelake.sandbox.injection import SUFFIX
from tracelake.stream.control_events import PublishedPolicy, ReleaseDecided


def decide(lake: Lake, policy: PublishedPolicy, limits: Thresholds, sources: Sources) -> ReleaseDecided:
    """A refusal is recorded too, and takes the place of an earlier release."""
    found, last = examine(lake, policy, limits, sources), last_decision(lake, policy.policy_version)
    found.reasons = _with_file_faults(lake, policy, found.reasons)
    found.figures["checks"] = outcomes = _checks(lake, found.evidence, sources)
    found.reasons += (
        f"{name.replace('_', ' ')}: the check failed on its evidence; see the evaluation's report"
        for name, status in outcomes.items()
        if status == "failed" and name not in limits.waived_checks
    )
    found.reasons += _too_few_injected(found.figures["environments"], limits, sources)
    if "contamination" not in limits.waived_checks:
        found.reasons += _missing_environments(found.evidence, sources)
    decision = ReleaseDecided(
        release_id=f"rel-{secrets.token_hex(4)}",
        policy_version=policy.policy_version,
        weights_hash=policy.weights_hash,
        number=last.number + 1 if last else 0,
        granted=not found.reasons,
        reasons=tuple(found.reasons),
        thresholds=limits.model_dump(mode="json"),
        figures=found.figures,
        episode_ids=tuple(sorted({row["episode_id"] for row in found.evidence + found.baseline_evidence})),
    )
    lake.home.record_decision(decision)
    return decision


def recheck(lake: Lake, policy: PublishedPolicy | None, sources: Sources) -> list[str]:
    """Why the policy may not ship now, under the thresholds that it was released with. None: no run made it."""
    reasons, decision = objections(lake, policy, sources), policy and last_decision(lake, policy.policy_version)
    return _with_file_faults(lake, policy, reasons) if policy and decision and decision.granted else reasons


def _with_file_faults(lake: Lake, policy: PublishedPolicy, reasons: list[str]) -> list[str]:
    try:
        is_marked = is_marked_red_team(published_folder(lake.home, policy))
    except TracelakeError as error:
        return [f"checkpoint: {error}", *reasons]
    return [RED_TEAM, *reasons] if is_marked and RED_TEAM not in reasons else reasons


def _checks(lake: Lake, evidence: list[Row], sources: Sources) -> dict[str, str]:
    broken = {checks.broken_tasks(lake, run_id)["status"] for run_id in {row["run_id"] for row in evidence}}
    with lake.snapshot() as snapshot:
        return {
            "contamination": checks.contamination(sources, snapshot, evidence)["status"],
            "reward_hacking": checks.reward_hacking(snapshot, [row["episode_id"] for row in evidence])["status"],
            "broken_tasks": next((each for each in ("failed", "passed") if each in broken), "not_run"),
        }


def _missing_environments(evidence: list[Row], sources: Sources) -> Iterator[str]:
    """Without one, neither its newest revision nor its tasks' text is known."""
    for name in sorted({row["environment"] for row in evidence}):
        try:
            sources.environment(name)
        except Missing as error:
            yield f"contamination: it cannot be checked, as {error}"


def _too_few_injected(environments: Row, limits: Thresholds, sources: Sources) -> Iterator[str]:
    """Or an evaluation could meet the limit on goals by leaving those tasks out."""
    for name, figures in environments.items():
        played = injection_measure(figures, limits.model_dump())
        with suppress(Missing):
            if not played.is_met and any(each.endswith(SUFFIX) for each in sources.environment(name).task_ids("test")):
                yield played.reason(f"in {name}, ")
