"""Taking values out of a record that may not have the shape that its format promises."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from pydantic_core import from_json

from tracelake.ingest.messages import finite, spelled

Object = dict[str, Any]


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


def label(value: object) -> str | None:
    return spelled(value) or None


def decoded(value: Any) -> Any:
    """Some formats hold JSON as text."""
    if isinstance(value, str):
        with suppress(ValueError):
            return from_json(value)
    return value


def token_counts(usage: object) -> dict[str, int | None]:
    counts = {}
    for ours, other in (("prompt_tokens", "input_tokens"), ("completion_tokens", "output_tokens")):
        count = finite(dig(usage, ours) if dig(usage, ours) is not None else dig(usage, other))
        counts[ours] = int(count) if count is not None and 0 <= count < 2**53 else None
    return counts


def moment(value: object) -> datetime | None:
    """A time that names no zone is taken as UTC."""
    with suppress(ValueError, TypeError, OverflowError):
        found = datetime.fromisoformat(value)  # type: ignore[arg-type]
        return (found if found.tzinfo else found.replace(tzinfo=UTC)).astimezone(UTC)
    return None
