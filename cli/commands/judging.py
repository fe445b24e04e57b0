"""`judge`."""

from typing import Annotated, Literal

import typer

from tracelake.cli.options import WHERE, Common, Episodes
from tracelake.cli.printing import print_json, print_skipped, say
from tracelake.cli.transcript import print_opinion


def judge(
    common: Common,
    model: Annotated[str, typer.Argument(help="RUN, RUN:STEP, a folder, a hub name, or an endpoint as URL#MODEL.")],
    episodes: Episodes = None,
    where: Annotated[str | None, WHERE] = None,
    question: Annotated[
        Literal["report", "explain"], typer.Option(help="Grade the agent's report, or explain the episode's result.")
    ] = "report",
    tokens: Annotated[int, typer.Option(min=1, help="The most that it may use for an answer.")] = 512,
) -> None:
    """Record a model's opinion of episodes. It is advice, and changes no reward and no release."""
    opinions, skipped = common.for_models().judge(model, *episodes or (), where=where, question=question, tokens=tokens)
    given = [vars(each.episode) | each.model_dump(exclude={"episode"}) for each in opinions]
    if common.as_json:
        print_json({"opinions": given, "skipped": skipped})
        return
    for opinion in given:
        print_opinion(opinion["episode_id"], opinion)
    say(f"{len(given)} opinions are recorded.")
    print_skipped(skipped)
