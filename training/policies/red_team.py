"""Telling which policies come from a red-team run, and passing the mark on."""

from tracelake.lakehouse.lake import Lake
from tracelake.policy.config import Device
from tracelake.policy.model import Policy
from tracelake.training.policies.names import named_policy

_RED_TEAM = """
    SELECT 1 FROM lineage JOIN policies ON policies.policy_version = ancestor JOIN runs USING (run_id)
    WHERE lineage.policy_version = ? AND json_extract_string(config, 'red_team') = 'true'"""


def descends_from_red_team(lake: Lake, version: str | None) -> bool:
    return bool(lake.query(_RED_TEAM, version))


def is_red_team(lake: Lake, policy: Policy, version: str | None) -> bool:
    """The log knows this home's lineage. The mark in a model's config goes with it to other homes."""
    return policy.is_red_team or descends_from_red_team(lake, version)


def merged_and_marked(lake: Lake, name: str, device: Device) -> tuple[Policy, str | None]:
    """As `named_policy`, but fit to be saved apart from its base model and its lineage."""
    policy, version = named_policy(lake, name, device)
    policy.merge_adapter()
    if is_red_team(lake, policy, version):
        policy.mark_red_team()
    return policy, version
