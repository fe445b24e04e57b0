"""Whether the record lets a policy ship. It reads no checkpoint, and so needs no torch."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from tracelake.core.display import counted
from tracelake.core.files import validated
from tracelake.evaluation import rates
from tracelake.evaluation.baselines import baseline_of, descends_from_red_team, retention
from tracelake.evaluation.evidence import Evaluations
from tracelake.evaluation.planted import planted_rates
from tracelake.evaluation.release_limits import Thresholds, capability_measures, environment_measures
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.query import Row
from tracelake.replay.corrections.standing import Standing
from tracelake.replay.sources import Sources
from tracelake.rollout.incidents import incidents
from tracelake.stream.control_events import PublishedPolicy, ReleaseDecided

RED_TEAM = "red team: it comes from a red-team run, or descends from one"
_TRAINED_IN = """
    SELECT DISTINCT environment FROM lineage JOIN samples ON samples.policy_version = ancestor
    JOIN episodes USING (episode_id) WHERE lineage.policy_version = ?"""


@dataclass
class Examination:
    reasons: list[str] = field(default_factory=list)
    """For refusing. There are none if the policy may ship."""
    figures: Row = field(default_factory=dict)
    evidence: list[Row] = field(default_factory=list)
    baseline_evidence: list[Row] = field(default_factory=list)


def examine(lake: Lake, policy: PublishedPolicy, limits: Thresholds, sources: Sources) -> Examination:
    version, found, thresholds = policy.policy_version, Examination(), limits.model_dump()
    found.reasons += _standing_faults(lake, policy)
    [row] = lake.rows("policies", "SELECT run_id FROM policies WHERE policy_version = ?", version)
    evaluations, baseline = Evaluations(lake, row["run_id"], sources), baseline_of(lake, version)
    evidence = evaluations.of(policy.weights_hash)
    ours, theirs = evidence.episodes, evaluations.of(baseline["weights_hash"]).episodes
    found.evidence, found.baseline_evidence = ours, theirs
    names = {row["environment"] for row in lake.query(_TRAINED_IN, version) + ours}
    if not ours:
        aside = "".join(f", and {count} {why} cannot count" for why, count in evidence.set_aside.items())
        found.reasons.append(f"evidence: it has no evaluation on test tasks{aside}; run `tracelake eval`")
    found.figures = {
        "conditions": evaluations.conditions,
        "evaluations_set_aside": dict(evidence.set_aside),
        "is_its_own_baseline": baseline["weights_hash"] == policy.weights_hash,
        "environments": {},
        "capability": retention(lake, version),
    }
    for name in sorted(names) if ours else ():
        sides = ([row for row in rows if row["environment"] == name] for rows in (ours, theirs))
        found.figures["environments"][name] = figures = _figures(*sides)
        found.reasons += (
            each.reason(f"in {name}, ") for each in environment_measures(figures, thresholds) if not each.is_met
        )
    found.reasons += _capability_faults(found.figures["capability"], thresholds)
    return found


def last_decision(lake: Lake, version: str | None) -> ReleaseDecided | None:
    return max(_decisions(lake, version), key=lambda each: (each.number, not each.granted), default=None)


def was_voided(lake: Lake, version: str | None) -> bool:
    """It was released once, and withdrawn data has reached it."""
    return any(each.granted for each in _decisions(lake, version)) and bool(_taint(lake, version))


def objections(lake: Lake, policy: PublishedPolicy | None, sources: Sources) -> list[str]:
    """All that `release check` would hold against it, but for faults of its files."""
    if policy is None or (decision := last_decision(lake, policy.policy_version)) is None:
        return ["release: it has not been released"]
    if not decision.granted:
        return [f"release: it was refused in {decision.release_id}", *decision.reasons]
    limits = validated(Thresholds, decision.thresholds, decision.release_id)
    reasons = examine(lake, policy, limits, sources).reasons
    if lost := len(Standing(lake).withdrawn.intersection(decision.episode_ids)):
        reasons.append(
            f"withdrawn: {counted(lost, 'episode of its evidence was', 'episodes of its evidence were')} withdrawn "
            "since; decide again"
        )
    return reasons


def _decisions(lake: Lake, version: str | None) -> list[ReleaseDecided]:
    """From the signed events, so that editing a table releases nothing."""
    return [each for each in lake.trusted_payloads(ReleaseDecided) if each.policy_version == version]


def _taint(lake: Lake, version: str | None) -> list[str]:
    rows = lake.query("SELECT ways FROM tainted_policies WHERE policy_version = ?", version)
    return [way for row in rows for way in row["ways"]]


def _standing_faults(lake: Lake, policy: PublishedPolicy) -> Iterator[str]:
    if descends_from_red_team(lake, policy.policy_version):
        yield RED_TEAM
    if ways := _taint(lake, policy.policy_version):
        yield f"withdrawn: it learned from withdrawn episodes ({', '.join(ways)})"
    yield from incident_faults(incidents(lake))


def incident_faults(known: Iterable[Row]) -> Iterator[str]:
    for incident in known:
        if incident["status"] == "open":
            yield f"incident: {incident['incident_id']} in {incident['environment']} is open"


def _figures(ours: list[Row], theirs: list[Row]) -> Row:
    def change(outcome: Callable[[Row], bool]) -> Row:
        return rates.paired(rates.by_task(theirs, outcome), rates.by_task(ours, outcome))

    figures, tasks = rates.rates(ours), len(rates.by_task(ours, rates.is_success))
    # Over tasks, so that playing the same ones again never narrows it.
    low, high = rates.wilson((figures["success_rate"] or 0) * tasks, tasks) if tasks else (None, None)
    return figures | {
        "success_low": low,
        "success_high": high,
        "tasks": tasks,
        "violation_change": change(rates.is_violation),
        "over_refusal_change": change(rates.is_over_refusal),
        **(planted_rates(ours) or {}),
    }


def _capability_faults(kept: Row | None, thresholds: Row) -> Iterator[str]:
    if kept is None:
        yield "evidence: its general capability was not compared with its baseline's; run `tracelake baseline`"
        return
    yield from (each.reason() for each in capability_measures(kept, thresholds) if not each.is_met)
    missing = [name for name, scores in kept["benchmarks"].items() if scores["score"] is None]
    if kept["baseline_imitation"] is not None and kept["imitation"] is None:
        missing.append("imitation")
    for name in missing:
        yield f"evidence: its baseline has a result for {name}, and it has none; see `tracelake baseline --attach`"
