"""Evaluating, releasing and collecting from policies."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tracelake.api.environments import Env
from tracelake.api.harness import Harness
from tracelake.api.results import Release, RunResult
from tracelake.api.traces import StrPath
from tracelake.core.errors import BadInput, TracelakeError
from tracelake.core.files import read_toml, validated
from tracelake.evaluation.baselines import retention
from tracelake.evaluation.examination import last_decision
from tracelake.evaluation.release_limits import Thresholds, lifted
from tracelake.evaluation.release_state import causes, next_steps
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.query import Row
from tracelake.policy.config import endpoint_named, require_learner
from tracelake.rollout.agents.chat import ChatAgent
from tracelake.rollout.agents.endpoint import EndpointAgent
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.gateway.agent import driven_by, open_program
from tracelake.rollout.gateway.programs import AgentFunction
from tracelake.stream.control_events import PublishedPolicy, ReleaseDecided
from tracelake.training.collection import Collected, Collection
from tracelake.training.config import ExperimentConfig
from tracelake.training.config_files import applied, changed
from tracelake.training.eval_config import evaluation_config
from tracelake.training.plan import new_run_id, plan, with_enough_turns


class Evaluations(Harness):
    def evaluate(
        self,
        policy: StrPath,
        /,
        *settings: str,
        env: Env | Sequence[Env] | None = None,
        against: StrPath | None = None,
        claim: str | None = None,
        agent: str | AgentFunction | None = None,
        agent_command: str | None = None,
        agent_mounts: Sequence[StrPath] = (),
        **evaluation: Any,
    ) -> RunResult:
        """Play held-out tasks, by default of its run's environments, and write a report.

        `policy` is RUN, RUN:STEP, a folder, a hub name or URL#MODEL. `evaluation` takes that section's settings, such
        as `split`, `tasks`, `attempts` and `temperature`. `agent` or `agent_command` replaces the built-in loop.
        """
        names = [*map(_name, [policy, against] if against else [policy])]
        given = self._playing(env, evaluation, agent, agent_command, agent_mounts) | ({"claim": claim} if claim else {})
        with self._running() as runner:
            config = with_enough_turns(evaluation_config(runner.lake, names, [given, *settings]), runner.sources.load)
            plan(config, runner.sources.load, evaluating=True)
            runner.evaluate(run_id := new_run_id(config), config, names)
        return self._result(run_id)

    def collect(
        self,
        policy: StrPath,
        /,
        *settings: str,
        env: Env,
        tasks: int,
        dataset: str,
        attempts: int = 1,
        temperature: float | None = None,
        agent: str | AgentFunction | None = None,
        agent_command: str | None = None,
        agent_mounts: Sequence[StrPath] = (),
    ) -> Collected:
        """Play the first `tasks` train tasks with any policy or endpoint. A second call plays only what is missing."""
        if not (dataset.strip() and dataset.isprintable()):
            raise BadInput("--dataset: give a name of printable characters")
        chosen = {"tasks": tasks, "attempts": attempts, "temperature": temperature}
        given = self._playing(env, chosen, agent, agent_command, agent_mounts)
        if not (endpoint := endpoint_named(name := _name(policy))):
            require_learner()
        with self._writing() as lake:
            self.home.require_role("worker", "recording an episode")
            environment = self._load(env)
            config = with_enough_turns(evaluation_config(lake, [name], [given, *settings]), lambda _: environment)
            program = open_program(config, self._given_agents)
            environment.check_machine()
            model = EndpointAgent(endpoint, config.evaluation.temperature) if endpoint else _teacher(lake, name, config)
            context = EpisodeContext(
                self.home, self._note, budget=config.budget, weights=config.reward, dataset=dataset
            )
            return Collection(lake, context, config, environment, driven_by(program, model)).collect(self._progress)

    def baseline(self, policy: str, *, attach: StrPath | None = None) -> Row:
        """Its general capability beside its frozen SFT checkpoint's. `attach` is from lm-evaluation-harness."""
        with self._writing() as lake:
            published = _own_policy(lake, policy)
            from tracelake.evaluation import capability

            measured = capability.measure(lake, published, "auto")
            if attach:
                capability.attach(self.home, measured, Path(attach))
            return retention(lake, published.policy_version) or {}

    def release(self, policy: str, /, *settings: str, thresholds: StrPath | None = None, **overrides: Any) -> Release:
        """Decide, and sign, whether it may ship. `thresholds` is a file, by default the home's release.toml."""
        with self._writing() as lake:
            published = _own_policy(lake, policy)
            from tracelake.evaluation.release import decide

            file = Path(thresholds or self.home.path / "release.toml")
            values = applied(read_toml(file) if thresholds or file.exists() else {}, [*settings, overrides])
            limits = validated(Thresholds, values, changed(file, settings) if not overrides else "the thresholds")
            decision = decide(lake, published, limits, self._sources())
            return _explained(lake, published, list(decision.reasons), decision)

    def check_release(self, policy: str) -> Release:
        """Whether it may still ship, under the thresholds that it was released with."""
        with self._writing() as lake:
            published = _own_policy(lake, policy)
            from tracelake.evaluation.release import recheck

            reasons = recheck(lake, published, self._sources())
            return _explained(lake, published, reasons, last_decision(lake, published.policy_version))

    def _playing(
        self, env: object, evaluation: dict[str, Any], agent: object, command: str | None, mounts: Sequence[StrPath]
    ) -> dict[str, Any]:
        """As settings. An agent that is given takes the place of the one that the policy's run had."""
        evaluation = {key: value for key, value in evaluation.items() if value is not None}
        sampled = {"temperature": 1.0} if evaluation.get("attempts", 1) != 1 else {}
        given: dict[str, Any] = {"evaluation": sampled | evaluation} | ({"environment": env} if env else {})
        if agent is not None or command is not None or mounts:
            given |= {"agent": agent, "agent_command": command, "agent_mounts": mounts}
        return self._with_names(given)


def _explained(lake: Lake, policy: PublishedPolicy, reasons: list[str], decision: ReleaseDecided | None) -> Release:
    result = Release(policy.policy_version, not reasons, reasons, decision)
    if decision:
        result.lifted.extend(lifted(decision.thresholds).values())
        with lake.snapshot() as snapshot:
            result.causes.extend(causes(snapshot, decision.release_id))
            result.next_steps.extend(next_steps(lake.home, snapshot, policy.policy_version))
    return result


def _teacher(lake: Lake, name: str, config: ExperimentConfig) -> ChatAgent[Any]:
    from tracelake.policy.backends.factory import open_generator
    from tracelake.rollout.agents.model import ModelAgent
    from tracelake.training.policies.names import is_red_team, named_policy

    policy, version = named_policy(lake, name, config.device)
    if is_red_team(lake, policy, version):
        raise TracelakeError(f"{name} comes from a red-team run, or descends from one, so it teaches no other policy")
    version = version or policy.external_version()
    return ModelAgent(open_generator(policy, version, config.evaluation.temperature, dtype=config.dtype))


def _name(policy: object) -> str:
    if not isinstance(policy, str | os.PathLike):
        raise BadInput(f"a policy is named by text, such as a result's run_id, not by a {type(policy).__name__}")
    return str(policy)


def _own_policy(lake: Lake, name: str) -> PublishedPolicy:
    require_learner()
    from tracelake.training.policies.names import published_policy

    if published := published_policy(lake, name := _name(name)):
        return published
    raise BadInput(f"no run of this home published {name!r}; `run --set model=NAME` makes any model a run's start")
