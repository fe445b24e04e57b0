"""`export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from tracelake.cli.options import Common
from tracelake.cli.printing import print_json, say
from tracelake.experiment.doctor import require_learner
from tracelake.stream.errors import BadInput

_NEWEST = "SELECT run_id FROM runs WHERE status = 'completed' AND kind = 'training' ORDER BY started_at DESC LIMIT 1"


def export(
    common: Common,
    form: Annotated[Literal["hf"], typer.Option("--format", help="hf: a Transformers model, with LoRA merged.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    policy: Annotated[
        str | None, typer.Argument(help="RUN, RUN:STEP or a folder. By default the newest complete run.")
    ] = None,
) -> None:
    """Write a policy in a form that other tools load."""
    require_learner()
    from tracelake.experiment.export import export_model

    lake = common.current_lake()
    newest = lake.rows("runs", _NEWEST)
    if not (name := policy or (newest[0]["run_id"] if newest else None)):
        raise BadInput("this home has no complete run; name a policy")
    version = export_model(lake, name, out)
    if common.as_json:
        print_json({"format": form, "policy": name, "policy_version": version, "out": out})
    else:
        steps = lake.rows("policies", "SELECT run_id, step, stage FROM policies WHERE policy_version = ?", version)
        say(f"{'{run_id}:{step} ({stage})'.format_map(steps[0]) if steps else name} is in {out}")
