"""`annotate` and `price`."""

from pathlib import Path
from typing import Annotated

import typer

from tracelake.cli.options import WHERE, Common, Episodes
from tracelake.core.display import counted
from tracelake.core.errors import BadInput


def annotate(
    common: Common,
    episodes: Episodes = None,
    name: Annotated[str | None, typer.Option(help="What it says something about, such as `helpful`.")] = None,
    value: Annotated[str | None, typer.Option(help="A number, true, false, or a label.")] = None,
    where: Annotated[str | None, WHERE] = None,
    file: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="CSV or JSON Lines with episode_id, name and value.")
    ] = None,
    comment: Annotated[str | None, typer.Option(help="Your reasons.")] = None,
    author: Annotated[str | None, typer.Option(help="Who says so. By default, your login name.")] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Take back what this author gave under the name.")] = False,
) -> None:
    """Give episodes a label or a score of your own. It never changes a reward."""
    if file:
        if episodes or remove or (value, where, comment) != (None, None, None):
            raise BadInput("--from takes episodes and values from the file; beside it, give only --name and --author")
        count = common.for_tables().annotate_from(file, name=name, author=author)
    elif name is None or remove == (value is not None):
        raise BadInput("give --name with either --value or --remove, or give --from")
    else:
        count = common.for_tables().annotate(
            *episodes or (), name=name, value=value, where=where, comment=comment, author=author
        )
    common.answer({"annotations": count}, f"{count} {'removals' if remove else 'annotations'} are recorded.")


def price(
    common: Common,
    model: Annotated[str, typer.Argument(help="Exactly as `turns.model` has it.")],
    reading: Annotated[float, typer.Option("--input", min=0, help="US dollars for a million prompt tokens.")],
    writing: Annotated[float, typer.Option("--output", min=0, help="The same for completion tokens.")],
    cached: Annotated[float | None, typer.Option(min=0, help="The same for cached tokens, if they cost less.")] = None,
) -> None:
    """Set what a model costs you, for the turns whose source gave no cost."""
    turns = common.for_tables().set_price(model, input=reading, output=writing, cached=cached)
    common.answer({"turns": turns}, f"The price is recorded. It applies to {counted(turns, 'turn')} so far.")
