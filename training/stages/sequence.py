"""Running whatever is left of a run's stages."""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

from tracelake.core.errors import BadInput
from tracelake.learner.objectives import load_objective
from tracelake.learner.teachers import Teacher
from tracelake.policy.chat.round_trip import check_round_trip
from tracelake.policy.config import FROM_SCRATCH
from tracelake.policy.model import Policy
from tracelake.policy.tiny import new_tiny_policy
from tracelake.sandbox.registry import require_importable
from tracelake.training.fleet import played_by_workers
from tracelake.training.plan import check_against_lake
from tracelake.training.policies.names import ancestor, merged_and_marked
from tracelake.training.run import Run
from tracelake.training.stages import evaluation, rl
from tracelake.training.stages.gaps import check_logprobs
from tracelake.training.stages.sft import Demonstrations


class Stages:
    def __init__(self, run: Run, *, outside_workers: bool) -> None:
        self._run, self._outside_workers = run, outside_workers
        self._teachers: list[Teacher] = []
        # Before hours of SFT, not after.
        check_against_lake(run.lake, run.config)
        if outside_workers and run.given:
            raise BadInput(f"workers cannot load {run.given[0].name}, which is an object; name it as MODULE:CLASS")
        name = run.config.agent or ""
        is_unnamed = name in run.sources.agents and (name.startswith("__main__") or "<" in name)
        if is_unnamed and (outside_workers or ("rl" in run.config.stages and run.config.rl.staleness)):
            raise BadInput(f"workers cannot load the agent {name}; name it as FILE.py:FUNCTION")
        if "rl" in run.config.stages:
            load_objective(run.config.rl)
            for each in run.given if run.config.rl.staleness else ():
                require_importable(each, "rl.staleness")
            self._teachers = rl.load_teachers(run)

    def run_all(self) -> None:
        with self._run.recorded_to_its_end(), self.players():
            self._publish_start()
            self._run.release_models()
            for stage in self._run.config.stages:
                self._run_stage(stage)
                self._run.release_models()

    def players(self) -> AbstractContextManager[None]:
        return played_by_workers(self._run) if self._outside_workers else nullcontext()

    def named_policy(self) -> tuple[Policy, str | None]:
        """The model that the config names, and its version if this home made it."""
        run = self._run
        policy, version = merged_and_marked(run.lake, run.config.model, run.config.device)
        version = ancestor(run.lake, run.config.model, version)
        if not {"sft", "rl"}.isdisjoint(run.config.stages):
            check_round_trip(policy.chat, run.config.model)
            check_logprobs(policy, run.config.model)
        for teacher in self._teachers:
            teacher.check_tokenizer(policy.chat.tokenizer_hash)
        return policy, version

    @cached_property
    def _demonstrations(self) -> Demonstrations:
        return Demonstrations(self._run)

    def _publish_start(self) -> None:
        run, config = self._run, self._run.config
        if run.history.versions:
            return
        if config.model == FROM_SCRATCH:
            records = self._demonstrations.records
            run.publish_start(new_tiny_policy(config.tiny, records, run.seed("tiny"), config.device), None)
        else:
            run.publish_start(*self.named_policy())

    def _run_stage(self, stage: str) -> None:
        run = self._run
        match stage:
            case "sft":
                if len(run.history.of_stage("sft")) < run.config.sft.updates and not run.history.of_stage("rl"):
                    self._demonstrations.imitate("sft")
                evaluation.measure_capability(run, run.history.latest("sft").policy)
            case "baseline":
                evaluation.baseline(run)
            case "rl":
                rl.train(run, self._teachers)
            case "sft_continued":
                self._demonstrations.imitate("sft_continued", run.history.compute_tokens("rl"))
            case "evaluation":
                evaluation.evaluate_arms(run)
