"""Printing for terminals, programs and spreadsheets. Whatever a trace holds stays text in each."""

import base64
import csv
import json
import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, time
from decimal import Decimal
from time import monotonic
from typing import Any

from rich.cells import cell_len

# Control characters, and those that reorder the text around them.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_MAX_CELL_CHARS = 100
_RATES = {
    "success_rate": "success",
    "success_low": "95% from",
    "success_high": "to",
    "violation_rate": "violations",
    "over_refusal_rate": "over-refusals",
    "environment_failure_rate": "env. failures",
}


def harmless(text: str) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(text: str = "") -> None:
    print(harmless(text), flush=True)


def note(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(_plain(value)), flush=True)


def print_json_list(values: Iterable[object]) -> None:
    """Holds one value in memory at a time."""
    opening = "["
    for value in values:
        sys.stdout.write(opening + json.dumps(_plain(value)))
        opening = ",\n "
    print("[]" if opening == "[" else "]")


def print_csv(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_csv_cell, columns))
    writer.writerows(map(_csv_cell, row) for row in rows)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [[_table_cell(value) for value in row] for row in (columns, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        print(
            "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)).rstrip()
        )


def print_rates(evaluations: Sequence[Mapping[str, Any]]) -> None:
    if evaluations:
        names = ["arm", "split", "episodes", "environment"]
        rows = ([*(row[name] for name in names), *(percent(row[rate]) for rate in _RATES)] for row in evaluations)
        print_table([*names, *_RATES.values()], rows)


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


def _plain(value: object) -> object:
    match value:
        case float() if not math.isfinite(value):
            return str(value)
        case None | str() | int() | float():
            return value
        case dict():
            return {str(key): _plain(item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
        case Decimal():
            return int(value) if value == value.to_integral_value() else float(value)
        case date() | time():
            return value.isoformat()
        case bytes():
            return base64.b64encode(value).decode()
    return str(value)


def _as_text(value: object) -> str:
    plain = _plain(value)
    return harmless(plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False))


def _csv_cell(value: object) -> str:
    text = "" if value is None else _as_text(value)
    # A spreadsheet would run such a cell as a formula.
    return f"'{text}" if isinstance(value, str | bytes) and _FORMULA.match(text) else text


def _table_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1000 else f"{value:.1f}"
    text = "NULL" if value is None else _as_text(value).replace("\n", "\\n").replace("\t", "\\t")
    return text if len(text) <= _MAX_CELL_CHARS else text[: _MAX_CELL_CHARS - 3] + "..."
