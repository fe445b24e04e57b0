"""Filling the templates. Everything that goes into one is escaped."""

import json
import math
import re
from collections.abc import Callable
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from fastapi import Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from tracelake.api.reader import home_option
from tracelake.core.display import counted, duration, exactly, for_a_page, readably
from tracelake.core.plots import TEMPLATE_FOLDER
from tracelake.ingest.formats.shapes import decoded
from tracelake.ingest.messages import spelled
from tracelake.server.addresses import unknown_parameters
from tracelake.server.texts import as_printed, folded, marked

_MAX_SHOWN_CHARS, _MAX_ARGUMENTS = 20_000, 100


class _PastTheEnd(Exception):
    """Its argument is the number of the last page."""


def page(request: Request, template: str, status: int = 200, **values: Any) -> Response:
    def here(**changes: object) -> str:
        """This address with other parameters. None takes one out."""
        kept = [(name, value) for name, value in request.query_params.multi_items() if value and name not in changes]
        return f"?{urlencode([*kept, *((name, value) for name, value in changes.items() if value is not None)])}"

    state, is_answer = request.app.state.state, status == 200 and template != "login"
    unknown = is_answer and unknown_parameters(request)
    frame = {
        "here": here,
        "omissions": [*(state.omissions() if is_answer else ()), *([f"Ignored {unknown}."] if unknown else ())],
        "trouble": is_answer and state.materializer.trouble,
        "is_behind": is_answer and state.lake.is_behind,
        "is_answer": is_answer,
        "can_refresh": is_answer and request.method == "GET",
        "can_sign_out": state.token is not None and template != "login",
        "now": datetime.now(UTC),
    }
    try:
        text = _templates(state.lake.home.path).get_template(f"{template}.html.jinja").render(frame | values)
    except _PastTheEnd as error:
        return RedirectResponse(request.url.path + here(page=error.args[0]))
    return HTMLResponse(text, status)


def _last_page(number: int, size: int, total: int) -> int:
    """Every pager asks, so no page has to look out for a number past its end."""
    if number > (last := max(1, math.ceil(total / size))):
        raise _PastTheEnd(last)
    return last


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


@cache
def _templates(home: Path) -> Environment:
    def with_home(commands: str) -> str:
        return re.sub(r"(?m)^tracelake (?!.*--home).*", lambda line: line[0] + home_option(home), commands)

    templates = Environment(
        loader=FileSystemLoader([Path(__file__).with_name("templates"), TEMPLATE_FOLDER]),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=for_a_page,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.filters |= _FILTERS | {"with_home": with_home}
    templates.globals["last_page"] = _last_page
    return templates


_FILTERS: dict[str, Callable[..., Any]] = {
    "arguments": _arguments,
    "as_printed": as_printed,
    "counted": counted,
    "cut": _cut,
    "decoded": decoded,
    "dollars": lambda cost: "-" if cost is None else f"${cost:,.{2 if cost >= 1 else 4}f}",
    "duration": duration,
    "exactly": exactly,
    "folded": folded,
    "marked": marked,
    "readably": readably,
    "segment": lambda name: quote(str(name), safe=""),
    "when": _when,
}
