"""`eval`: a run that only evaluates, of any policy, and perhaps of a second to compare it with."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from tracelake.core.errors import BadInput
from tracelake.policy.config import EndpointConfig, endpoint_named
from tracelake.rollout.agents.endpoint import EndpointAgent
from tracelake.rollout.agents.model import ModelAgent
from tracelake.stream.config import AGAINST_KEY_VARIABLE
from tracelake.training.policies.names import named_folder, named_generator, published_policy
from tracelake.training.run import Run
from tracelake.training.stages import evaluation
from tracelake.training.stages.evaluation import Subject


def subjects(run: Run, names: Sequence[str], *, for_workers: bool = False) -> list[Subject]:
    arms = zip(("policy", "against"), names, _endpoints(names), strict=False)
    found = [_published(run, *each) if for_workers else _subject(run, *each) for each in arms]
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


def _published(run: Run, arm: str, name: str, endpoint: EndpointConfig | None) -> Subject:
    if endpoint or Path(name).is_dir() or not (policy := published_policy(run.lake, name)):
        raise BadInput(f"--fleet: workers load only the policies of this home's runs, and {name} is none")
    # It puts back a checkpoint that `checkpoints.keep` has removed.
    named_folder(run.lake, name)
    return Subject(arm, policy.policy_version, partial(run.agent, policy, run.config.evaluation.temperature), policy)


def _subject(run: Run, arm: str, name: str, endpoint: EndpointConfig | None) -> Subject:
    temperature = run.config.evaluation.temperature
    if endpoint:
        agent = EndpointAgent(endpoint, temperature)
        return Subject(arm, agent.version, lambda: agent)
    generator = named_generator(run.lake, name, temperature, run.config.device, run.config.dtype)
    return Subject(arm, generator.version, lambda: ModelAgent(generator))
