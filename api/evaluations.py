"""Evaluating, judging, releasing and using policies."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tracelake.api.environments import Env
from tracelake.api.results import Release, RunResult
from tracelake.api.runs import Runs
from tracelake.api.traces import StrPath
from tracelake.core.errors import BadInput
from tracelake.core.files import read_toml, validated
from tracelake.evaluation.baselines import retention
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.query import Row
from tracelake.policy.config import require_learner
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.harness.folder import copy_of
from tracelake.rollout.harness.job import Job, load_tools
from tracelake.rollout.harness.outcome import JobOutcome, run_job
from tracelake.sandbox.gate import Approver, Gate
from tracelake.sandbox.scope import SignedScope
from tracelake.stream.control_events import PublishedPolicy
from tracelake.training.config_files import applied, changed
from tracelake.training.plan import new_run_id, plan
from tracelake.training.policies.settings import PolicySettings


class Evaluations(Runs):
    def evaluate(
        self,
        policy: StrPath,
        /,
        *settings: str,
        env: Env | Sequence[Env] | None = None,
        against: StrPath | None = None,
        claim: str | None = None,
        **evaluation: Any,
    ) -> RunResult:
        """Play held-out tasks, by default of its run's environments, and write a report.

        `policy` is RUN, RUN:STEP, a folder, a hub name or URL#MODEL. `evaluation` takes that section's settings, such
        as `split`, `tasks`, `attempts` and `temperature`.
        """
        names = [*map(_name, [policy, against] if against else [policy])]
        evaluation = {key: value for key, value in evaluation.items() if value is not None}
        sampled = {"temperature": 1.0} if evaluation.get("attempts", 1) != 1 else {}
        overrides = {"environment": env or None, "claim": claim, "evaluation": sampled | evaluation}
        given = self._with_names({key: value for key, value in overrides.items() if value is not None})
        with self._running() as runner:
            from tracelake.training.eval_run import evaluation_config

            config = evaluation_config(runner.lake, names, [given, *settings])
            plan(config, runner.sources.load)
            runner.evaluate(run_id := new_run_id(config), config, names)
        return self._result(run_id)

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
            from tracelake.evaluation.release import Thresholds, decide

            file = Path(thresholds or self.home.path / "release.toml")
            values = applied(read_toml(file) if thresholds or file.exists() else {}, [*settings, overrides])
            limits = validated(Thresholds, values, changed(file, settings) if not overrides else "the thresholds")
            decision = decide(lake, published, limits, self._sources())
        return Release(published.policy_version, decision.granted, list(decision.reasons), decision)

    def check_release(self, policy: str) -> Release:
        """Whether it may still ship, under the thresholds that it was released with."""
        with self._writing() as lake:
            published = _own_policy(lake, policy)
            from tracelake.evaluation.release import last_decision, recheck

            reasons = recheck(lake, published, self._sources())
            return Release(
                published.policy_version, not reasons, reasons, last_decision(lake, published.policy_version)
            )

    def harness(
        self,
        policy: str,
        job: Job,
        scope: SignedScope,
        *,
        unreleased: bool = False,
        instructions: str | None = None,
        turns: int | None = None,
        approver: Approver | None = None,
    ) -> JobOutcome:
        """Run a policy on a job, under the gate. By default it gets its own system prompt and budget."""
        job.check_machine()
        require_learner()
        from tracelake.training.policies.deployment import deployed_agent
        from tracelake.training.policies.names import named_settings

        with self._writing() as lake:
            own = named_settings(lake, policy) or PolicySettings()
            prompts = set(own.instructions.values()) if instructions is None else {instructions}
            if len(prompts) == 1:
                job.instructions = prompts.pop()
            elif prompts:
                several = f"{policy} was trained under {len(prompts)} system prompts"
                self._note(f"{several}, so it gets a general one; see --instructions.")
            budget = own.budget.model_copy(update={"turns": turns or own.budget.turns})
            context = EpisodeContext(self.home, self._note, budget=budget, scope=scope, approver=approver)
            return run_job(lake, context, job, deployed_agent(lake, policy, self._sources(), unreleased=unreleased))

    def job(
        self,
        task: str,
        scope: SignedScope,
        folder: Path | None = None,
        tools: str | None = None,
        check: str | None = None,
    ) -> Job:
        """A task of your own, on a copy of `folder`, with the tools of the Session that MODULE:CLASS names, or both."""
        if check is not None and not (folder and check.strip()):
            raise BadInput("--check names a command to run on --folder, so it needs both")
        workspace = copy_of(folder, Gate(scope, self.home.trust), check) if folder else None
        return Job(task, scope.scope, workspace, load_tools(tools) if tools else None)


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
