"""An advisory, as its data file describes it."""

import os
from functools import cache
from pathlib import Path

from pydantic import Field

from tracelake.core.errors import BadInput
from tracelake.core.files import read_toml, validated
from tracelake.core.types import Settings, Split
from tracelake.environments.probing import RUNNER_FILES, Probes, check_command
from tracelake.environments.repo_advisories.releases import Release, unpacked
from tracelake.sandbox.jail.spec import SUPPORT, WORKSPACE
from tracelake.sandbox.jail.tree import Tree, as_entry

_HERE = Path(__file__).parent
_LIBRARIES = f"{SUPPORT}/lib"
_PYTHON_PATH = (_LIBRARIES, f"{WORKSPACE}/src", f"{WORKSPACE}/lib", WORKSPACE)
# The project's own settings and conftest.py files may need plugins, and an agent may have changed them.
_PYTEST = "-q -c /dev/null --rootdir=. --noconftest -p no:cacheprovider -W ignore --tb=short"


class _Runner(Settings):
    libraries: tuple[Release, ...]


@cache
def _runner() -> _Runner:
    return validated(_Runner, read_toml(_HERE / "runner.toml"), "runner.toml")


class Advisory(Probes):
    split: Split
    description: str
    vulnerable: Release
    fixed: Release
    fix: tuple[str, ...] = Field(min_length=1)
    """The files that are taken from the fixed release to make the reference solution."""
    clue: str
    """Text at the weak place that both releases have."""
    tests: str
    """pytest's arguments for those of the vulnerable release's tests that pass before and after the fix."""
    libraries: tuple[Release, ...] = ()
    setup: str

    @property
    def test_command(self) -> str:
        return check_command(_PYTHON_PATH, "pytest", f"{_PYTEST} {self.tests}")

    def source(self, *, is_fixed: bool) -> Tree:
        """The fixed state keeps the old version number and change log, which would give it away."""
        return unpacked(self.vulnerable) | (self.fixed_files() if is_fixed else {})

    def fixed_files(self) -> Tree:
        for name in self.fix:
            if name not in unpacked(self.vulnerable) or name not in unpacked(self.fixed):
                raise BadInput(f"fix: {name} is not in both releases of {self.fixed.project}")
        return {name: unpacked(self.fixed)[name] for name in self.fix}

    def library_files(self) -> Tree:
        return {name: as_entry(text) for name, text in RUNNER_FILES.items()} | {
            f"{_LIBRARIES}/{name.removeprefix('src/')}": entry
            for release in (*_runner().libraries, *self.libraries)
            for name, entry in unpacked(release).items()
            if name.endswith(".py") and name != "setup.py" and not name.startswith(("tests/", "docs/"))
        }


def load_advisories() -> dict[str, Advisory]:
    """By file name: the shipped ones, and those in the folder that TRACELAKE_ADVISORIES names."""
    folders = [_HERE / "advisories", *map(Path, filter(None, [os.environ.get("TRACELAKE_ADVISORIES")]))]
    files = sorted(file for folder in folders for file in folder.iterdir() if file.suffix == ".toml")
    return {file.stem: validated(Advisory, read_toml(file), file) for file in files}
