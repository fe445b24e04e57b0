"""`reproduce` and `bundle`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from tracelake.cli.options import Common
from tracelake.cli.printing import print_json, print_table, say
from tracelake.core.display import counted
from tracelake.core.errors import BadInput


def reproduce(
    common: Common,
    run_id: Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")],
    tolerance: Annotated[
        float,
        typer.Option(min=0, help="On another platform: the distance allowed, as a share of an update's movement."),
    ] = 0.05,
    threads: Annotated[int | None, typer.Option(min=1, max=1024, help="By default, as many as the run used.")] = None,
    restore: Annotated[
        list[int] | None,
        typer.Option(metavar="STEP", help="Put this checkpoint back, although the run did not keep it."),
    ] = None,
) -> None:
    """Train a run again from the log, and compare its checkpoints. Exits 1 if one differs."""
    result = common.for_models().reproduce(run_id, tolerance=tolerance, threads=threads, restore=restore or ())
    if common.as_json:
        steps = [vars(each) for each in result.steps]
        print_json({"passed": result.passed, "tolerance": tolerance, **vars(result), "steps": steps})
    else:
        for name, (then, now) in result.platform_differences.items():
            say(f"{name} was {then or 'not recorded'}, and is {now}.")
        if result.platform_differences:
            say(f"So weights may differ by rounding. The tolerance is {tolerance:g} of what an update moved them.")
        if others := [each for each in result.steps if each.verdict != "identical"]:
            print_table(
                ["step", "stage", "verdict", "distance"],
                ([each.step, each.stage, each.verdict, each.distance] for each in others),
            )
        counts = ", ".join(
            f"{count} {verdict}" for verdict, count in Counter(each.verdict for each in result.steps).items()
        )
        restored = sum(each.restored for each in result.steps)
        say(
            f"{counted(len(result.steps), 'checkpoint was', 'checkpoints were')} rebuilt: {counts}."
            + (f" {counted(restored, 'missing one is', 'missing ones are')} back." if restored else "")
        )
    if not result.passed:
        raise typer.Exit(1)


def bundle(
    common: Common,
    run_id: Annotated[str | None, typer.Argument(metavar="[RUN]", help="The run to write a bundle of.")] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="By default RUN.zip.")] = None,
    light: Annotated[
        bool, typer.Option("--light", help="Only the starting weights; `reproduce` makes the rest.")
    ] = False,
    file: Annotated[Path | None, typer.Option("--open", metavar="FILE", help="Read a bundle into this home.")] = None,
    trust: Annotated[bool, typer.Option("--trust", help="With --open: add its signers to trust.toml.")] = False,
) -> None:
    """Write one file with all that is needed to query, replay and reproduce a run; or open one."""
    if run_id and not (file or trust):
        contents = common.home.write_bundle(run_id, out, light=light)
    elif file and not (run_id or out or light):
        contents = common.home.open_bundle(file, trust=trust)
    else:
        raise BadInput("give either RUN, with --out and --light, or --open FILE, with --trust")
    file, signers, strangers = contents.file, contents.manifest.signers, contents.strangers
    if common.as_json:
        counts = {"events": contents.events, "checkpoints": contents.checkpoints}
        print_json({"file": file, **contents.manifest.model_dump(), **counts, "trusted": not strangers})
        return
    say(
        f"{file}: run {contents.manifest.run_id}, {counted(contents.events, 'event')}, "
        f"{counted(contents.checkpoints, 'checkpoint')}."
    )
    for key in signers:
        say(
            f"Signed by {key.public} ({', '.join(key.roles)}), {'NOT trusted' if key in strangers else 'trusted'} here."
        )
    if strangers:
        say("Its events are in `events` and count for nothing. Check the keys with the sender, then add --trust.")
