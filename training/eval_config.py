"""The settings under which a policy plays outside its run. An endpoint's need no torch."""

from collections.abc import Sequence
from typing import Any

from tracelake.core.errors import BadInput
from tracelake.lakehouse.lake import Lake
from tracelake.policy.config import endpoint_named
from tracelake.training.config import ExperimentConfig, merged
from tracelake.training.config_files import Override, applied, overridden

_INHERITED = ("environment", "tags", "reward", "concurrency", "threads", "agent", "agent_command", "agent_mounts")
# A reasoning model thinks for thousands of tokens before its first call.
ENDPOINT_BUDGET = {"tokens_per_turn": 16_384, "context_tokens": 131_072}


def evaluation_config(lake: Lake, names: Sequence[str], overrides: Sequence[Override]) -> ExperimentConfig:
    """A policy is evaluated where, and under the budget that, it was trained. Of two, the first that says so counts."""
    inherited = (_inherited(lake, name) for name in names if not endpoint_named(name))
    defaults = {"budget": ENDPOINT_BUDGET} if any(map(endpoint_named, names)) else {}
    values: dict[str, Any] = next(filter(None, inherited), defaults)
    # A run's tags are those of its own environments.
    if applied({}, overrides).get("environment", values.get("environment")) != values.get("environment"):
        values.pop("tags", None)
    config = overridden(
        values | {"name": "eval", "model": names[0], "stages": ["evaluation"]}, overrides, "the settings"
    )
    if (config.model, config.stages, config.vllm) != (names[0], ("evaluation",), None):
        raise BadInput("--set: model, stages and vllm have no meaning here")
    return config


def _inherited(lake: Lake, name: str) -> dict[str, Any]:
    from tracelake.training.policies.names import named_settings, published_policy, run_of

    if not (settings := named_settings(lake, name)):
        return {}
    values = settings.model_dump(include={"budget", "dtype"}) | {"evaluation": {"temperature": settings.temperature}}
    if settings.instructions:
        values["environment"] = list(settings.instructions)
    if (published := published_policy(lake, name)) and (started := run_of(lake, published).started):
        trained: dict[str, Any] = started.config
        of_the_run = {key: trained[key] for key in _INHERITED if key in trained}
        return merged(values, of_the_run | {"evaluation": {"tasks": trained["evaluation"]["tasks"]}})
    return values
