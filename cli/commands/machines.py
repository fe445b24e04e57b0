"""`machine invite`, `join`, `list` and `revoke`."""

import socket
from datetime import datetime
from typing import Annotated

import typer

from tracelake.cli.options import Common, Reason
from tracelake.cli.printing import print_json, print_table
from tracelake.core.display import counted
from tracelake.core.errors import BadInput, TracelakeError
from tracelake.core.process import stop_on_sigterm


def invite(
    common: Common,
    count: Annotated[int, typer.Option(min=1, help="How many machines may join.")] = 1,
    minutes: Annotated[float, typer.Option(min=0.001, max=1440, help="How long to wait for them.")] = 15,
    learner: Annotated[
        bool, typer.Option("--learner", help="Let them lead runs too, and so sign scopes, updates and releases.")
    ] = False,
) -> None:
    """Print the command that joins a machine to this home, and admit those that run it. Exits 1 if too few do."""
    stop_on_sigterm()
    admitted = common.for_tables().invite_machines(count, 60 * minutes, learner=learner)
    common.answer([each.model_dump() for each in admitted], "The invitation is closed.")
    if len(admitted) < count:
        raise TracelakeError(f"{len(admitted)} of {count} machines joined in time")


def join(
    common: Common,
    lake: Annotated[str, typer.Argument(metavar="LAKE", help="The home's s3:// URI.")],
    password: Annotated[str, typer.Argument(metavar="PASSWORD", help="From `machine invite`.")],
    name: Annotated[str | None, typer.Option(help="By default, the host's name.")] = None,
) -> None:
    """Make a key on this machine, and have it admitted as a worker of another machine's home."""
    from tracelake.fleet import joining

    if common.lake_uri:
        raise BadInput("--lake: a machine that joins uses the home's own")
    with joining.join(common.home_path, lake, password, name := name or socket.gethostname()) as home:
        if common.kafka:
            home.remember(home.locations.model_copy(update={"kafka": common.kafka}))
        home.require_role("worker", "playing episodes")
        home.log.ends()
        joined = {"name": name, "key": home.key.public, "home": home.identity.id}
        common.answer(joined, f"{name} has joined the home {home.identity.id}. `tracelake worker` puts it to work.")


def list_machines(common: Common) -> None:
    """List the machines that have joined."""
    found = common.for_tables().machines()
    if common.as_json:
        print_json(found)
    else:
        rows = ([each["name"], ", ".join(each["roles"]), each["revoked_since"], each["key"]] for each in found)
        print_table(["name", "roles", "revoked since", "key"], rows)


def revoke(
    common: Common,
    machine: Annotated[str, typer.Argument(metavar="MACHINE", help="Its name or its key.")],
    reason: Reason,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Such as 2030-01-31T14:00Z. By default, now.")
    ] = None,
) -> None:
    """Stop trusting a machine's key. What the log had from it before that time still counts."""
    done = common.for_tables().revoke_machine(machine, reason, None if since is None else _time(since))
    common.answer(
        vars(done),
        f"{done.name} is revoked since {done.since.isoformat(timespec='seconds')}.",
        f"{done.kept_episodes} of its episodes still count, and {done.withdrawn_episodes} are withdrawn.",
        f"{counted(len(done.tainted_policies), 'policy', 'policies')} learned from those, and cannot be released."
        if done.tainted_policies
        else "",
    )


def _time(text: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise BadInput(f"--since: {text!r} is not a time such as 2030-01-31T14:00Z") from None
