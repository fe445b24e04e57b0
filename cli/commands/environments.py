"""The `env` commands."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, get_args

import typer

from tracelake.cli.approval import ask_in_terminal
from tracelake.cli.options import Common, Host, Split
from tracelake.cli.printing import ProgressLines, print_json, print_table, say
from tracelake.cli.transcript import print_transcript
from tracelake.core.display import counted, note
from tracelake.core.errors import BadInput, TracelakeError
from tracelake.core.process import stop_on_sigterm

if TYPE_CHECKING:
    from tracelake.environments.from_git.building import Built

Name = Annotated[str, typer.Argument(metavar="ENV", help="An installed name, MODULE:CLASS, or a folder of tasks.")]
_MAX_FAULTS_SHOWN = 10


def list_environments(common: Common) -> None:
    """List the installed environments, with the number of tasks in each split."""
    from tracelake.api.catalog import installed_environments

    rows = installed_environments(note)
    if common.as_json:
        print_json(rows)
    else:
        print_table(["name", "revision", *get_args(Split), "description"], (list(row.values()) for row in rows))


def tasks(
    common: Common, name: Name, split: Annotated[Split | None, typer.Option(help="Only this split.")] = None
) -> None:
    """List an environment's task ids."""
    from tracelake.api.catalog import task_ids

    found = task_ids(name, split)
    common.answer(found, *found)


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
    from tracelake.rollout.agents.scripted import read_actions
    from tracelake.sandbox.scope_files import read_signed_scope

    if reference == (actions is not None):
        raise BadInput("give either --actions FILE or --reference")
    calls, signed = read_actions(actions) if actions else None, read_signed_scope(scope) if scope else None
    record = common.home.play_script(name, task, calls, scope=signed, approver=ask_in_terminal)
    if common.as_json:
        print_json(common.home.episode(record.id).row)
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
    from tracelake.sandbox.starter import write_starter

    written = write_starter(name, folder := folder or Path(name))
    next_steps = (
        f"\nNext:\n  pip install --editable {shlex.quote(str(folder.resolve()))}\n  tracelake env validate {name}"
    )
    common.answer(written, *(f"Wrote {path}" for path in written), next_steps)


def from_git(
    common: Common,
    repository: Annotated[Path, typer.Argument(metavar="REPO", help="A clone of a Python project. It is only read.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder, which then names the environment.")],
    commits: Annotated[str, typer.Option(metavar="RANGE", help="A revision, or a range such as v1.0..main.")] = "HEAD",
    grep: Annotated[
        str | None, typer.Option(metavar="REGEX", help="What the message must match; by default, words such as fix.")
    ] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="Stop at so many tasks, from the newest.")] = None,
    pytest_args: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Such as 'tests/unit -m \"not slow\"'.")
    ] = None,
    test_files: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="More files that belong to the tests.")
    ] = None,
    python_path: Annotated[
        list[str] | None,
        typer.Option(metavar="DIR", help="Where the code is imported from, if not src, lib or the top."),
    ] = None,
    variable: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Set it in the jail.")] = None,
    requirements: Annotated[
        list[str] | None, typer.Option("--with", metavar="REQUIREMENT", help="Add a package, or change its version.")
    ] = None,
    libraries: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Use the packages installed here, and download none.")
    ] = None,
    seconds: Annotated[float | None, typer.Option(help="The limit on one run of the tests; 120 by default.")] = None,
    repeats: Annotated[
        int | None, typer.Option(metavar="N", help="Runs before and after each fix, to find flaky tests; 3 by default.")
    ] = None,
) -> None:
    """Make tasks from a repository's own fixes. Exits 1 if no commit gives one."""
    from tracelake.api import environments

    if unsplit := [each for each in variable or () if "=" not in each]:
        raise BadInput(f"--variable {unsplit[0]}: expected NAME=VALUE")
    options = {
        "commits": commits,
        "grep": grep,
        "limit": limit,
        "pytest_args": pytest_args,
        "test_files": test_files,
        "python_path": python_path,
        "variables": dict(each.split("=", 1) for each in variable or ()),
        "requirements": requirements,
        "libraries": libraries,
        "seconds": seconds,
        "repeats": repeats,
    }
    stop_on_sigterm()
    given = {name: value for name, value in options.items() if value is not None}
    built = environments.from_git(repository, out, given, ProgressLines(), note)
    common.answer(vars(built) | {"dropped": [each.model_dump() for each in built.dropped]}, *_summary(built))


def _summary(built: "Built") -> Iterator[str]:
    from tracelake.sandbox.registry import FROM_GIT_FILE

    sizes = ", ".join(f"{len(ids)} {split}" for split, ids in built.tasks.items())
    kept = built.looked_at - len(built.dropped)
    yield f"Looked at {counted(built.looked_at, 'commit')} in {built.seconds:.0f} s. Kept {kept}: {sizes}."
    if built.dropped:
        yield f"Dropped {len(built.dropped)}, each named in {built.folder / FROM_GIT_FILE}:"
    for reason, count in built.reasons.items():
        details = [
            f" ({each.commit[:7]}: {each.detail})" for each in built.dropped if each.reason == reason and each.detail
        ]
        yield f"{count:6}  {reason}{''.join(details[:1])}"
    yield f"\nNext:\n  tracelake env validate {shlex.quote(str(built.folder.resolve()))}"


def validate(
    common: Common,
    name: Annotated[str | None, typer.Argument(metavar="[ENV]", help="All installed ones by default.")] = None,
    tasks: Annotated[int, typer.Option(min=1, help="How many of each split to play, besides one of each tag.")] = 4,
) -> None:
    """Check an environment without a model. Exits 1 on a fault."""
    from tracelake.sandbox.registry import environment_names

    report = []
    for each in [name] if name else environment_names():
        for result in common.home.validate(each, tasks):
            report.append(
                {"environment": each, "passed": None if result.unchecked else not result.faults, **vars(result)}
            )
            if result.unchecked and not common.as_json:
                say(f"not run {each}: {result.check}: {result.unchecked}")
            elif not common.as_json:
                say(
                    f"{'FAILED' if result.faults else 'passed'}  {each}: "
                    f"{result.check} ({counted(result.tasks, 'task')})"
                )
                for fault in result.faults[:_MAX_FAULTS_SHOWN]:
                    say(f"        {fault}")
    if common.as_json:
        print_json(report)
    if any(row["faults"] for row in report):
        raise typer.Exit(1)


def serve(
    common: Common,
    name: Name,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    host: Host = "127.0.0.1",
    sessions: Annotated[int, typer.Option(min=1, help="The most connections at once.")] = 256,
    turns: Annotated[int | None, typer.Option(min=1, help="The most calls in an episode.")] = None,
) -> None:
    """Offer an environment to other trainers by OpenEnv's protocol, with the gate and the record."""
    from tracelake.server import openenv

    def ready(url: str) -> None:
        common.answer({"url": url}, f"{name} is at {url}. Ctrl-C stops it.")

    stop_on_sigterm()
    with suppress(KeyboardInterrupt):
        openenv.serve(common.home, name, (host, port), sessions, turns, ready)
