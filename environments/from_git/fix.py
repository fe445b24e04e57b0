"""One commit, taken apart into a workspace, hidden tests and a patch, and the jails that hold them."""

import base64
import posixpath
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from tracelake.environments.from_git.options import TestSettings
from tracelake.environments.outcomes import Outcomes, run_suite
from tracelake.environments.probing import RUNNER_FILES, check_command
from tracelake.environments.repository import is_test
from tracelake.sandbox.final_state import FinalState, listing
from tracelake.sandbox.jail.base import Jail, UnfitFiles
from tracelake.sandbox.jail.spec import MEBIBYTE, SUPPORT, WORKSPACE, JailSpec, Limits
from tracelake.sandbox.jail.tree import Tree
from tracelake.sandbox.workspace import Workspace

PROGRAMS = {"python3": "python3", "git": "git"}
LIBRARIES = f"{SUPPORT}/lib"
PATCH_FILE = "/tmp/fix.patch"
NO_CHANGE = FinalState("")
_PYTEST_SETTINGS = {
    "pytest.ini",
    ".pytest.ini",
    "pytest.toml",
    ".pytest.toml",
    "tox.ini",
    "setup.cfg",
    "pyproject.toml",
}
# A project's `addopts` may ask for coverage or several processes, and newer libraries warn of more than it allows.
_PYTEST = "-q --rootdir=. -o addopts= -p no:cacheprovider -p no:randomly -W ignore --tb=short"
_NO_TESTS_COLLECTED = 5


def belongs_to_tests(name: str, settings: TestSettings) -> bool:
    parts = name.split("/")
    usual = is_test(name) or parts[0] == "testing" or "tests" in parts or fnmatchcase(parts[-1], "*_test.py")
    return usual or parts[-1] == "tests.py" or any(fnmatchcase(name, each) for each in settings.test_files)


def steers_tests(name: str, settings: TestSettings) -> bool:
    """The tests, pytest's settings, and package metadata, from which pytest loads plugins."""
    parts = name.lower().split("/")
    is_metadata = any(part.endswith((".dist-info", ".egg-info")) for part in parts)
    return belongs_to_tests(name, settings) or parts[-1] in _PYTEST_SETTINGS or is_metadata


@dataclass(frozen=True)
class Fix:
    start: Tree
    hidden: Tree
    """All of the commit's files that steer its tests."""
    patch: bytes
    """Of all but the tests."""
    libraries: Tree
    settings: TestSettings

    def workspace(self, set_aside: Iterable[str] = ()) -> Workspace:
        """`check` leaves out the tests and files in `set_aside`."""
        paths = [LIBRARIES, *(posixpath.normpath(f"{WORKSPACE}/{each}") for each in self.settings.python_path)]
        arguments = [*_PYTEST.split(), "--continue-on-collection-errors", *shlex.split(self.settings.pytest_args)]
        arguments += [f"--deselect={each}" if "::" in each else f"--ignore={each}" for each in set_aside]
        command = check_command([*map(shlex.quote, paths)], "pytest", shlex.join(arguments))
        check = f'({command} "$@"); status=$?; test $status = {_NO_TESTS_COLLECTED} || exit $status'
        libraries = {f"{LIBRARIES}/{name}": entry for name, entry in self.libraries.items()}
        variables = {"PYTHONPATH": ":".join(paths), **self.settings.variables}
        return Workspace(
            self.start | libraries | RUNNER_FILES, check, JailSpec(variables=variables, limits=self._limits())
        )

    def applying(self) -> tuple[str, str]:
        """The text for PATCH_FILE, and the command that applies it."""
        command = "git apply --whitespace=nowarn"
        try:
            return self.patch.decode(), f"{command} {PATCH_FILE}"
        except UnicodeDecodeError:
            return base64.b64encode(self.patch).decode(), f"base64 -d {PATCH_FILE} | {command}"

    def fixed_state(self) -> FinalState:
        """What the reference solution leaves. Raises UnfitFiles if it does not work."""
        text, command = self.applying()
        with Workspace(self.start | {PATCH_FILE: text}, jail=JailSpec(limits=self._limits())).open() as jail:
            start = listing(jail.files())
            if not (result := jail.run(command)).ok:
                raise UnfitFiles(f"the patch does not apply: {result.output.decode(errors='replace')}")
            return FinalState.of(jail, start)

    def hide_tests_in(self, jail: Jail, state: FinalState) -> None:
        """In a jail that holds `state`, put the commit's tests in place of all that steers the tests there."""
        jail.remove([name for name in (*self.start, *state.written) if steers_tests(name, self.settings)])
        jail.put(self.hidden)

    def run_hidden_tests(self, jail: Jail, state: FinalState) -> Outcomes:
        self.hide_tests_in(jail, state)
        return run_suite(jail, state.digest, self.hidden)

    def hidden_outcomes(self, state: FinalState) -> Outcomes:
        with self.workspace().open() as jail:
            state.apply(jail)
            return self.run_hidden_tests(jail, state)

    def _limits(self) -> Limits:
        """The usual room, on top of what the task's own files take."""
        entries = [*self.start.values(), *self.hidden.values(), *self.libraries.values()]
        size, usual = sum(len(entry.content) + 4096 for entry in entries), Limits()
        return Limits(
            seconds=self.settings.seconds,
            memory_mb=4096,
            disk_mb=usual.disk_mb + size // MEBIBYTE,
            files=usual.files + 2 * len(entries),
            output_bytes=16 * MEBIBYTE,
        )
