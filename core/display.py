"""Values as terminals, pages, JSON and spreadsheets get them. Whatever a trace holds stays text in each."""

import base64
import csv
import json
import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, time
from decimal import Decimal
from typing import IO

# Control characters, and those that reorder the text around them.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NOT_TEXT = re.compile("[\x00-\x07\x0e-\x1a\x1c-\x1f\ufffd]")
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_SHARES = ("_rate", "_low", "_high", "difference", "low", "high", "_increase", "pass_at_k", "pass_all_k", "likeness")


def harmless(text: str) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def is_binary(text: str) -> bool:
    """A few stray bytes do not make it so, or they could be used to put a text out of sight."""
    sample = text[:2000] + text[len(text) // 2 :][:2000] + text[-2000:]
    return len(text) > 40 and 8 * len(_NOT_TEXT.findall(sample)) > len(sample)


def note(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)


def for_a_page(value: object) -> object:
    """Jinja's `finalize`. Markup that a macro made is a subclass of str, and passes as it is."""
    if type(value) is str:
        return harmless(value.replace("\r\n", "\n"))
    return "" if value is None else value


def plain(value: object) -> object:
    """Fit for `json.dumps`."""
    match value:
        case float() if not math.isfinite(value):
            return str(value)
        case None | str() | int() | float():
            return value
        case dict():
            return {str(key): plain(item) for key, item in value.items()}
        case list() | tuple():
            return [plain(item) for item in value]
        case Decimal():
            if value == value.to_integral_value():
                return int(value)
            return float(value) if Decimal(str(float(value))) == value else str(value)
        case date() | time():
            return value.isoformat()
        case bytes():
            return base64.b64encode(value).decode()
    return str(value)


def exactly(value: object) -> str:
    """Text as it is, and anything else as JSON."""
    simple = plain(value)
    return harmless(simple if isinstance(simple, str) else json.dumps(simple, ensure_ascii=False))


def readably(value: object, name: str = "") -> str:
    """Rounded, for a person. By its name, a share is shown as a percentage."""
    match value:
        case None | [] | {} if not value:
            return "-"
        case bool():
            return "yes" if value else "no"
        case float() if name.endswith(_SHARES) and name != "learning_rate":
            return f"{value:.1%}"
        case float():
            return f"{value:.2g}" if abs(value) < 0.01 else f"{value:,.3f}".rstrip("0").rstrip(".")
        case int():
            return f"{value:,}"
        case list() | tuple():
            return ", ".join(map(readably, value))
        case dict():
            return "; ".join(f"{key}: {readably(each, key)}" for key, each in value.items() if each or each == 0)
    return harmless(str(value))


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} ({count:,})" for name, count in counts.items())


def duration(seconds: float | None) -> str:
    if seconds is None or not 0 <= seconds < math.inf:
        return "-"
    if seconds < 59.95:
        return (
            "<1 ms" if 0 < seconds < 0.001 else f"{1000 * seconds:.0f} ms" if seconds < 0.9995 else f"{seconds:.1f} s"
        )
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"


def write_csv(file: IO[str], columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_csv_cell, columns))
    writer.writerows(map(_csv_cell, row) for row in rows)


def _csv_cell(value: object) -> str:
    text = "" if value is None else exactly(value)
    # A spreadsheet would run such a cell as a formula.
    return f"'{text}" if isinstance(value, str | bytes) and _FORMULA.match(text) else text
