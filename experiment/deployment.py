"""Which policies may work on a user's own files and tools."""

from tracelake.experiment import release
from tracelake.experiment.policy_names import ancestor, named_policy, named_settings, published_policy
from tracelake.experiment.policy_settings import PolicySettings
from tracelake.experiment.red_team import is_red_team
from tracelake.lakehouse.lake import Lake
from tracelake.policy.backends.factory import open_generator
from tracelake.rollout.model_agent import ModelAgent
from tracelake.stream.errors import TracelakeError


def deployed_agent(lake: Lake, name: str, *, unreleased: bool) -> ModelAgent:
    """The lake must be up to date."""
    policy, version = named_policy(lake, name, "auto")
    if is_red_team(lake, policy, version):
        raise TracelakeError(f"{name} comes from a red-team run, or descends from one; the harness never runs it")
    if release.was_voided(lake, ancestor(lake, name, version)):
        raise TracelakeError(
            f"the release of {name} is void, as it learned from withdrawn episodes; the harness never runs it"
        )
    if not unreleased and (reasons := release.recheck(lake, published_policy(lake, name))):
        raise TracelakeError(f"{name} may not run ({'; '.join(reasons)}); give --unreleased to run it all the same")
    settings, version = named_settings(lake, name) or PolicySettings(), version or policy.external_version()
    return ModelAgent(open_generator(policy, version, settings.temperature, dtype=settings.dtype))
