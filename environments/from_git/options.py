"""What a user may choose: which commits, and how their tests run."""

import re
import shlex
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveInt, field_validator

from tracelake.core.types import Label, Settings

FIX_WORDS = r"\b(fix|bug|hotfix|cve-|ghsa-|secur|vulnerab|regress|crash|prevent|avoid|escap|saniti[sz]|correct)"


class TestSettings(Settings):
    """These stay with the tasks."""

    pytest_args: str = ""
    test_files: tuple[Label, ...] = ()
    """Patterns for more files that belong to the tests. In them, `*` also matches a slash."""
    python_path: tuple[Annotated[str, Field(pattern=r"^[^/:\x00][^:\x00]*$")], ...] = ("src", "lib", ".")
    variables: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], Annotated[str, Field(pattern=r"^[^\x00]*$")]] = {}  # noqa: RUF012
    seconds: float = Field(default=120, gt=0, le=86400)
    """For one run of the tests."""

    @field_validator("pytest_args")
    @classmethod
    def _splits_into_words(cls, arguments: str) -> str:
        shlex.split(arguments)
        return arguments


class Options(TestSettings):
    commits: Label = "HEAD"
    """A revision, or a range such as v1.0..main."""
    grep: str = FIX_WORDS
    limit: PositiveInt | None = None
    """The most tasks to keep. The newest commits are tried first."""
    repeats: int = Field(default=3, ge=2)
    """How often the tests must fail before the fix, and pass after it."""
    requirements: tuple[Label, ...] = ()
    """Each takes the place of the project's own requirement of that name."""
    libraries: Path | None = None
    """A folder of installed packages to use, so that nothing is downloaded."""

    @field_validator("grep")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern

    @property
    def for_tests(self) -> TestSettings:
        return TestSettings(**{name: getattr(self, name) for name in TestSettings.model_fields})
