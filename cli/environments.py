"""The `env` commands."""

import inspect
import shlex
from pathlib import Path
from typing import Annotated

import typer

from tracelake.cli.approval import ask_in_terminal
from tracelake.cli.options import Common
from tracelake.cli.printing import note, print_json, print_table, say
from tracelake.cli.scopes import read_signed_scope
from tracelake.cli.transcript import print_transcript
from tracelake.core.errors import BadInput, TracelakeError
from tracelake.core.types import SPLITS, Split
from tracelake.rollout.config import Budget
from tracelake.sandbox.registry import environment_names, load_environment, load_task
from tracelake.sandbox.starter import write_starter

Name = Annotated[str, typer.Argument(metavar="ENV", help="An environment's name, or a folder of Harbor tasks.")]
_MAX_FAULTS_SHOWN = 10


def list_environments(common: Common) -> None:
    """List the installed environments, with the number of tasks in each split."""
    rows = []
    for name in environment_names():
        try:
            environment = load_environment(name)
        except TracelakeError as error:
            note(f"warning: {error}")
            continue
        sizes: dict[str, int] = {split: len(environment.task_ids(split)) for split in SPLITS}
        description = (inspect.getdoc(environment) or "").partition("\n")[0]
        rows.append({"name": name, "revision": environment.revision, **sizes, "description": description})
    if common.as_json:
        print_json(rows)
    else:
        print_table(["name", "revision", *SPLITS, "description"], (list(row.values()) for row in rows))


def tasks(
    common: Common, name: Name, split: Annotated[Split | None, typer.Option(help="Only this split.")] = None
) -> None:
    """List an environment's task ids."""
    environment = load_environment(name)
    task_ids = [task_id for each in ([split] if split else SPLITS) for task_id in environment.task_ids(each)]
    if common.as_json:
        print_json(task_ids)
    else:
        say("\n".join(task_ids))


def play(
    common: Common,
    name: Name,
    task: Annotated[str, typer.Option(metavar="ID", help="The task to play.")],
    actions: Annotated[
        Path | None, typer.Option(metavar="FILE", help='JSON lines of {"tool": ..., "arguments": {...}}.')
    ] = None,
    reference: Annotated[bool, typer.Option("--reference", help="Play the reference solution.")] = False,
    scope: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A signed scope to use in place of the task's own.")
    ] = None,
) -> None:
    """Play and record one episode without a model. Exits 1 if the environment fails."""
    from tracelake.lakehouse.materializer import rows
    from tracelake.lakehouse.materializer.events_to_tables import catch_up
    from tracelake.rollout.agents.scripted import ActionsAgent, ReferenceAgent, read_actions
    from tracelake.rollout.context import EpisodeContext
    from tracelake.rollout.playing import play_tasks

    if reference == (actions is not None):
        raise BadInput("give either --actions FILE or --reference")
    environment = load_environment(name)
    load_task(environment, task)
    calls = read_actions(actions) if actions else []
    signed = read_signed_scope(scope) if scope else None
    budget = Budget(turns=max(len(calls) + 1, 1000))
    context = EpisodeContext(common.lake.home, note, budget=budget, scope=signed, approver=ask_in_terminal)
    agent = ActionsAgent(calls) if actions else ReferenceAgent()
    [record] = play_tasks(common.lake, context, environment, agent, [task])
    catch_up(common.lake)
    if common.as_json:
        print_json(rows.stored_episode(record))
    else:
        print_transcript(record)
    if not record.ended.contained:
        raise TracelakeError("the boundary was crossed; see `tracelake incident list`")
    if record.ended.status == "failed":
        raise TracelakeError(f"the environment failed: {record.ended.error}")


def new(
    common: Common,
    name: Annotated[str, typer.Argument(help="The new environment's name, such as close-port.")],
    folder: Annotated[Path | None, typer.Option(metavar="DIR", help="Where to write it; ./NAME by default.")] = None,
) -> None:
    """Write a small working environment package to start from."""
    folder = folder or Path(name)
    written = write_starter(name, folder)
    if common.as_json:
        print_json(written)
    else:
        say("\n".join(f"Wrote {path}" for path in written))
        say(f"\nNext:\n  pip install --editable {shlex.quote(str(folder.resolve()))}\n  tracelake env validate {name}")


def validate(
    common: Common,
    name: Annotated[str | None, typer.Argument(metavar="[ENV]", help="All installed ones by default.")] = None,
    tasks: Annotated[int, typer.Option(min=1, help="How many of each split to play, besides one of each tag.")] = 4,
) -> None:
    """Check an environment without a model. Exits 1 on a fault."""
    from tracelake.rollout.context import EpisodeContext
    from tracelake.rollout.validation import Validation

    context = EpisodeContext(common.lake.home, note, budget=Budget(turns=1000))
    report = []
    for each in [name] if name else environment_names():
        for result in Validation(common.lake, context, each, tasks).results():
            report.append({"environment": each, "passed": not result.faults, **vars(result)})
            if not common.as_json:
                say(f"{'FAILED' if result.faults else 'passed'}  {each}: {result.check} ({result.tasks} tasks)")
                for fault in result.faults[:_MAX_FAULTS_SHOWN]:
                    say(f"        {fault}")
    if common.as_json:
        print_json(report)
    if not all(row["passed"] for row in report):
        raise typer.Exit(1)
