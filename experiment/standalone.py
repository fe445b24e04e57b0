"""`eval`: a run that only evaluates, of any policy, and perhaps of a second to compare it with."""

import json
from collections.abc import Sequence
from typing import Any

from tracelake.experiment import evaluation
from tracelake.experiment.config import ExperimentConfig
from tracelake.experiment.config_files import overridden
from tracelake.experiment.evaluation import Subject
from tracelake.experiment.plan import plan
from tracelake.experiment.policy_names import named_policy, published_policy
from tracelake.experiment.run import Run
from tracelake.experiment.task_checks import check_tasks
from tracelake.lakehouse.lake import Lake
from tracelake.policy.backends.factory import open_generator
from tracelake.policy.config import endpoint_named
from tracelake.rollout.endpoint_agent import EndpointAgent
from tracelake.rollout.model_agent import ModelAgent
from tracelake.stream.errors import BadInput

_INHERITED = ("environment", "budget", "reward", "concurrency", "threads")


def evaluation_config(lake: Lake, names: Sequence[str], overrides: Sequence[str]) -> ExperimentConfig:
    """A policy of this home is evaluated where, and under the budget that, it was trained."""
    endpoints = [endpoint_named(name) for name in names]
    known = (published_policy(lake, name) for name, endpoint in zip(names, endpoints, strict=True) if not endpoint)
    values: dict[str, Any] = {}
    if published := next(filter(None, known), None):
        query = "SELECT config FROM runs JOIN policies USING (run_id) WHERE policy_version = ?"
        trained = json.loads(lake.query(query, published.policy_version)[0]["config"])
        values = {key: trained[key] for key in _INHERITED} | {
            "evaluation": {key: trained["evaluation"][key] for key in ("tasks", "temperature")}
        }
    config = overridden(values | {"name": "eval", "model": names[0], "stages": ["evaluation"]}, overrides, "eval")
    if (config.model, config.stages, config.vllm) != (names[0], ("evaluation",), None):
        raise BadInput("--set: model, stages and vllm have no meaning for eval")
    plan(config)
    return config


def subjects(run: Run, names: Sequence[str]) -> list[Subject]:
    found = [_subject(run, arm, name) for arm, name in zip(("policy", "against"), names, strict=False)]
    if len({each.version for each in found}) < len(found):
        raise BadInput(f"--against {names[1]}: that is the same policy")
    return found


def evaluate_all(run: Run, names: Sequence[str], found: Sequence[Subject]) -> None:
    for name, subject in zip(names, found, strict=True):
        evaluation.evaluate(run, subject, run.config.evaluation.split)
        if not endpoint_named(name) and (published := published_policy(run.lake, name)):
            evaluation.measure_capability(run, published)
    check_tasks(run)


def _subject(run: Run, arm: str, name: str) -> Subject:
    temperature = run.config.evaluation.temperature
    if endpoint := endpoint_named(name):
        agent = EndpointAgent(endpoint, temperature)
        return Subject(arm, agent.version, lambda: agent)
    policy, version = named_policy(run.lake, name, run.config.device)
    generator = open_generator(policy, version or policy.external_version(), temperature, dtype=run.config.dtype)
    return Subject(arm, generator.version, lambda: ModelAgent(generator))
