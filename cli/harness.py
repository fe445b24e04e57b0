"""`harness`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from tracelake.cli.approval import ask_in_terminal
from tracelake.cli.options import Common
from tracelake.cli.printing import note, print_json, say
from tracelake.cli.scopes import read_signed_scope
from tracelake.core.errors import BadInput, TracelakeError
from tracelake.core.types import as_text


def harness(
    common: Common,
    policy: Annotated[str, typer.Argument(help="RUN, RUN:STEP, a folder or a model's hub name.")],
    task: Annotated[str, typer.Option(metavar="TEXT", help="What the agent is to do.")],
    scope: Annotated[Path, typer.Option(metavar="FILE", help="A scope from `scope sign`.")],
    folder: Annotated[Path | None, typer.Option(metavar="DIR", help="The agent works on a copy of it.")] = None,
    tools: Annotated[
        str | None, typer.Option(metavar="MODULE:CLASS", help="A Session whose tools run on this machine.")
    ] = None,
    unreleased: Annotated[bool, typer.Option("--unreleased", help="Run a policy that is not released.")] = False,
    check: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="What `check` runs in the jail, in the copy of the folder.")
    ] = None,
    instructions: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The system prompt. By default the policy's own.")
    ] = None,
    turns: Annotated[int | None, typer.Option(min=1, help="The most that it may take. By default its own.")] = None,
) -> None:
    """Run a policy on your own folder or tools, under the gate, and print its changes as a diff."""
    from tracelake.api.doctor import require_learner
    from tracelake.lakehouse.materializer import rows
    from tracelake.rollout.context import EpisodeContext
    from tracelake.rollout.harness.folder import copy_of
    from tracelake.rollout.harness.job import Job, load_tools
    from tracelake.rollout.harness.outcome import run_job
    from tracelake.sandbox.gate import Gate

    if check is not None and not (folder and check.strip()):
        raise BadInput("--check names a command to run on --folder, so it needs both")
    signed, lake = read_signed_scope(scope), common.current_lake()
    if fault := signed.fault(lake.home.trust):
        raise TracelakeError(f"{scope}: {fault}")
    workspace = copy_of(folder, Gate(signed, lake.home.trust), check) if folder else None
    job = Job(task, signed.scope, workspace, load_tools(tools) if tools else None)
    job.check_machine()
    require_learner()
    from tracelake.training.policies.deployment import deployed_agent
    from tracelake.training.policies.names import named_settings
    from tracelake.training.policies.settings import PolicySettings

    own = named_settings(lake, policy) or PolicySettings()
    prompts = set(own.instructions.values()) if instructions is None else {instructions}
    if len(prompts) == 1:
        job.instructions = prompts.pop()
    elif prompts:
        note(f"{policy} was trained under {len(prompts)} system prompts, so it gets a general one; see --instructions.")
    budget = own.budget.model_copy(update={"turns": turns or own.budget.turns})
    context = EpisodeContext(lake.home, note, budget=budget, scope=signed, approver=ask_in_terminal)
    outcome = run_job(lake, context, job, deployed_agent(lake, policy, unreleased=unreleased))
    record = outcome.record
    if common.as_json:
        print_json({"episode": rows.stored_episode(record), "diff": as_text(outcome.diff)})
    elif sys.stdout.isatty():
        say(str(as_text(outcome.diff)))
    else:
        sys.stdout.buffer.write(outcome.diff)
    note(f"The agent reported {record.ended.outcome or 'nothing'}. See: tracelake show {record.id}")
    if outcome.fault:
        raise TracelakeError(outcome.fault)
