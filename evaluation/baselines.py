"""What a policy descends from, which checkpoint it is compared with, and what was measured of each."""

from itertools import dropwhile, takewhile

from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.query import Row
from tracelake.stream.control_events import CapabilityMeasured

_RED_TEAM = """
    SELECT 1 FROM lineage JOIN policies ON policies.policy_version = ancestor JOIN runs USING (run_id)
    WHERE lineage.policy_version = ? AND json_extract_string(config, 'red_team') = 'true'"""


def descends_from_red_team(lake: Lake, version: str | None) -> bool:
    return bool(lake.query(_RED_TEAM, version))


def baseline_of(lake: Lake, version: str) -> Row:
    """Where its lineage's first SFT ended, or its first policy if that began otherwise.

    Later SFT makes no new baseline, or it would hide what had been forgotten before it.
    """
    query = """SELECT p.* FROM lineage JOIN policies p ON p.policy_version = ancestor
               WHERE lineage.policy_version = ? ORDER BY distance DESC"""
    ancestors = lake.query(query, version)
    trained = dropwhile(lambda each: each["stage"] == "start", ancestors)
    return [ancestors[0], *takewhile(lambda each: each["stage"] == "sft", trained)][-1]


def measurements(lake: Lake) -> dict[str, CapabilityMeasured]:
    """By policy version."""
    found = lake.trusted_payloads(CapabilityMeasured)
    return {each.policy_version: each for each in sorted(found, key=lambda each: each.number)}


def retention(lake: Lake, version: str) -> Row | None:
    """A policy's general capability beside its baseline's. None unless both were measured on one text."""
    known, baseline = measurements(lake), baseline_of(lake, version)
    now, then = known.get(version), known.get(baseline["policy_version"])
    if now is None or then is None or now.text_hash != then.text_hash:
        return None
    return {
        "baseline": {name: baseline[name] for name in ("run_id", "step", "policy_version", "weights_hash")},
        "text_loss": now.text_loss,
        "baseline_text_loss": then.text_loss,
        "text_loss_increase": None if now is then or then.demonstrations else now.text_loss / then.text_loss - 1,
        "imitation": now.imitation,
        "baseline_imitation": then.imitation,
        "benchmarks": {
            name: {"score": now.benchmarks.get(name), "baseline": then.benchmarks.get(name)}
            for name in sorted(then.benchmarks.keys() | now.benchmarks.keys())
        },
    }
