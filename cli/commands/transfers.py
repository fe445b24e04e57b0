"""`import` and `export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from tracelake.cli.options import WHERE, Common, Split
from tracelake.cli.printing import print_json, say
from tracelake.core.display import counted
from tracelake.core.errors import BadInput

_FORMATS = (
    "atif, openai and parquet write episodes; hf writes a Transformers model, with LoRA merged; "
    "adapter writes the LoRA adapter alone."
)


def import_traces(
    common: Common,
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Files, folders to search, or - for standard input.")
    ],
    dataset: Annotated[str | None, typer.Option(metavar="NAME", help="A name to find them by.")] = None,
    split: Annotated[Split | None, typer.Option(help="Only `train` can ever be trained on.")] = None,
) -> None:
    """Import chat messages, OTLP, ATIF, Inspect, ShareGPT and the traces of coding agents. Exits 2 on a bad record."""
    report = common.for_tables().import_traces(paths, dataset=dataset, split=split)
    if common.as_json:
        print_json(vars(report))
    else:
        formats = ", ".join(f"{count} {name}" for name, count in report.formats.most_common())
        say(
            f"{counted(report.episodes, 'new episode')} with {counted(report.tool_calls, 'tool call')}, "
            f"from {counted(report.files, 'file')}."
        )
        unread = "; ".join(f"{name} ({count})" for name, count in report.unread.most_common(10))
        others = ", ".join(f"{suffix} ({count})" for suffix, count in report.other_files.most_common(10))
        for count, line in (
            (report.episodes, f"By format: {formats}."),
            (report.already_there, f"{counted(report.already_there, 'was', 'were')} there already."),
            (report.labelled, f"{report.labelled} of those got a label that they lacked."),
            (report.kept_their_labels, f"{report.kept_their_labels} of those keep the other label that they have."),
            (
                unread,
                f"{counted(report.episodes_with_unread, 'episode stays', 'episodes stay')} out of SFT, "
                f"as these were not understood: {unread}.",
            ),
            (
                report.other_logs,
                f"{counted(report.other_logs, 'log record was', 'log records were')} left out, "
                "as they are no messages of a span.",
            ),
            (others, f"Files with these suffixes were not opened: {others}."),
        ):
            if count:
                say(line)
    if report.bad_records:
        raise BadInput(
            f"{counted(report.bad_records, 'record')} could not be read, as named above; what could be read is in"
        )
    if not report.episodes and not report.already_there:
        raise BadInput(f"no trace was found in {', '.join(map(str, paths))}")


def export(
    common: Common,
    form: Annotated[Literal["atif", "openai", "parquet", "hf", "adapter"], typer.Option("--format", help=_FORMATS)],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    policy: Annotated[
        str | None,
        typer.Argument(help="For hf and adapter: RUN, RUN:STEP or a folder. By default the newest complete run."),
    ] = None,
    where: Annotated[str | None, WHERE] = None,
    quarantined: Annotated[bool, typer.Option("--include-quarantined", help="Write quarantined episodes too.")] = False,
    withdrawn: Annotated[bool, typer.Option("--include-withdrawn", help="Write withdrawn episodes too.")] = False,
    held_out: Annotated[
        bool, typer.Option("--include-held-out", help="For openai: write validation and test episodes too.")
    ] = False,
) -> None:
    """Write episodes, or a policy, in a form that other tools read."""
    if (where is not None or quarantined or withdrawn or held_out) if form in ("hf", "adapter") else policy:
        raise BadInput("POLICY goes with --format hf or adapter; --where and --include-... go with the other formats")
    if form == "hf" or form == "adapter":
        name, row = common.home.export_policy(policy, out, adapter=form == "adapter")
        said = f"{'{run_id}:{step} ({stage})'.format_map(row) if row else name} is in {out}"
        common.answer(
            {"format": form, "policy": name, "policy_version": row and row["policy_version"], "out": out}, said
        )
        return
    condition = "true" if where is None else where
    included = {"quarantined": quarantined, "withdrawn": withdrawn, "held_out": held_out}
    report = common.home.export_episodes(form, out, condition, **included)
    if common.as_json:
        print_json({"format": form, "out": out, **vars(report)})
    else:
        say(f"{counted(report.episodes, 'episode is', 'episodes are')} in {out}")
        for why, count in report.left_out.items():
            say(
                f"{counted(count, 'was', 'were')} left out as {why}"
                + ("." if why == "purged" else f"; --include-{why} writes them.")
            )
