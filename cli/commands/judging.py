"""`judge`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tracelake.cli.options import WHERE, Common, Episodes
from tracelake.cli.printing import print_json, print_skipped, say
from tracelake.cli.transcript import print_annotation, print_opinion
from tracelake.core.errors import BadInput

if TYPE_CHECKING:
    from tracelake.api.judging import ModelLabels

_FIGURES = {
    "kappa": "Cohen's kappa",
    "mean_absolute_difference": "mean absolute difference",
    "correlation": "correlation",
}


def judge(
    common: Common,
    model: Annotated[str, typer.Argument(help="RUN, RUN:STEP, a folder, a hub name, or an endpoint as URL#MODEL.")],
    episodes: Episodes = None,
    where: Annotated[str | None, WHERE] = None,
    question: Annotated[
        str,
        typer.Option(help="`report` grades the agent's report, and `explain` explains its result. Or ask your own."),
    ] = "report",
    name: Annotated[str | None, typer.Option(help="Of the annotation that answers your own question.")] = None,
    answer: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Its type: boolean (the default), number, or LABEL,LABEL,...")
    ] = None,
    max_chars: Annotated[int | None, typer.Option(help="Where to cut a transcript for it; 48,000 by default.")] = None,
    tokens: Annotated[int, typer.Option(min=1, help="The most that it may use for an answer.")] = 512,
    concurrency: Annotated[int, typer.Option(help="How many requests an endpoint gets at once.")] = 8,
) -> None:
    """Record a model's opinion of episodes. It is advice, and changes no reward and no release."""
    chosen: dict[str, Any] = {"question": question, "where": where, "tokens": tokens, "concurrency": concurrency}
    given = {"name": name, "answer": answer, "max_chars": max_chars}
    own: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    if own and question in ("report", "explain"):
        raise BadInput("--name, --answer and --max-chars go with a --question of your own")
    if name is not None:
        _print_labels(common, common.for_models().label(model, *episodes or (), **chosen, **own))
        return
    opinions, skipped = common.for_models().judge(model, *episodes or (), **chosen)
    rows = [vars(each.episode) | each.model_dump(exclude={"episode"}) for each in opinions]
    if common.as_json:
        print_json({"opinions": rows, "skipped": skipped})
        return
    for opinion in rows:
        print_opinion(opinion["episode_id"], opinion)
    say(f"{len(rows)} opinions are recorded.")
    print_skipped(skipped)


def _print_labels(common: Common, found: "ModelLabels") -> None:
    rows = [vars(each.episode) | each.model_dump(exclude={"episode"}) for each in found.annotations]
    figures = asdict(found.agreement) if found.agreement else None
    if common.as_json:
        print_json(vars(found) | {"annotations": rows, "agreement": figures})
        return
    for row in rows:
        print_annotation(row["episode_id"], row)
    say(f"{len(rows)} model-labelled annotations are recorded.")
    print_skipped(found.skipped)
    if found.shortened:
        say(f"{found.shortened} of the transcripts were shortened; --max-chars sets the length.")
    if figures:
        more = "".join(f"; {words} {figures[key]:.2f}" for key, words in _FIGURES.items() if figures[key] is not None)
        say(f"It agrees with {figures['equal_share']:.0%} of people's {figures['pairs']} labels{more}.")
    else:
        say("Nobody has labelled the answered episodes under this name, so its agreement with people is not known.")
