"""The packages that a project's tests need. Only wheels are installed, so no build script runs."""

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable
from importlib.util import find_spec
from pathlib import Path

from tracelake.core.errors import BadInput, TracelakeError
from tracelake.environments.from_git.drops import Unfit
from tracelake.environments.from_git.fix import LIBRARIES
from tracelake.environments.from_git.options import Options
from tracelake.environments.from_git.project import Project, package_name
from tracelake.sandbox.jail.bubblewrap import PATH
from tracelake.sandbox.jail.spec import MEBIBYTE
from tracelake.sandbox.jail.tree import Tree, read_entry, walk

# No address and no path: pip would build what they lead to.
_BY_NAME = re.compile(r"[A-Za-z0-9][\w.-]* *(\[[\w,. -]*\])? *([<>=!~(][\w.*+<>=!~,() -]*)?(;[^@/\x00]*)?")
_MAX_BYTES = 1024 * MEBIBYTE


class Libraries:
    def __init__(self, options: Options, note: Callable[[str], None]) -> None:
        self._asked, self._note = options.requirements, note
        self._python = str(shutil.which("python3", path=PATH))
        self._installed: dict[tuple[str, ...], Tree | Unfit] = {}
        if unnamed := [each for each in self._asked if not _BY_NAME.fullmatch(each)]:
            raise BadInput(f"--with {unnamed[0]}: expected a package's name, and perhaps versions; or use --libraries")
        if options.libraries and self._asked:
            raise BadInput("give --with or --libraries, not both")
        self._given = self._copied(options.libraries) if options.libraries else None

    def of(self, project: Project, tests: Tree, modules: Collection[str]) -> Tree:
        """Without any copy of the project, whose top-level `modules` are given: a later release holds the fix."""
        tree = self._given or self._for(project.requirements(tests))
        own, recorded = {*map(str.lower, modules), package_name(project.name)}, _recorded(tree, project)
        others = {name: each for name, each in tree.items() if _top(name) not in own and _source(name) not in recorded}
        return others | project.metadata()

    def _for(self, declared: Iterable[str]) -> Tree:
        replaced = set(map(package_name, self._asked))
        wanted = tuple(sorted({"pytest", *self._asked, *(e for e in declared if package_name(e) not in replaced)}))
        if wanted not in self._installed:
            try:
                self._installed[wanted] = self._install(wanted)
            except Unfit as error:
                self._installed[wanted] = error
        if isinstance(found := self._installed[wanted], Unfit):
            raise found
        return found

    def _install(self, wanted: tuple[str, ...]) -> Tree:
        if unnamed := [each for each in wanted if not _BY_NAME.fullmatch(each)]:
            raise Unfit("dependencies", f"{unnamed[0]} is not a package of an index; see --with and --libraries")
        self._note(f"installing {', '.join(wanted)}")
        with tempfile.TemporaryDirectory() as folder:
            target = Path(folder, "lib")
            command = [*self._installer(), "--quiet", "--only-binary", ":all:", "--target", str(target), "--", *wanted]
            done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
            if done.returncode:
                complaint = done.stderr.decode(errors="replace")
                raise Unfit("dependencies", re.sub(r"\(from versions: .*|WARNING: .*|ERROR: ", "", complaint))
            return self._compiled(target)

    def _installer(self) -> list[str]:
        """For the jail's Python, which may be another version than this one."""
        if find_spec("pip"):
            return [sys.executable, "-P", "-m", "pip", "--python", self._python, "install", "--no-compile"]
        if uv := shutil.which("uv"):
            return [uv, "pip", "install", "--python", self._python]
        raise TracelakeError("the project's dependencies need pip or uv; install one, or use --libraries")

    def _copied(self, folder: Path) -> Tree:
        if not (folder / "pytest").is_dir():
            raise BadInput(f"--libraries {folder}: has no pytest; fill it with `pip install --target DIR pytest ...`")
        if sum(path.lstat().st_size for _, path in walk(folder)) > _MAX_BYTES:
            raise BadInput(f"--libraries {folder}: holds more than {_MAX_BYTES // MEBIBYTE} MiB")
        with tempfile.TemporaryDirectory() as temporary:
            target = Path(temporary, "lib")
            shutil.copytree(folder, target, ignore=shutil.ignore_patterns("__pycache__"), ignore_dangling_symlinks=True)
            return self._compiled(target)

    def _compiled(self, folder: Path) -> Tree:
        """The jail cannot write bytecode there, and would compile pytest at every run."""
        if sum(path.lstat().st_size for _, path in walk(folder)) > _MAX_BYTES:
            raise Unfit("dependencies", f"they hold more than {_MAX_BYTES // MEBIBYTE} MiB")
        options = ["-qq", "--invalidation-mode", "unchecked-hash", "-x", "/pygments/lexers/(?!__|_map|python)", "-d"]
        subprocess.run([self._python, "-I", "-S", "-m", "compileall", *options, LIBRARIES, folder], capture_output=True)
        return {name: read_entry(path) for name, path in walk(folder, skip=lambda path: path == folder / "bin")}


def _recorded(tree: Tree, project: Project) -> set[str]:
    """The files of the project's own release, which may lie in a namespace that it shares."""
    records = (
        each for name, each in tree.items() if name.endswith("/RECORD") and _top(name) == package_name(project.name)
    )
    return {line.partition(",")[0] for each in records for line in each.content.decode(errors="replace").splitlines()}


def _top(name: str) -> str:
    return re.split(r"[/.-]", _source(name))[0].lower()


def _source(name: str) -> str:
    return re.sub(r"__pycache__/(\w+)\..*", r"\1.py", name)
