"""Taking values out of a record that may not have the shape that its format promises."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from pydantic_core import from_json

from tracelake.ingest.messages import finite, spelled

Object = dict[str, Any]
LOST_LINE = "unreadable line"
"""The type of the entry that stands for one in a session."""
_EARLIEST = 10**9
"""In the year 2001. A smaller number is some other clock's."""


class Malformed(ValueError):
    """A record cannot be read. The message names the field."""


def an_object(value: object, name: str) -> Object:
    """A missing one is empty."""
    if isinstance(value, dict) or value is None:
        return value or {}
    raise Malformed(f"{name} is not an object")


def objects(value: object, name: str) -> list[Object]:
    if not isinstance(value, list | None):
        raise Malformed(f"{name} is not a list")
    for place, each in enumerate(value or ()):
        if not isinstance(each, dict):
            raise Malformed(f"{name}[{place}] is not an object")
    return value or []


def dig(value: Any, *path: str) -> Any:
    """For what is optional: None if any part of the path is missing or of another shape."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def first_of(holder: Mapping[str, Any], *names: str) -> Any:
    for name in names:
        if (value := holder.get(name)) is not None:
            return value
    return None


def label(value: object) -> str | None:
    """A table with a gap in a column of whole numbers writes 12 as 12.0."""
    return spelled(int(value) if isinstance(value, float) and value.is_integer() else value) or None


def is_set(value: object) -> bool:
    """Of a flag or an exit code, which a table may have turned into text."""
    return bool(value) and finite(value) != 0 and value not in ("false", "False", "FALSE")


def decoded(value: Any) -> Any:
    """Some formats hold JSON as text."""
    if isinstance(value, str):
        with suppress(ValueError):
            return from_json(value)
    return value


def moment(value: object) -> datetime | None:
    """A time that names no zone is taken as UTC. A number counts seconds, or milliseconds, from 1970."""
    with suppress(ValueError, TypeError, OverflowError, OSError):
        if isinstance(value, int | float) and value > _EARLIEST:
            return datetime.fromtimestamp(value / 1000 if value > 1000 * _EARLIEST else value, UTC)
        found = value if isinstance(value, datetime) else datetime.fromisoformat(value)  # type: ignore[arg-type]
        return (found if found.tzinfo else found.replace(tzinfo=UTC)).astimezone(UTC)
    return None


def timing(start: datetime | None, end: datetime | None) -> dict[str, Any]:
    """The fields of a turn or a result that say when it began and how long it took."""
    took = {"seconds": (end - start).total_seconds()} if start and end and start <= end else {}
    return {"started_at": start, **took} if start else {}
