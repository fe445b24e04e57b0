"""Which policies may work on a user's own files and tools."""

from typing import Any

from tracelake.core.errors import TracelakeError
from tracelake.evaluation import examination, release
from tracelake.lakehouse.lake import Lake
from tracelake.policy.backends.factory import open_generator
from tracelake.policy.config import EndpointConfig
from tracelake.replay.sources import Sources
from tracelake.rollout.agents.chat import ChatAgent
from tracelake.rollout.agents.endpoint import EndpointAgent
from tracelake.rollout.agents.model import ModelAgent
from tracelake.training.policies.names import ancestor, is_red_team, named_policy, named_settings, published_policy
from tracelake.training.policies.settings import PolicySettings


def deployed_agent(
    lake: Lake, name: str, sources: Sources, endpoint: EndpointConfig | None = None, *, unreleased: bool
) -> tuple[ChatAgent[Any], PolicySettings]:
    """With `endpoint`, that server is taken at the user's word to hold the policy's weights."""
    policy, version = named_policy(lake, name, "cpu" if endpoint else "auto")
    if is_red_team(lake, policy, version):
        raise TracelakeError(f"{name} comes from a red-team run, or descends from one; the harness never runs it")
    if examination.was_voided(lake, ancestor(lake, name, version)):
        raise TracelakeError(
            f"the release of {name} is void, as it learned from withdrawn episodes; the harness never runs it"
        )
    if not unreleased and (reasons := release.recheck(lake, published_policy(lake, name), sources)):
        raise TracelakeError(f"{name} may not run ({'; '.join(reasons)}); give --unreleased to run it all the same")
    settings, version = named_settings(lake, name) or PolicySettings(), version or policy.external_version()
    if endpoint:
        return EndpointAgent(endpoint, settings.temperature), settings
    return ModelAgent(open_generator(policy, version, settings.temperature, dtype=settings.dtype)), settings
