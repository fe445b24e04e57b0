"""Filling the templates. Everything that goes into one is escaped."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from tracelake.core.display import exactly, for_a_page, readably
from tracelake.core.plots import TEMPLATE_FOLDER
from tracelake.ingest.formats.shapes import decoded
from tracelake.ingest.messages import spelled

_MAX_SHOWN_CHARS, _MAX_ARGUMENTS = 20_000, 100


def page(request: Request, template: str, status: int = 200, **values: Any) -> HTMLResponse:
    def here(**changes: object) -> str:
        return f"?{urlencode({**request.query_params, **changes})}"

    omissions = request.app.state.state.omissions() if status == 200 and template != "login" else []
    text = _TEMPLATES.get_template(f"{template}.html.jinja").render(values, here=here, omissions=omissions)
    return HTMLResponse(text, status)


def _cut(text: str, most: int = _MAX_SHOWN_CHARS) -> str:
    return text if len(text) <= most else f"{text[:most]}… [{len(text) - most:,} more characters]"


def _arguments(text: str) -> list[tuple[str, str]]:
    """A call's arguments by name, with text, since it is often a command or a whole file."""
    if not isinstance(values := decoded(text), dict) or len(values) > _MAX_ARGUMENTS:
        return [("", text)]
    # A name that comes twice would show only its last value.
    if len(json.loads(text, object_pairs_hook=list)) > len(values):
        return [("", text)]
    return [(name, spelled(each) or json.dumps(each)) for name, each in values.items()]


def _when(time: datetime | None) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S}" if time else "-"


_TEMPLATES = Environment(
    loader=FileSystemLoader([Path(__file__).with_name("templates"), TEMPLATE_FOLDER]),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=for_a_page,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters |= {
    "arguments": _arguments,
    "cut": _cut,
    "decoded": decoded,
    "exactly": exactly,
    "readably": readably,
    "segment": lambda name: quote(str(name), safe=""),
    "when": _when,
}
