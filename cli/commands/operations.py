"""`status`, `maintain`, `backup`, `restore`, `dead-letters`, `audit` and `views`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from tracelake.cli.options import Common, Reason
from tracelake.cli.printing import print_json, print_table, say
from tracelake.core.display import counted
from tracelake.core.errors import BadInput, LogGap, TracelakeError


def status(common: Common) -> None:
    """Show the tables' lag, sizes, dead letters and lost runs. Exits 1 if the log has lost unread records."""
    from tracelake.api.reader import home_option
    from tracelake.lakehouse.liveness import way_on

    found = common.reader.status()
    behind, taken, letters = found.lag, found.bytes, found.dead_letter_errors
    if common.as_json:
        counts = {"dead_letters": sum(letters.values()), "dead_letter_errors": letters}
        counts |= {"lost_runs": [run["run_id"] for run in found.lost_runs]}
        print_json(vars(behind) | {"lake": found.lake, "bytes": taken} | counts)
    else:
        log = f"the topic {behind.topic}" if behind.topic else "embedded"
        say(f"The log is {log}, and the tables are in {found.lake}")
        lag = f"{counted(behind.unread_records, 'record')} unread, {behind.underived_events:,} underived"
        say(f"{counted(behind.events, 'event')}; lag: {lag}\n")
        print_table(["part", "size"], ([name.replace("_", " "), decimal(size)] for name, size in taken.items()))
        say(
            f"\n{counted(sum(letters.values()), 'dead letter')}"
            + ("; see `tracelake dead-letters --help`" if letters else "")
        )
        for error, count in letters.items():
            say(f"  {count}: {error}")
        for run in found.lost_runs:
            command = (command := way_on(run)) and command + home_option(common.home_path)
            say(f"The run {run['run_id']} is lost: its process died." + (f" To go on: {command}" if command else ""))
    if behind.lost_records:
        cure = "`tracelake materialize --skip-gap` accepts the loss"
        raise LogGap(f"the log dropped {counted(behind.lost_records, 'record')} before the tables had them; {cure}")


def maintain(
    common: Common,
    everything: Annotated[
        bool, typer.Option("--all", help="Keep no old table version, and no log record that the tables have.")
    ] = False,
) -> None:
    """Compact and clean up now. This also happens by itself."""
    before, after = common.for_tables().maintain(everything=everything)
    if common.as_json:
        print_json({"bytes_before": before, "bytes": after})
    else:
        print_table(
            ["part", "before", "after"], ([name, decimal(before[name]), decimal(after[name])] for name in after)
        )


def backup(common: Common, out: Annotated[Path, typer.Option(metavar="FILE", help="A new zip file.")]) -> None:
    """Write the home's events, blobs, checkpoints, settings and private key to one file. Writers may go on."""
    if not (common.home_path / "key.pem").exists():
        raise BadInput(f"--home {common.home_path}: there is no home to back up")
    manifest = common.for_tables().back_up(out)
    if common.as_json:
        print_json({"out": out, **vars(manifest)})
    else:
        say(
            f"{counted(manifest.events, 'event is', 'events are')} in {out}. It holds the home's private key, "
            "so keep it as safe as the home."
        )
        if manifest.vanished:
            say(
                f"A run removed {counted(len(manifest.vanished), 'file')} of older checkpoints meanwhile; "
                "those are not in it."
            )
    if lost := manifest.lost_blobs:
        raise TracelakeError(f"{out} is not whole: the home has lost {counted(len(lost), 'blob')}, such as {lost[0]}")


def restore(common: Common, file: Annotated[Path, typer.Argument(metavar="FILE", help="From `backup`.")]) -> None:
    """Make a new home from a backup, and audit it. Exits 1 on a fault."""
    from tracelake.lakehouse.upkeep import backup

    backup.restore(file, common.home_path)
    audit(common)


def retry_letters(common: Common) -> None:
    """Read the dead letters again, as after an upgrade. Exits 1 if some still cannot be read."""
    recovered, left = common.for_tables().retry_dead_letters()
    common.answer(
        {"recovered": recovered, "left": left}, f"{recovered} were recovered, and {left} still cannot be read."
    )
    if left:
        raise typer.Exit(1)


def discard_letters(common: Common, reason: Reason) -> None:
    """Give up on the dead letters, so that `audit` passes again. They stay in their table."""
    count = common.for_tables().discard_dead_letters(reason)
    common.answer({"discarded": count}, f"{count} were discarded.")


def audit(common: Common) -> None:
    """Check chains, signatures, tables and data quality. Exits 1 on a fault."""
    report = common.home.audit()
    if common.as_json:
        print_json({"passed": report.passed, **vars(report)})
    else:
        say(
            f"{counted(report.events, 'event')}, {counted(report.episodes, 'episode')}, "
            f"{report.unfinished_episodes} unfinished\n"
        )
        if report.revoked_events:
            say(f"{counted(report.revoked_events, 'event')} came after a key was revoked, and will not count\n")
        print_table(["check", "faults"], report.fault_counts.items())
        for fault in report.faults:
            say(f"{fault['check']}: {fault['fault']}")
        page = f" The quality suites' results are in {report.data_docs}" if report.data_docs else ""
        say(f"\nThe audit {'passed' if report.passed else 'failed'}.{page}")
    if not report.passed:
        raise typer.Exit(1)


def views(common: Common) -> None:
    """Print Spark SQL that defines this home's tables and views."""
    script = common.for_tables().spark_views()
    common.answer(script.strip().removesuffix(";").split(";\n\n"), script)
