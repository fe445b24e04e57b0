"""Starting, resuming and forking a run. Each stage asks the history what is left, so all take the same path."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from tracelake.core.errors import BadInput, TracelakeError
from tracelake.core.files import make_folder
from tracelake.core.leases import Lease
from tracelake.core.progress import Progress
from tracelake.fleet.abandonment import abandon
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.run_history import History
from tracelake.learner.config import CORRECTION_DEFAULTS
from tracelake.learner.network.ranks import ALONE, Ranks
from tracelake.policy.config import FROM_SCRATCH
from tracelake.policy.model import threads_restored, use_threads
from tracelake.replay.sources import Sources
from tracelake.stream.control_events import Fork, RunResumed, RunStarted
from tracelake.training import eval_run
from tracelake.training.checkpoints import check_training_state
from tracelake.training.config import ExperimentConfig, merged
from tracelake.training.config_files import Override, overridden
from tracelake.training.plan import plan, training_run
from tracelake.training.platform import this_platform
from tracelake.training.reproduction.comparison import bring_back
from tracelake.training.run import Run
from tracelake.training.stages.sequence import Stages

_FIXED_AT_A_FORK = ("model", "lora", "tiny", "red_team", "rl.method", "rl.critic.freeze_attention")


@dataclass
class Runner:
    lake: Lake
    progress: Progress
    sources: Sources
    outside_workers: bool = False
    """Whether `tracelake worker` processes play the episodes."""
    ranks: Ranks = ALONE

    def start(self, run_id: str, config: ExperimentConfig) -> None:
        with self._opened(config, History(run_id)) as (run, stages):
            # A model that cannot be loaded is bad input, and should leave no run behind.
            named = None if config.model == FROM_SCRATCH else stages.named_policy()
            with self._sole_learner(run_id) as run.lease:
                self._begin(run)
                if named:
                    run.publish_start(*named)
                    del named
                stages.run_all()

    def resume(self, run_id: str) -> None:
        with self._sole_learner(run_id, training_run(self.lake, run_id)[0].attempts + 1) as lease:
            history, config = training_run(self.lake, run_id)
            if history.completed:
                return
            with self._opened(config, history) as (run, stages):
                self._require_its_agent(run)
                # The attempt fences off an earlier learner, whose own may not have reached the log yet.
                run.lease, attempt = lease, max(history.attempts + 1, lease.token)
                run.record(RunResumed(attempt=attempt, platform=this_platform(config.device)))
                run.router.recover()
                abandon(self.lake, run_id, is_gone=lambda worker: worker is None)
                stages.run_all()

    def evaluate(self, run_id: str, config: ExperimentConfig, names: Sequence[str]) -> None:
        with self._opened(config, History(run_id)) as (run, stages):
            found = eval_run.subjects(run, names, for_workers=self.outside_workers)
            with self._sole_learner(run_id) as run.lease:
                self._begin(
                    run, kind="evaluation", names={each.version: name for each, name in zip(found, names, strict=True)}
                )
                with run.recorded_to_its_end(), stages.players():
                    eval_run.evaluate_all(run, names, found)

    def fork_config(self, origin: Fork, overrides: Sequence[Override]) -> ExperimentConfig:
        history, before = training_run(self.lake, origin.run_id)
        if origin.step not in history.versions:
            raise BadInput(
                f"run {origin.run_id} has no step {origin.step}; its steps are 0 to {len(history.versions) - 1}"
            )
        values, source = before.model_dump(mode="json"), f"run {origin.run_id}"
        asked = overridden(values, overrides, source)
        if asked.rl.correction != before.rl.correction:
            values = merged(values, {"rl": CORRECTION_DEFAULTS.get(asked.rl.correction, {})})
        if asked.dtype != before.dtype:
            values = merged(values, {stage: {"precision": asked.dtype} for stage in ("sft", "rl")})
        config = overridden(values, overrides, source)
        for key in _FIXED_AT_A_FORK:
            if attrgetter(key)(config) != attrgetter(key)(before):
                way_out = (
                    f"`run --set model={origin.run_id}:{origin.step}` starts a run of another kind from its weights"
                )
                raise BadInput(f"--set: {key} cannot change at a fork; {way_out}")
        plan(config, self.sources.load, forked=True)
        return config

    def fork(self, run_id: str, config: ExperimentConfig, origin: Fork) -> None:
        """A new run that goes on from an earlier step of another, which stays as it is."""
        history = History(run_id)
        history.inherit(History.read(self.lake, origin.run_id), origin.step)
        bring_back(self.lake, history.versions[origin.step], self.progress)
        with self._opened(config, history) as (run, stages):
            run.store.folder(history.versions[origin.step].policy)
            check_training_state(self.lake.home.path, history.versions[origin.step])
            with self._sole_learner(run_id) as run.lease:
                self._begin(run, fork=origin)
                stages.run_all()

    def _require_its_agent(self, run: Run) -> None:
        """Otherwise the arms that a report compares could have played with different code."""
        query = "SELECT 1 FROM episodes WHERE run_id = ? AND agent_version <> ? LIMIT 1"
        if run.program and self.lake.query(query, run.id, run.program.code.version):
            way_on = f"`resume {run.id} --from-step {max(run.history.versions)}` goes on with it as a new run"
            raise BadInput(f"the agent's code has changed since run {run.id} played with it; {way_on}")

    def _begin(self, run: Run, **more: Any) -> None:
        run.record(
            RunStarted(config=run.config.model_dump(mode="json"), platform=this_platform(run.config.device), **more)
        )
        run.announce(f"run {run.id}")

    @contextmanager
    def _opened(self, config: ExperimentConfig, history: History) -> Iterator[tuple[Run, Stages]]:
        for role in ("controller", "scope", "worker"):
            self.lake.home.require_role(role, "a run")
        with threads_restored():
            use_threads(config.threads)
            run = Run(self.lake, config, history, self.progress, self.ranks, self.sources)
            with run.cleanup:
                yield run, Stages(run, outside_workers=self.outside_workers)

    @contextmanager
    def _sole_learner(self, run_id: str, attempt: int = 1) -> Iterator[Lease]:
        """A learner that died on another machine holds the run until its lease lapses, so that is waited for."""
        home = self.lake.home
        make_folder(home.run_folder(run_id))
        with home.leases.attempt(home.run_lease(run_id), home.leases.lapse_seconds, attempt) as lease:
            if lease is None:
                raise TracelakeError(f"run {run_id} is still held by another process")
            yield lease
