"""What a project says of itself in its packaging files. They are only parsed: `setup.py` is never run."""

import ast
import configparser
import re
import tomllib
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tracelake.environments.from_git.drops import Unfit
from tracelake.sandbox.jail.tree import Entry, Tree

_REQUIREMENTS_FILE = re.compile(r"(?:tests?/)?(?:[\w-]*requirements[\w-]*|requirements/[\w-]+)\.txt")
_MAIN_FILES = ("requirements.txt", "requirements/base.txt")
_IMPORT = re.compile(rb"^\s*(?:import|from) (\w+)", re.MULTILINE)
_UNKNOWN_VERSION = "0.0.0"


def package_name(requirement: str) -> str:
    return re.sub(r"[-_.]+", "_", re.split(r"[^\w.-]", requirement.strip())[0]).lower()


@dataclass
class Project:
    name: str = ""
    version: str = _UNKNOWN_VERSION
    version_file: str | None = None
    """One that a build would write from git's tags."""
    required: list[str] = field(default_factory=list)
    groups: dict[str, list[str]] = field(default_factory=dict)
    """Extras, dependency groups and requirements files."""

    def requirements(self, tests: Tree) -> list[str]:
        """From a group that is not for tests, only pytest's plugins and what the tests import."""
        imported = {name.decode().lower() for entry in tests.values() for name in _IMPORT.findall(entry.content)}
        wanted = list(self.required)
        for group, members in self.groups.items():
            if re.search(r"(?<![a-z])(test|tests|testing)(?![a-z])", group.lower()):
                # Two files may pin one package in two ways, each for its own Python.
                named = set(map(package_name, wanted))
                wanted += [each for each in members if package_name(each) not in named]
        for each in (each for members in self.groups.values() for each in members):
            name = package_name(each)
            is_used = name.startswith("pytest") or {name, re.sub("^py(thon_)?", "", name)} & imported
            if is_used and name not in map(package_name, wanted):
                wanted.append(each)
        return [each for each in wanted if package_name(each) != package_name(self.name)]

    def metadata(self) -> Tree:
        """Enough for `importlib.metadata.version`."""
        text = f"Metadata-Version: 2.1\nName: {self.name}\nVersion: {self.version}\n"
        return {f"{package_name(self.name)}-0.dist-info/METADATA": Entry(text.encode())} if self.name else {}

    def generated(self, start: Tree) -> Tree:
        if not self.version_file or self.version_file in start or not re.fullmatch(r"\w[\w/]*\.py", self.version_file):
            return {}
        text = f'__version__ = version = "{_UNKNOWN_VERSION}"\n__version_tuple__ = version_tuple = (0, 0, 0)\n'
        return {self.version_file: Entry(text.encode())}


def read_project(files: Tree) -> Project:
    project = Project()
    for name, read in {"setup.py": _setup_py, "setup.cfg": _setup_cfg, "pyproject.toml": _pyproject}.items():
        try:
            if name in files and files[name].kind == "file":
                read(files[name].content.decode("utf-8-sig", "replace"), project)
        except (ValueError, TypeError, AttributeError, SyntaxError, RecursionError, configparser.Error) as error:
            raise Unfit("dependencies", f"{name} cannot be read: {error}") from None
    for name in filter(_REQUIREMENTS_FILE.fullmatch, files):
        lines = _lines(files[name].content.decode("utf-8-sig", "replace")) if files[name].kind == "file" else []
        if name in _MAIN_FILES and not project.required:
            project.required = lines
        else:
            project.groups[name] = lines
    return project


def _pyproject(text: str, project: Project) -> None:
    content = tomllib.loads(text)
    tool = content.get("tool", {})
    table, poetry = content.get("project", {}), tool.get("poetry", {})
    _identify(project, poetry | table)
    project.required += _lines(table.get("dependencies")) or _from_poetry(poetry.get("dependencies", {}))
    for group, members in (table.get("optional-dependencies", {}) | content.get("dependency-groups", {})).items():
        project.groups[group] = _lines(members)
    for group, each in (
        {"dev": {"dependencies": poetry.get("dev-dependencies", {})}} | poetry.get("group", {})
    ).items():
        project.groups[f"poetry {group}"] = _from_poetry(each.get("dependencies", {}))
    scm, hooks = tool.get("setuptools_scm", {}), tool.get("hatch", {}).get("build", {}).get("hooks", {})
    written = scm.get("version_file") or scm.get("write_to") or hooks.get("vcs", {}).get("version-file")
    project.version_file = str(written) if written else None


def _from_poetry(table: dict[str, Any]) -> list[str]:
    """Its constraints have a syntax of their own, so only the names are taken."""
    return [
        name for name, rule in table.items() if name != "python" and not (isinstance(rule, dict) and _is_left(rule))
    ]


def _is_left(rule: dict[str, Any]) -> bool:
    """One from a path or an address must not be taken for the index's package of that name."""
    return any(rule.get(key) for key in ("optional", "path", "git", "url", "source"))


def _setup_cfg(text: str, project: Project) -> None:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    parser.read_string(text)
    sections = {name: dict(section) for name, section in parser.items()}
    extras = sections.get("options.extras_require", {})
    _take_setup({**sections.get("metadata", {}), **sections.get("options", {}), "extras_require": extras}, project)


def _setup_py(text: str, project: Project) -> None:
    with warnings.catch_warnings(action="ignore"):
        nodes = list(ast.walk(ast.parse(text)))
    assigned = {ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}

    def literals() -> Iterator[tuple[str, object]]:
        for call in nodes:
            if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("setup"):
                for keyword in call.keywords:
                    with suppress(ValueError):
                        yield (
                            str(keyword.arg),
                            ast.literal_eval(assigned.get(ast.unparse(keyword.value), keyword.value)),
                        )

    _take_setup(dict(literals()), project)


def _take_setup(settings: dict[str, Any], project: Project) -> None:
    _identify(project, settings)
    project.required += _lines(settings.get("install_requires"))
    groups = {"setup tests": settings.get("tests_require"), **settings.get("extras_require", {})}
    project.groups |= {str(name): _lines(members) for name, members in groups.items() if members}


def _identify(project: Project, table: dict[str, Any]) -> None:
    if re.fullmatch(r"[\w.-]+", name := str(table.get("name", ""))):
        project.name = name
    if re.fullmatch(r"\d[\w.+!-]*", version := str(table.get("version", ""))):
        project.version = version


def _lines(value: Any) -> list[str]:
    """Without comments, hashes and pip's options, which could name an index or a folder to build."""
    lines = value.splitlines() if isinstance(value, str) else [each for each in value or () if isinstance(each, str)]
    bare = (re.sub(r"(^|\s)(#|--hash).*|\\$", "", line).strip() for line in lines)
    return [line for line in bare if line and not line.startswith(("-", ".", "file:"))]
