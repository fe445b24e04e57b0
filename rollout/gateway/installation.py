"""Finding what a command needs of this machine, so that the jail can be given that and no more."""

import hashlib
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tracelake.core.errors import BadInput
from tracelake.rollout.harness.folder import is_home

_WORD = r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s'";&|<>()\\])+"""
_START = re.compile(
    rf"(\s*(?:(?:\w+=(?:{_WORD})?|env(?:\s+-u\s+\w+)*|exec|nice|timeout(?:\s+-[ks]\s+\S+|\s+-\S+)*\s+\d\S*)\s+)*)({_WORD})(?:((?:\s+-[\w=-]+)*\s+)({_WORD}))?"
)
_INTERPRETER = re.compile(r"python[\d.]*|node|bun|(?:ba|da)?sh|ruby|perl")
_IN_EVERY_JAIL = re.compile(r"(/usr)?/(s?bin|lib|lib64|libexec|share)(/.*)?")
_MAX_HASHED_FILES = 20_000


def from_the_root(command: str) -> str:
    """With its program, and the script that an interpreter is given, as absolute paths."""
    if not (start := _START.match(command)):
        return command
    program, script = (each and shlex.split(each)[0] for each in start.group(2, 4))
    rest = command[start.end(2) :]
    if script and _INTERPRETER.fullmatch(Path(program).name) and not script.startswith("/") and Path(script).is_file():
        rest = f"{start[3]}{shlex.quote(_absolute(script))}{command[start.end(4) :]}"
    found = shutil.which(program)
    return start[1] + (shlex.quote(_absolute(found)) if found and not _is_there(found) else start[2]) + rest


def installation_of(command: str) -> list[Path]:
    """Of a command that has been through `from_the_root`."""
    if not (start := _START.match(command)):
        return []
    program, script = (Path(shlex.split(each or ".")[0]) for each in start.group(2, 4))
    if program.is_absolute() and not program.exists():
        return []
    is_script = _INTERPRETER.fullmatch(program.name) and script.is_absolute() and script.is_file()
    return [*(_needed_by(program) if program.is_absolute() else ()), *([script] if is_script else [])]


def outermost(paths: Iterable[Path]) -> list[Path]:
    wanted = {each for each in paths if not _is_there(each)}
    return sorted(each for each in wanted if wanted.isdisjoint(each.parents))


@dataclass
class Contents:
    """Of the mounts. A Python or Node installation is known by its packages' releases, and the rest by its files."""

    parts: list[object] = field(default_factory=list)
    private: list[Path] = field(default_factory=list)
    """Homes, and repositories' histories."""

    def add(self, path: Path) -> None:
        if len(self.parts) > _MAX_HASHED_FILES:
            raise BadInput(f"{path}: the agent's mounts have over {_MAX_HASHED_FILES} files; mount only its own")
        if path.name == ".git" or (path.is_dir() and is_home(path)):
            self.private.append(path)
        elif path.is_file():
            with path.open("rb") as file:
                self.parts.append([path.name, hashlib.file_digest(file, "sha256").hexdigest()])
        elif libraries := sorted(path.glob("lib/python3*/site-packages")):
            self.parts += sorted(
                f"{each.parent.name} {name.name}" for each in libraries for name in each.glob("*.dist-info")
            )
        elif path.name == "node_modules":
            for each in sorted([*path.glob("*/package.json"), *path.glob("@*/*/package.json")]):
                self.add(each)
        elif path.is_dir():
            for each in sorted(path.iterdir()):
                if not (each.is_symlink() or each.name.strip("_").endswith("cache")):
                    self.add(each)


def _needed_by(program: Path) -> Iterator[Path]:
    real, prefix = program.resolve(), program.parent.parent
    if (prefix / "pyvenv.cfg").is_file():
        yield prefix
        if base := re.search(r"^home *= *(.+)", (prefix / "pyvenv.cfg").read_text(), re.MULTILINE):
            yield from () if _is_there(base[1]) else {Path(base[1]).parent, Path(base[1]).parent.resolve()}
    elif real != program:
        yield from _needed_by(real)
        yield program
    elif _is_there(program):
        return
    elif program.name.startswith("python"):
        yield prefix
    else:
        yield next((each for each in reversed(program.parents) if each.name == "node_modules"), program)
        with program.open("rb") as file:
            line = re.match(rb"#! *(?:/usr/bin/env +)?(\S+)", file.readline(4096))
        if line and (interpreter := shutil.which(os.fsdecode(line[1]))):
            yield from _needed_by(Path(interpreter))


def _is_there(path: str | Path) -> bool:
    return bool(_IN_EVERY_JAIL.fullmatch(str(path)))


def _absolute(path: str) -> str:
    """Links stay, since a virtual environment is found by the link to its Python."""
    return os.path.abspath(path)  # noqa: PTH100
