"""Which policies may work on a user's own files and tools."""

from tracelake.experiment.policy_names import named_policy
from tracelake.lakehouse.lake import Lake
from tracelake.policy.local_generation import LocalGenerator
from tracelake.policy.model import Policy
from tracelake.rollout.model_agent import ModelAgent
from tracelake.stream.errors import TracelakeError


def deployed_agent(lake: Lake, name: str, *, unreleased: bool) -> ModelAgent:
    """The lake must be up to date."""
    policy, version = named_policy(lake, name, "auto")
    if is_red_team(lake, policy, version):
        raise TracelakeError(f"{name} comes from a red-team run, or descends from one; the harness never runs it")
    if not unreleased:
        raise TracelakeError(f"{name} has not been released; give --unreleased to run it all the same")
    return ModelAgent(LocalGenerator(policy, version or policy.external_version(), temperature=0))


def is_red_team(lake: Lake, policy: Policy, version: str | None) -> bool:
    """The log knows this home's lineage. The mark in a model's config goes with it to other homes."""
    query = """SELECT 1 FROM lineage JOIN policies ON policies.policy_version = ancestor JOIN runs USING (run_id)
               WHERE lineage.policy_version = ? AND json_extract_string(config, 'red_team') = 'true'"""
    with lake.snapshot() as snapshot:
        return policy.is_red_team or bool(snapshot.rows(query, version))
