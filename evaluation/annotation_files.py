"""Reading annotations from a CSV, JSON or JSON Lines file."""

import csv
import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tracelake.core.display import counted
from tracelake.core.errors import BadInput
from tracelake.core.files import read_text, validated
from tracelake.evaluation.annotations import Annotation, episode_refs
from tracelake.lakehouse.query import Row, Snapshot
from tracelake.stream.control_events import AnnotationGiven


def read_annotations(
    snapshot: Snapshot, file: Path, defaults: Row, note: Callable[[str], None]
) -> list[AnnotationGiven]:
    """All of the file, or an error. A row with an empty value is one that nobody has labelled yet."""
    found, unused, empty = [], set[str](), 0
    for place, row in (_csv_rows if file.suffix.lower() == ".csv" else _json_rows)(file):
        if not isinstance(row, dict) or not isinstance(row.get("episode_id"), str) or "value" not in row:
            raise BadInput(f"{place}: needs an `episode_id` and a `value`")
        unused |= row.keys() - {"episode_id", *Annotation.model_fields}
        given = {name: row[name] for name in Annotation.model_fields if row.get(name) not in (None, "")}
        if "value" in given:
            found.append((place, row["episode_id"].strip(), validated(Annotation, defaults | given, place)))
        else:
            empty += 1
    try:
        refs = episode_refs(snapshot, [start for _, start, _ in found])
    except BadInput as error:
        raise BadInput(f"{file}: {error}") from None
    if not found:
        raise BadInput(f"{file}: no row has a value")
    different: dict[tuple[str, str, str], AnnotationGiven] = {}
    for place, start, annotation in found:
        each = annotation.of(refs[start])
        if different.setdefault((each.episode.episode_id, each.name, each.author), each) != each:
            raise BadInput(f"{place}: an earlier row gives this episode another {each.name!r} by the same author")
    if unused:
        note(f"warning: {file}: these columns were not used: {', '.join(sorted(unused))}")
    if empty:
        note(f"warning: {file}: skipped {counted(empty, 'row')} with no value")
    return [*different.values()]


def _csv_rows(file: Path) -> Iterator[tuple[str, object]]:
    text, header = read_text(file), None
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    try:
        for row in reader:
            place, cells = f"{file}, line {reader.line_num}", [cell.strip() for cell in row]
            if not any(cells):
                continue
            if header is None:
                header = [cell.lower() for cell in cells]
                named = [*filter(None, header)]
                if not {"episode_id", "value"} <= {*named} or len({*named}) < len(named):
                    raise BadInput(f"{place}: the first row must name the columns episode_id and value, once each")
            elif len(cells) != len(header) or any(cell for name, cell in zip(header, cells, strict=True) if not name):
                raise BadInput(f"{place}: its cells do not match the columns that the first row names")
            else:
                yield place, {name: cell for name, cell in zip(header, cells, strict=True) if name}
    except csv.Error as error:
        raise BadInput(f"{file}, line {reader.line_num}: not valid CSV: {error}") from None


def _json_rows(file: Path) -> Iterator[tuple[str, object]]:
    if (text := read_text(file)).lstrip().startswith("["):
        yield from ((f"{file}, item {number}", row) for number, row in enumerate(_parsed(text, str(file)), 1))
    else:
        lines = ((f"{file}, line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
        yield from ((place, _parsed(line, place)) for place, line in lines)


def _parsed(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{place}: not valid JSON ({error}); a CSV file's name must end in .csv") from None
