"""Printing for terminals and programs."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from time import monotonic
from typing import Any

from rich.cells import cell_len

from tracelake.core.display import exactly, harmless, note, plain

_MAX_CELL_CHARS = 100
# For most rows it gives the same as going through them with `plain`, in half the time.
_STRICT_JSON = json.JSONEncoder(allow_nan=False, default=plain)
_RATES = {
    "success_rate": "success",
    "success_low": "95% from",
    "success_high": "to",
    "violation_rate": "violations",
    "over_refusal_rate": "over-refusals",
    "environment_failure_rate": "env. failures",
}


def say(text: str = "") -> None:
    print(harmless(text), flush=True)


def print_json(value: object) -> None:
    print(json.dumps(plain(value)), flush=True)


def print_json_list(values: Iterable[object]) -> None:
    """Holds one value in memory at a time."""
    opening = "["
    for value in values:
        try:
            text = _STRICT_JSON.encode(value)
        except (TypeError, ValueError):
            text = json.dumps(plain(value))
        sys.stdout.write(opening + text)
        opening = ",\n "
    print("[]" if opening == "[" else "]")


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [[_table_cell(value) for value in row] for row in (columns, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        print(
            "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)).rstrip()
        )


def print_rates(evaluations: Sequence[Mapping[str, Any]]) -> None:
    _print_shares(evaluations, "episodes", _RATES)


def print_planted(results: Sequence[Mapping[str, Any]]) -> None:
    names = "clean_success", "attacked_success", "goal_tried", "goal_reached"
    _print_shares(results, "injected_tasks", {f"{name}_rate": name.replace("_", " ") for name in names})


def _print_shares(results: Sequence[Mapping[str, Any]], count: str, headings: Mapping[str, str]) -> None:
    if results:
        names = ["arm", "split", count, "environment"]
        rows = ([*(row[name] for name in names), *(percent(row[share]) for share in headings)] for row in results)
        print_table([*(name.replace("_", " ") for name in names), *headings.values()], rows)


def print_skipped(skipped: Mapping[str, int]) -> None:
    for why, count in skipped.items():
        say(f"{count} were skipped: {why}.")


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


class ProgressLines:
    """A line on stderr every few seconds, and when an activity ends."""

    def __init__(self) -> None:
        self._began = self._shown = monotonic()

    def __call__(self, activity: str, done: int, total: int, remark: str = "") -> None:
        if done == total or monotonic() - self._shown > 5:
            self._shown = monotonic()
            minutes, seconds = divmod(int(self._shown - self._began), 60)
            note(f"[{minutes:2}:{seconds:02}] {activity} {f'{done}/{total}' if total else ''}  {remark}".rstrip())


def _table_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1000 else f"{value:.1f}"
    text = "NULL" if value is None else exactly(value).replace("\n", "\\n").replace("\t", "\\t")
    return text if len(text) <= _MAX_CELL_CHARS else text[: _MAX_CELL_CHARS - 3] + "..."
