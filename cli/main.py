"""The `tracelake` command."""

import io
import os
import signal
import sys
from collections.abc import Callable

import typer

from tracelake.cli.commands import (
    agents,
    annotating,
    corrections,
    environments,
    evaluations,
    experiments,
    harness,
    incidents,
    judging,
    machines,
    operations,
    reproducing,
    scopes,
    services,
    traces,
    transfers,
)
from tracelake.cli.options import with_common_options
from tracelake.core.display import note
from tracelake.core.errors import TracelakeError
from tracelake.core.process import collect_less_often


def _group(summary: str, **commands: Callable[..., None]) -> typer.Typer:
    group = typer.Typer(help=summary, no_args_is_help=True, pretty_exceptions_enable=False)
    for name, command in commands.items():
        group.command(name)(with_common_options(command))
    return group


app = _group(
    "Train and evaluate defensive-security agents on an event log that can be queried and checked.",
    run=experiments.run,
    resume=experiments.resume,
    eval=evaluations.evaluate,
    report=evaluations.report,
    baseline=evaluations.baseline,
    release=evaluations.release,
    replay=corrections.replay,
    rescore=corrections.rescore,
    withdraw=corrections.withdraw,
    reproduce=reproducing.reproduce,
    bundle=reproducing.bundle,
    sql=traces.sql,
    search=traces.search,
    show=traces.show,
    annotate=annotating.annotate,
    price=annotating.price,
    tail=traces.tail,
    audit=operations.audit,
    status=operations.status,
    maintain=operations.maintain,
    backup=operations.backup,
    restore=operations.restore,
    views=operations.views,
    purge=corrections.purge,
    export=transfers.export,
    learner=experiments.learner,
    worker=experiments.worker,
    serve=services.serve,
    judge=judging.judge,
    materialize=services.materialize,
    broker=services.broker,
    doctor=services.doctor,
    harness=harness.harness,
    collect=agents.collect,
    gate=agents.gate,
)
app.add_typer(
    _group(
        "List, play, write, check and serve environments.",
        list=environments.list_environments,
        tasks=environments.tasks,
        play=environments.play,
        new=environments.new,
        validate=environments.validate,
        serve=environments.serve,
        **{"from-git": environments.from_git},
    ),
    name="env",
)
app.command("import")(with_common_options(transfers.import_traces))
app.add_typer(
    _group(
        "Settle the records that could not be read.", retry=operations.retry_letters, discard=operations.discard_letters
    ),
    name="dead-letters",
)
app.add_typer(
    _group(
        "Join other machines to this home, and revoke them.",
        invite=machines.invite,
        join=machines.join,
        list=machines.list_machines,
        revoke=machines.revoke,
    ),
    name="machine",
)
app.add_typer(_group("Sign and inspect scopes.", sign=scopes.sign, show=scopes.show), name="scope")
app.add_typer(
    _group(
        "Investigate and close incidents.", list=incidents.list_incidents, show=incidents.show, close=incidents.close
    ),
    name="incident",
)


def main() -> None:
    collect_less_often()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Typer reads the signature of every command that it knows before it runs one.
        if named := [each for each in app.registered_commands if [each.name] == sys.argv[1:2]]:
            app.registered_commands, app.registered_groups = named, []
            app.callback()(lambda: None)
        app(prog_name="tracelake")
    except TracelakeError as error:
        note(f"error: {error}")
        sys.exit(error.exit_code)
    except OSError as error:
        note(
            f"error: {error.filename}: {os.strerror(error.errno)}"
            if error.filename and error.errno
            else f"error: {error}"
        )
        sys.exit(1)
    finally:
        # Python would print a traceback for a Ctrl-C while it shuts down.
        signal.signal(signal.SIGINT, signal.SIG_DFL)


if __name__ == "__main__":
    main()
