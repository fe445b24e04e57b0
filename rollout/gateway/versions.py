"""The version of an agent that is a function."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import CodeType
from typing import Any

from pydantic import BaseModel

from tracelake.core.types import fingerprint
from tracelake.sandbox.registry import code_version

_INSTALLED = {"site-packages", "dist-packages"}


def version_of(agent: object) -> str:
    """Its code, the plain values that it closes over, the user's modules that it imports, and libraries' releases."""
    files: set[Path] = set()
    parts = list(_parts(agent, files, set()))
    releases, due = set[str](), list(files)
    while due:
        for found in map(_origin, _imports(due.pop())):
            if found and (library := next((each for each in found.parents if each.name in _INSTALLED), None)):
                name = found.relative_to(library).parts[0].removesuffix(".py")
                releases.update(each.name for each in library.glob(f"*{name}*.dist-info"))
            elif found:
                due += (new := {*(found.rglob("*.py") if found.is_dir() else [found])} - files)
                files |= new
    return fingerprint(parts, sorted(releases), sorted(hashlib.sha256(each.read_bytes()).hexdigest() for each in files))


def _parts(value: Any, files: set[Path], seen: set[int]) -> Iterator[object]:
    """Lists and dicts are left out, since an agent may keep its state in them."""
    if isinstance(value, str | int | float):
        yield repr(value)
    elif id(value) not in seen:
        seen.add(id(value))
        if inspect.isfunction(value):
            yield code_version(value)
            files |= {file.resolve()} if (file := Path(inspect.getfile(value))).is_file() else set()
        for each in _held_by(value):
            yield from _parts(each, files, seen)


def _held_by(value: Any) -> Iterator[object]:
    if isinstance(value, partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, tuple):
        yield from value
    elif inspect.ismethod(value):
        yield from (value.__func__, *_without_counters(getattr(value.__self__, "__dict__", {}).values()))
    elif isinstance(value, BaseModel) or (is_dataclass(value) and not isinstance(value, type)):
        yield from _without_counters(getattr(value, "__dict__", {}).values())
    elif inspect.isfunction(value):
        for cell in value.__closure__ or ():
            with suppress(ValueError):
                yield from _without_counters([cell.cell_contents])
        yield from (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        # A notebook has no file that would hold its prompts and helpers.
        if not Path(inspect.getfile(value)).is_file():
            yield from (value.__globals__.get(name) for name in _names(value.__code__))
    elif callable(value) and inspect.iscoroutinefunction(type(value).__call__):
        yield value.__call__


def _without_counters(values: Iterable[object]) -> list[object]:
    """A number that the agent can change is more likely its state than its setting."""
    return [each for each in values if not isinstance(each, int | float)]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        yield from _names(each) if isinstance(each, CodeType) else ()


def _imports(file: Path) -> set[str]:
    names: list[str] = []
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names += [each.name for each in node.names]
            elif isinstance(node, ast.ImportFrom):
                names += [node.module] if node.module and not node.level else [_package_of(file)]
    return {each.partition(".")[0] for each in names} - sys.stdlib_module_names - {"tracelake", "__main__", ""}


def _package_of(file: Path) -> str:
    return next((each.name for each in reversed(file.parents) if (each / "__init__.py").exists()), "")


def _origin(name: str) -> Path | None:
    """A package's folder or a module's file."""
    with suppress(ImportError, ValueError):
        # Any folder passes for a namespace package.
        if (spec := find_spec(name)) and (spec.origin or name in sys.modules):
            path = next(iter(spec.submodule_search_locations or ()), spec.origin)
            return Path(path).resolve() if path and Path(path).exists() else None
    return None
