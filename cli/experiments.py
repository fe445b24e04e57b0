"""`run`, `resume`, `learner` and `worker`."""

import shlex
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tracelake.api.doctor import require_learner
from tracelake.cli.options import Common
from tracelake.cli.printing import ProgressLines, note, print_json, print_rates, print_table, say
from tracelake.core.errors import BadInput
from tracelake.policy.config import Device
from tracelake.stream.control_events import Fork

if TYPE_CHECKING:
    from tracelake.training.config import ExperimentConfig
    from tracelake.training.runner import Runner

_QUERIES = {
    "How reward rose": "SELECT step, reward, entropy FROM updates WHERE run_id = '{run}' AND stage = 'rl' ORDER BY 1",
    "What it learned from": "SELECT origin, lag, count(*) FROM samples WHERE run_id = '{run}' GROUP BY ALL ORDER BY 2",
    "Where each arm fails; `tracelake show` prints an episode": (
        "SELECT stage, tags, avg(success::INT) AS success, arg_min(episode_id, reward) AS worst FROM episodes e "
        "JOIN policies ON policy_version = versions.policy WHERE e.run_id = '{run}' AND split <> 'train' "
        "GROUP BY ALL ORDER BY tags, stage"
    ),
}


_Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, such as rl.updates=10.")
]
_FromStep = Annotated[
    int | None,
    typer.Option(min=0, metavar="STEP", help="Go on from this checkpoint, as a new run. The old one stays as it is."),
]
_EXPERIMENT_HELP = "A TOML file, or a shipped name such as quickstart."


def run(
    common: Common,
    experiment: Annotated[str, typer.Argument(help=_EXPERIMENT_HELP)],
    overrides: _Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the config and show the plan.")] = False,
) -> None:
    """Run an experiment's stages: SFT, baseline, RL and evaluation."""
    config, stages = _planned(experiment, overrides)
    if dry_run and (config.sft.where or config.rl.replay.where or config.rl.replay.runs):
        from tracelake.training.plan import check_against_lake

        check_against_lake(common.current_lake(), config)
    if dry_run and common.as_json:
        print_json({"config": config.model_dump(mode="json"), "plan": stages})
    elif dry_run:
        weights = "LoRA" if config.lora else "full weights"
        say(f"{config.model} on {', '.join(config.environment)}, seed {config.seed}, {weights}")
        print_table(["stage", "work"], stages.items())
    else:
        _lead(common, lambda runner: _start(common, runner, config), outside_workers=False)


def resume(
    common: Common,
    run_id: Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")],
    from_step: _FromStep = None,
    overrides: _Overrides = None,
) -> None:
    """Go on with a run that was interrupted, from its last committed update."""
    _lead(common, lambda runner: _resume(common, runner, run_id, from_step, overrides), outside_workers=False)


def learner(
    common: Common,
    experiment: Annotated[str | None, typer.Argument(help=_EXPERIMENT_HELP)] = None,
    run_id: Annotated[str | None, typer.Option("--resume", metavar="RUN", help="Go on with this run.")] = None,
    from_step: _FromStep = None,
    overrides: _Overrides = None,
) -> None:
    """Like `run` or `resume`, but `tracelake worker` processes play the RL episodes."""
    if run_id and not experiment:
        _lead(common, lambda runner: _resume(common, runner, run_id, from_step, overrides), outside_workers=True)
    elif experiment and not run_id and from_step is None:
        config, _ = _planned(experiment, overrides)
        _lead(common, lambda runner: _start(common, runner, config), outside_workers=True)
    else:
        raise BadInput("give either an experiment or --resume RUN; --from-step goes with --resume")


def worker(
    common: Common,
    concurrency: Annotated[int, typer.Option(min=1, max=100_000, help="Episodes played at once.")] = 32,
    threads: Annotated[int | None, typer.Option(min=1, max=1024, help="CPU threads for the model.")] = None,
    device: Annotated[Device, typer.Option(help="Where the model runs, unless the run uses vLLM.")] = "auto",
) -> None:
    """Play episodes for this home's learners. Ctrl-C or SIGTERM lets the running ones end; a second stops at once."""
    require_learner()
    from tracelake.fleet.worker_process import WorkerProcess
    from tracelake.policy.tuning import tune_process

    leaving = threading.Event()

    def leave(*_: object) -> None:
        if leaving.is_set():
            raise KeyboardInterrupt
        leaving.set()

    tune_process(threads)
    member = WorkerProcess(common.lake.home, concurrency, device, note)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, leave)
    note(f"worker {member.name} is waiting for orders in {common.lake.home.path}")
    member.serve(leaving.is_set)
    if common.as_json:
        print_json({"worker": member.name, "episodes": member.episodes})
    else:
        say(f"{member.episodes} episodes")


def _planned(experiment: str, overrides: list[str] | None) -> tuple["ExperimentConfig", dict[str, str]]:
    from tracelake.training.config_files import load_config
    from tracelake.training.plan import plan, unknown_tags

    config = load_config(experiment, overrides or ())
    stages = plan(config)
    for tag in sorted(unknown_tags(config)):
        note(f"warning: sft.tag_shares: no training task has the tag {tag!r}, so its share has no effect")
    return config, stages


def _lead(common: Common, work: Callable[["Runner"], str], *, outside_workers: bool) -> None:
    """Under torchrun only the first rank does the work, and the others train beside it."""
    require_learner()
    from tracelake.learner.network.ranks import Ranks
    from tracelake.learner.trainer import dismiss, follow
    from tracelake.training.runner import Runner

    with Ranks.joined() as ranks:
        if ranks.rank:
            follow(ranks)
            return
        run_id = work(Runner(common.lake, ProgressLines(), outside_workers, ranks))
        dismiss(ranks)
    _print_results(common, run_id)


def _start(common: Common, runner: "Runner", config: "ExperimentConfig") -> str:
    with _resume_hint(common, runner, run_id := runner.new_id(config)):
        runner.start(run_id, config)
    return run_id


def _resume(common: Common, runner: "Runner", run_id: str, from_step: int | None, overrides: list[str] | None) -> str:
    if from_step is None:
        if overrides:
            raise BadInput("--set goes with --from-step: a run keeps its settings, and a fork may change them")
        runner.resume(run_id)
        return run_id
    origin = Fork(run_id=run_id, step=from_step)
    config = runner.fork_config(origin, overrides or ())
    with _resume_hint(common, runner, fork_id := runner.new_id(config)):
        runner.fork(fork_id, config, origin)
    return fork_id


@contextmanager
def _resume_hint(common: Common, runner: "Runner", run_id: str) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if (common.home_path / "runs" / run_id).exists():
            command = "learner --resume" if runner.outside_workers else "resume"
            note(f"The run stopped. To go on: tracelake {command} {run_id}{_home_option(common)}")
        raise


def _print_results(common: Common, run_id: str) -> None:
    query = """SELECT * FROM evaluations WHERE run_id = ?
               QUALIFY time = max(time) OVER (PARTITION BY arm, split, environment) ORDER BY time"""
    results = common.lake.rows("evaluations", query, run_id)
    if common.as_json:
        print_json({"run_id": run_id, "status": "completed", "evaluations": results})
        return
    say(f"Run {run_id} is complete.\n")
    print_rates(results)
    say(f"\nThe report is {common.home_path / 'runs' / run_id / 'report.html'}")
    say("\nQueries to try:")
    for question, query in _QUERIES.items():
        say(f'  # {question}\n  tracelake sql{_home_option(common)} "{query.format(run=run_id)}"')


def _home_option(common: Common) -> str:
    return "" if common.home_path == Path(".tracelake") else f" --home {shlex.quote(str(common.home_path))}"
