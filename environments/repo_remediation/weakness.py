"""A class of weakness, as one of the files in `weaknesses` describes it."""

import tomllib
from functools import cache
from pathlib import Path
from string import Template

from pydantic import Field, JsonValue

from tracelake.core.types import Settings
from tracelake.environments.probing import Probes

SAMPLE = "sample", "placeholder"
"""The token and the secret in the data that the agent sees."""


class Example(Settings):
    value: str
    gives: JsonValue


class Weakness(Probes):
    """A feature that acts on a `$value` for a `$user`, with its data under `$root`.

    In data and probes, `$token` and `$secret` change from one verification to the next. A probe calls
    `act(user, value)`. An attack that gets to run code leaves the file `/tmp/$token`.
    """

    title: str
    actions: tuple[str, ...]
    """Names for the feature."""
    argument: str
    purpose: str
    weak: tuple[str, ...] = Field(min_length=2)
    safe: tuple[str, ...] = Field(min_length=2)
    data: dict[str, str] = {}  # noqa: RUF012
    example: Example
    """The visible test, as the user `ada`."""


@cache
def weakness_names() -> list[str]:
    return sorted(path.stem for path in Path(__file__).with_name("weaknesses").glob("*.toml"))


def load_weakness(name: str, token: str, secret: str) -> Weakness:
    return Weakness.model_validate(tomllib.loads(_template(name).safe_substitute(token=token, secret=secret)))


@cache
def sample_weakness(name: str) -> Weakness:
    return load_weakness(name, *SAMPLE)


@cache
def _template(name: str) -> Template:
    return Template((Path(__file__).with_name("weaknesses") / f"{name}.toml").read_text())
