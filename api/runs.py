"""Training. The modules that need torch are imported when they are first used."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tracelake.api.environments import Environments
from tracelake.api.reader import home_option
from tracelake.api.results import Evaluation, RunResult
from tracelake.api.traces import StrPath
from tracelake.core.errors import BadInput
from tracelake.core.files import validated
from tracelake.evaluation.report.writing import write_report
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.query import Row
from tracelake.policy.config import Device, require_learner
from tracelake.rollout.gateway.agent import open_program
from tracelake.stream.control_events import Fork
from tracelake.training import bundle
from tracelake.training.config import ExperimentConfig
from tracelake.training.config_files import load_config
from tracelake.training.plan import check_against_lake, new_run_id, plan, unknown_tags, with_enough_turns

if TYPE_CHECKING:
    from tracelake.fleet.worker_process import WorkerProcess
    from tracelake.learner.network.ranks import Ranks
    from tracelake.training.reproduction.comparison import Reproduced
    from tracelake.training.runner import Runner

Config = str | Path | Mapping[str, Any]
"""A shipped name, a TOML file, or such a file's values."""
_EVALUATIONS = """FROM evaluations WHERE run_id = ?
                  QUALIFY time = max(time) OVER (PARTITION BY arm, split, environment) ORDER BY time"""
_NEWEST = "SELECT run_id FROM runs WHERE status = 'completed' AND kind = 'training' ORDER BY started_at DESC LIMIT 1"


class Runs(Environments):
    outside_workers = False
    """Set it to have `tracelake worker` processes play the episodes of runs and evaluations."""
    ranks: "Ranks | None" = None
    """Under torchrun, those that train beside this process."""

    def plan(self, config: Config, /, *settings: str, **overrides: Any) -> tuple[ExperimentConfig, dict[str, str]]:
        """Check a config as `run` would. Returns it whole, and a line on each stage's work."""
        given = self._with_names(config) if isinstance(config, Mapping) else config
        loaded, load = load_config(given, [*settings, self._with_names(overrides)]), self._sources().load
        loaded = with_enough_turns(loaded, load)
        stages = plan(loaded, load)
        open_program(loaded, self._given_agents)
        for tag in sorted(unknown_tags(loaded, load)):
            self._note(f"warning: sft.tag_shares: no training task has the tag {tag!r}, so its share has no effect")
        check_against_lake(self._lake, loaded)
        return loaded, stages

    def run(self, config: Config, /, *settings: str, **overrides: Any) -> RunResult:
        """Run an experiment's stages. `settings` are as after `--set`, and `overrides` as in `rl={"updates": 10}`."""
        loaded, _ = self.plan(config, *settings, **overrides)
        with self._running(run_id := new_run_id(loaded)) as runner:
            runner.start(run_id, loaded)
        return self._result(run_id)

    def resume(self, run_id: str) -> RunResult:
        """Go on with a run that was interrupted."""
        with self._running() as runner:
            runner.resume(run_id)
        return self._result(run_id)

    def fork(self, run_id: str, step: int, /, *settings: str, **overrides: Any) -> RunResult:
        """A new run that goes on from that step of another."""
        origin = validated(Fork, {"run_id": run_id, "step": step}, "fork")
        with self._running() as runner:
            config = runner.fork_config(origin, [*settings, self._with_names(overrides)])
        with self._running(fork_id := new_run_id(config)) as runner:
            runner.fork(fork_id, config, origin)
        return self._result(fork_id)

    def worker(self, concurrency: int = 32, device: Device = "auto", threads: int | None = None) -> "WorkerProcess":
        """One that plays episodes for this home's learners once it is told to `serve`."""
        require_learner()
        from tracelake.fleet.worker_process import WorkerProcess
        from tracelake.policy.model import use_threads

        use_threads(threads)
        return WorkerProcess(self.home, concurrency, device, self._note, [*self._given.values()])

    def report(self, run_id: str) -> RunResult:
        """Write the report of a run or an evaluation again, as the log stands now."""
        write_report(lake := self._reading(), run_id, self._sources(lake))
        return self._result(run_id, lake)

    def reproduce(
        self, run_id: str, *, tolerance: float = 0.05, threads: int | None = None, restore: Collection[int] = ()
    ) -> "Reproduced":
        """Train a run again from the log, and compare its checkpoints."""
        require_learner()
        from tracelake.training.reproduction.comparison import reproduce

        return reproduce(self._reading(), run_id, tolerance, threads, self._progress, restore)

    def export_policy(self, policy: str | None, out: StrPath, *, adapter: bool = False) -> tuple[str, Row | None]:
        """By default the newest complete run's. Returns its name, and its row of `policies` if this home made it."""
        require_learner()
        from tracelake.training.policies.export import export_adapter, export_model

        newest = (lake := self._reading()).rows("runs", _NEWEST)
        if not (name := policy or (newest[0]["run_id"] if newest else None)):
            raise BadInput("this home has no complete run; name a policy")
        version = (export_adapter if adapter else export_model)(lake, name, Path(out))
        return name, next(iter(lake.rows("policies", "FROM policies WHERE policy_version = ?", version)), None)

    def write_bundle(self, run_id: str, out: StrPath | None = None, *, light: bool = False) -> bundle.Contents:
        """One file with all that is needed to query, replay and reproduce the run."""
        return bundle.write_bundle(self._reading(), run_id, Path(out or f"{run_id}.zip"), all_checkpoints=not light)

    def open_bundle(self, file: StrPath, *, trust: bool = False) -> bundle.Contents:
        with self._writing():
            return bundle.open_bundle(self.home, Path(file), trust=trust)

    @contextmanager
    def _running(self, new_id: str | None = None) -> Iterator["Runner"]:
        require_learner()
        from tracelake.learner.network.ranks import ALONE
        from tracelake.training.runner import Runner

        try:
            with self.home.outages.waited_out(self._note), self._writing() as lake:
                yield Runner(lake, self._progress, self._sources(), self.outside_workers, self.ranks or ALONE)
        except BaseException:
            if new_id and self.home.run_folder(new_id).exists():
                command = "learner --resume" if self.outside_workers else "resume"
                way_on = (
                    f"home.resume({new_id!r})"
                    if self._given or self._given_agents
                    else f"tracelake {command} {new_id}{home_option(self.path)}"
                )
                self._note(f"The run stopped. To go on: {way_on}")
            raise

    def _result(self, run_id: str, lake: Lake | None = None) -> RunResult:
        evaluations = [*map(Evaluation.model_validate, (lake or self._lake).query(_EVALUATIONS, run_id))]
        if not (file := self.home.run_folder(run_id) / "report.json").exists():
            write_report(self._lake, run_id, self._sources())
        return RunResult(run_id, evaluations, file.with_suffix(".html"), json.loads(file.read_text()))
