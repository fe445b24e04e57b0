"""Starting, resuming and forking a run. Each stage asks the history what is left, so all take the same path."""

import fcntl
import os
import platform
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from operator import attrgetter

import torch

from tracelake.experiment.config import ExperimentConfig
from tracelake.experiment.config_files import overridden
from tracelake.experiment.history import History
from tracelake.experiment.plan import plan
from tracelake.experiment.run import Progress, Run
from tracelake.experiment.stages import Stages
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.materializer import catch_up
from tracelake.learner.ranks import ALONE, Ranks
from tracelake.policy.config import FROM_SCRATCH
from tracelake.policy.tuning import tune_process
from tracelake.rollout.abandonment import abandon
from tracelake.stream.control_events import Fork, RunResumed, RunStarted
from tracelake.stream.errors import BadInput, TracelakeError
from tracelake.stream.files import make_folder, validated

_FIXED_AT_A_FORK = ("model", "lora", "tiny", "red_team", "rl.method", "rl.critic.freeze_attention")


@dataclass
class Runner:
    lake: Lake
    progress: Progress
    outside_workers: bool = False
    """Whether `tracelake worker` processes play the RL episodes."""
    ranks: Ranks = ALONE

    def __post_init__(self) -> None:
        self.lake = Lake(self.lake.home, remembering=True)
        catch_up(self.lake)

    @staticmethod
    def new_id(config: ExperimentConfig) -> str:
        return f"{config.name}-{secrets.token_hex(4)}"

    def start(self, run_id: str, config: ExperimentConfig) -> None:
        with self._opened(config, History(run_id)) as (run, stages):
            # A model that cannot be loaded is bad input, and should leave no run behind.
            named = None if config.model == FROM_SCRATCH else stages.named_policy()
            with self._sole_learner(run_id):
                self._begin(run, None)
                if named:
                    run.publish_start(*named)
                    del named
                stages.run_all()

    def resume(self, run_id: str) -> None:
        self._history(run_id)
        with self._sole_learner(run_id):
            catch_up(self.lake)
            history, config = self._history(run_id)
            if history.completed:
                return
            with self._opened(config, history) as (run, stages):
                run.record(RunResumed(attempt=history.attempts + 1, platform=_platform()))
                run.router.recover()
                abandon(self.lake, run_id, is_gone=lambda worker: worker is None)
                stages.run_all()

    def fork_config(self, origin: Fork, overrides: Sequence[str]) -> ExperimentConfig:
        history, before = self._history(origin.run_id)
        if origin.step not in history.versions:
            raise BadInput(
                f"run {origin.run_id} has no step {origin.step}; its steps are 0 to {len(history.versions) - 1}"
            )
        config = overridden(before.model_dump(mode="json"), overrides, f"run {origin.run_id}")
        for key in _FIXED_AT_A_FORK:
            if attrgetter(key)(config) != attrgetter(key)(before):
                way_out = (
                    f"`run --set model={origin.run_id}:{origin.step}` starts a run of another kind from its weights"
                )
                raise BadInput(f"--set: {key} cannot change at a fork; {way_out}")
        plan(config)
        return config

    def fork(self, run_id: str, config: ExperimentConfig, origin: Fork) -> None:
        """A new run that goes on from an earlier step of another, which stays as it is."""
        history = History(run_id)
        history.inherit(History.read(self.lake, origin.run_id), origin.step)
        with self._opened(config, history) as (run, stages):
            run.store.folder(history.versions[origin.step].policy)
            run.store.check_training_state(history.versions[origin.step])
            with self._sole_learner(run_id):
                self._begin(run, origin)
                stages.run_all()

    def _history(self, run_id: str) -> tuple[History, ExperimentConfig]:
        history = History.read(self.lake, run_id)
        if history.started is None and not history.versions:
            raise BadInput(f'no run is named {run_id!r}; `tracelake sql "SELECT run_id, status FROM runs"` lists them')
        if history.started is None or not history.is_whole:
            raise TracelakeError(f"the record of run {run_id} is not whole; `tracelake audit` says what is wrong")
        return history, validated(ExperimentConfig, history.started.config, f"run {run_id}")

    def _begin(self, run: Run, fork: Fork | None) -> None:
        run.record(RunStarted(config=run.config.model_dump(mode="json"), platform=_platform(), fork=fork))
        run.announce(f"run {run.id}")

    @contextmanager
    def _opened(self, config: ExperimentConfig, history: History) -> Iterator[tuple[Run, Stages]]:
        tune_process(config.threads)
        run = Run(self.lake, config, history, self.progress, self.ranks)
        with run.cleanup:
            yield run, Stages(run, outside_workers=self.outside_workers)

    @contextmanager
    def _sole_learner(self, run_id: str) -> Iterator[None]:
        """The kernel frees the lock when its holder dies, however it dies."""
        folder = self.lake.home.path / "runs" / run_id
        make_folder(folder)
        with (folder / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise TracelakeError(f"run {run_id} is still held by another process") from None
            yield


def _platform() -> dict[str, str]:
    libraries = {name: version(name) for name in ("tracelake", "torch", "transformers", "tokenizers", "peft")}
    return libraries | {
        "python": platform.python_version(),
        "processor": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "threads": str(torch.get_num_threads()),
        "ranks": os.environ.get("WORLD_SIZE", "1"),
    }
