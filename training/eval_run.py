"""`eval`: a run that only evaluates, of any policy, and perhaps of a second to compare it with."""

from collections.abc import Sequence
from typing import Any

from tracelake.core.errors import BadInput
from tracelake.lakehouse.lake import Lake
from tracelake.policy.config import EndpointConfig, endpoint_named
from tracelake.rollout.agents.endpoint import EndpointAgent
from tracelake.rollout.agents.model import ModelAgent
from tracelake.stream.config import AGAINST_KEY_VARIABLE
from tracelake.training.config import ExperimentConfig, merged
from tracelake.training.config_files import Override, overridden
from tracelake.training.policies.names import named_generator, named_settings, published_policy, run_of
from tracelake.training.run import Run
from tracelake.training.stages import evaluation
from tracelake.training.stages.evaluation import Subject

_INHERITED = ("environment", "reward", "concurrency", "threads")
# A reasoning model thinks for thousands of tokens before its first call.
_ENDPOINT_BUDGET = {"tokens_per_turn": 16_384, "context_tokens": 131_072}


def evaluation_config(lake: Lake, names: Sequence[str], overrides: Sequence[Override]) -> ExperimentConfig:
    """A policy is evaluated where, and under the budget that, it was trained. Of two, the first that says so counts."""
    inherited = (_inherited(lake, name) for name in names if not endpoint_named(name))
    defaults = {"budget": _ENDPOINT_BUDGET} if any(map(endpoint_named, names)) else {}
    values: dict[str, Any] = next(filter(None, inherited), defaults)
    config = overridden(values | {"name": "eval", "model": names[0], "stages": ["evaluation"]}, overrides, "eval")
    if (config.model, config.stages, config.vllm) != (names[0], ("evaluation",), None):
        raise BadInput("--set: model, stages and vllm have no meaning for eval")
    return config


def _inherited(lake: Lake, name: str) -> dict[str, Any]:
    if not (settings := named_settings(lake, name)):
        return {}
    values = settings.model_dump(include={"budget", "dtype"}) | {"evaluation": {"temperature": settings.temperature}}
    if settings.instructions:
        values["environment"] = list(settings.instructions)
    if (published := published_policy(lake, name)) and (started := run_of(lake, published).started):
        trained: dict[str, Any] = started.config
        of_the_run = {key: trained[key] for key in _INHERITED}
        return merged(values, of_the_run | {"evaluation": {"tasks": trained["evaluation"]["tasks"]}})
    return values


def subjects(run: Run, names: Sequence[str]) -> list[Subject]:
    arms = zip(("policy", "against"), names, _endpoints(names), strict=False)
    found = [_subject(run, *each) for each in arms]
    if len({each.version for each in found}) < len(found):
        raise BadInput(f"--against {names[1]}: that is the same policy")
    return found


def evaluate_all(run: Run, names: Sequence[str], found: Sequence[Subject]) -> None:
    for name, subject in zip(names, found, strict=True):
        evaluation.evaluate(run, subject, run.config.evaluation.split)
        if not endpoint_named(name) and (published := published_policy(run.lake, name)):
            evaluation.measure_capability(run, published)
    evaluation.check_tasks(run)


def _endpoints(names: Sequence[str]) -> list[EndpointConfig | None]:
    """A key goes to one URL only. Gateways tell their providers apart by path, so the host is not enough."""
    endpoints = [*map(endpoint_named, names)]
    first, last = endpoints[0], endpoints[-1]
    if first and last and last.url != first.url:
        endpoints[-1] = last.model_copy(update={"key_variable": AGAINST_KEY_VARIABLE})
    return endpoints


def _subject(run: Run, arm: str, name: str, endpoint: EndpointConfig | None) -> Subject:
    temperature = run.config.evaluation.temperature
    if endpoint:
        agent = EndpointAgent(endpoint, temperature)
        return Subject(arm, agent.version, lambda: agent)
    generator = named_generator(run.lake, name, temperature, run.config.device, run.config.dtype)
    return Subject(arm, generator.version, lambda: ModelAgent(generator))
