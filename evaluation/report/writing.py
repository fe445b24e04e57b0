"""Writing report.json, and report.html from it."""

import json
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from tracelake.core.display import for_a_page, readably
from tracelake.core.files import write_durably
from tracelake.core.plots import TEMPLATE_FOLDER
from tracelake.evaluation.report.disclosures import Disclosures
from tracelake.evaluation.report.plots import plots_of
from tracelake.evaluation.report.verdict import verdict_of
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.query import Row
from tracelake.replay.sources import Sources


def write_report(lake: Lake, run_id: str, sources: Sources) -> Row:
    with lake.snapshot() as snapshot:
        report = Disclosures(lake, snapshot, run_id, sources).all()
    write_durably((folder := lake.home.run_folder(run_id)) / "report.json", json.dumps(report, indent=2).encode())
    write_durably(folder / "report.html", report_page(report).encode())
    return report


def report_page(report: Row) -> str:
    pages = Environment(
        loader=FileSystemLoader([Path(__file__).parent, TEMPLATE_FOLDER]),
        autoescape=True,
        finalize=for_a_page,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    pages.filters |= {"readably": readably, "columns": _columns}
    more = {"plots": plots_of(report["claim"]), "verdict": verdict_of(report)}
    return pages.get_template("report.html.jinja").render(report | more)


def _columns(rows: Sequence[Row], *hidden: str) -> list[str]:
    """Those that some row has a value in."""
    return list(
        dict.fromkeys(name for row in rows for name, value in row.items() if value is not None and name not in hidden)
    )
