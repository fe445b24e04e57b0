"""Writing report.json, and report.html from it."""

import json
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from tracelake.core.display import for_a_page, readably
from tracelake.core.errors import BadInput
from tracelake.core.files import write_durably
from tracelake.evaluation.report.disclosures import Disclosures
from tracelake.evaluation.report.plots import plots_of
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.materializer.events_to_tables import catch_up
from tracelake.lakehouse.query import Row


def report_folder(lake: Lake, run_id: str) -> Path:
    if Path(run_id).name != run_id or run_id.startswith("."):
        raise BadInput(f"{run_id!r} cannot name a run's folder")
    return lake.home.path / "runs" / run_id


def write_report(lake: Lake, run_id: str) -> Row:
    catch_up(lake)
    with lake.snapshot() as snapshot:
        report = Disclosures(lake, snapshot, run_id).all()
    pages = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=for_a_page,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    pages.filters |= {"cell": readably, "columns": _columns}
    page = pages.get_template("report.html.jinja").render(report | {"plots": plots_of(report["claim"])})
    write_durably(report_folder(lake, run_id) / "report.json", json.dumps(report, indent=2).encode())
    write_durably(report_folder(lake, run_id) / "report.html", page.encode())
    return report


def _columns(rows: Sequence[Row], *hidden: str) -> list[str]:
    """Those that some row has a value in."""
    return list(
        dict.fromkeys(name for row in rows for name, value in row.items() if value is not None and name not in hidden)
    )
