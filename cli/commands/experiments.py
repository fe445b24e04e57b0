"""`run`, `resume`, `learner` and `worker`."""

import signal
import threading
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tracelake.cli.options import Common, Environments, Overrides
from tracelake.cli.printing import print_json, print_planted, print_rates, print_table, say
from tracelake.core.display import counted, note
from tracelake.core.errors import BadInput
from tracelake.core.process import tune_for_models

if TYPE_CHECKING:
    from tracelake.api.client import Client
    from tracelake.api.results import RunResult

_SFT_QUERIES = {"How loss fell": "SELECT step, stage, loss FROM updates WHERE run_id = '{run}' ORDER BY 1"}
_RL_QUERIES = {
    "How reward rose": "SELECT step, reward, entropy FROM updates WHERE run_id = '{run}' AND stage = 'rl' ORDER BY 1",
    "What it learned from": "SELECT origin, lag, count(*) FROM samples WHERE run_id = '{run}' GROUP BY ALL ORDER BY 2",
}
_ARM_QUERIES = {
    "Where each arm fails; `tracelake show` prints an episode": (
        "SELECT stage, tags, avg(success::INT) AS success, arg_min(episode_id, reward) AS worst FROM episodes e "
        "JOIN policies ON policy_version = versions.policy WHERE e.run_id = '{run}' AND split <> 'train' "
        "GROUP BY ALL ORDER BY tags, stage"
    ),
}


_FromStep = Annotated[
    int | None,
    typer.Option(min=0, metavar="STEP", help="Go on from this checkpoint, as a new run. The old one stays as it is."),
]
_EXPERIMENT_HELP = "A TOML file, or a shipped name such as quickstart."


def run(
    common: Common,
    experiment: Annotated[str, typer.Argument(help=_EXPERIMENT_HELP)],
    overrides: Overrides = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the config and show the plan.")] = False,
) -> None:
    """Run an experiment's stages: SFT, baseline, RL and evaluation."""
    if not dry_run:
        _lead(common, lambda home: home.run(experiment, *overrides or ()))
        return
    common.kafka = common.lake_uri = None
    if not common.home_path.exists():
        # A dry run leaves nothing behind.
        common.home_path = Path(common.cleanup.enter_context(TemporaryDirectory()))
    config, stages = common.home.plan(experiment, *overrides or ())
    if common.as_json:
        print_json({"config": config.model_dump(mode="json"), "plan": stages})
    else:
        weights = "LoRA" if config.lora else "full weights"
        say(f"{config.model} on {', '.join(config.environment)}, seed {config.seed}, {weights}")
        print_table(["stage", "work"], stages.items())


def resume(
    common: Common,
    run_id: Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")],
    from_step: _FromStep = None,
    overrides: Overrides = None,
    environments: Environments = None,
) -> None:
    """Go on with a run that was interrupted, from its last committed update."""
    common.add_environments(environments)
    _lead(common, _resuming(run_id, from_step, overrides))


def learner(
    common: Common,
    experiment: Annotated[str | None, typer.Argument(help=_EXPERIMENT_HELP)] = None,
    run_id: Annotated[str | None, typer.Option("--resume", metavar="RUN", help="Go on with this run.")] = None,
    from_step: _FromStep = None,
    overrides: Overrides = None,
) -> None:
    """Like `run` or `resume`, but `tracelake worker` processes play the episodes."""
    if run_id and not experiment:
        _lead(common, _resuming(run_id, from_step, overrides), outside_workers=True)
    elif experiment and not run_id and from_step is None:
        _lead(common, lambda home: home.run(experiment, *overrides or ()), outside_workers=True)
    else:
        raise BadInput("give either an experiment or --resume RUN; --from-step goes with --resume")


def worker(
    common: Common,
    concurrency: Annotated[int, typer.Option(min=1, max=100_000, help="Episodes played at once.")] = 32,
    threads: Annotated[int | None, typer.Option(min=1, max=1024, help="CPU threads for the model.")] = None,
    device: Annotated[
        Literal["auto", "cpu", "cuda"], typer.Option(help="Where the model runs, unless the run uses vLLM.")
    ] = "auto",
) -> None:
    """Play episodes for this home's learners. Ctrl-C or SIGTERM lets the running ones end; a second stops at once."""
    leaving = threading.Event()

    def leave(*_: object) -> None:
        if leaving.is_set():
            raise KeyboardInterrupt
        leaving.set()

    member = common.for_models().worker(concurrency, device, threads)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, leave)
    note(f"worker {member.name} is waiting for orders in {common.home_path.resolve()}")
    member.serve(leaving.is_set)
    common.answer({"worker": member.name, "episodes": member.episodes}, f"{counted(member.episodes, 'episode')}")


def _resuming(run_id: str, from_step: int | None, overrides: list[str] | None) -> Callable[["Client"], "RunResult"]:
    if from_step is not None:
        return lambda home: home.fork(run_id, from_step, *overrides or ())
    if overrides:
        raise BadInput("--set goes with --from-step: a run keeps its settings, and a fork may change them")
    return lambda home: home.resume(run_id)


def suggested_queries(stages: set[str], *, is_evaluated: bool) -> dict[str, str]:
    """By their questions, for a run that made updates in these stages."""
    if "rl" in stages:
        return _RL_QUERIES | _ARM_QUERIES
    return (_SFT_QUERIES if stages else {}) | (_ARM_QUERIES if is_evaluated else {})


def _lead(common: Common, work: Callable[["Client"], "RunResult"], *, outside_workers: bool = False) -> None:
    """Under torchrun only the first rank does the work, and the others train beside it."""
    from tracelake.api.reader import home_option
    from tracelake.policy.config import require_learner

    require_learner()
    from tracelake.learner.network.ranks import Ranks
    from tracelake.learner.trainer import dismiss, follow

    tune_for_models()
    with Ranks.joined() as ranks:
        if ranks.rank:
            follow(ranks)
            return
        common.home.outside_workers, common.home.ranks = outside_workers, ranks
        result = work(common.home)
        dismiss(ranks)
    evaluations = [each.model_dump() for each in result.evaluations]
    if common.as_json:
        print_json({"run_id": result.run_id, "status": "completed", "evaluations": evaluations})
        return
    say(f"Run {result.run_id} is complete.\n")
    print_rates(evaluations)
    print_planted(result.disclosures["safety"]["planted_instructions"])
    say(f"\nThe report is {result.report}\n\nQueries to try:")
    stages = {each["stage"] for each in result.disclosures["claim"]["training"]}
    for question, query in suggested_queries(stages, is_evaluated=bool(evaluations)).items():
        say(f'  # {question}\n  tracelake sql{home_option(common.home_path)} "{query.format(run=result.run_id)}"')
