"""Copying a user's folder into memory, and turning what the agent changed into a diff."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path, PurePosixPath

from tracelake.core.errors import BadInput
from tracelake.core.types import as_text
from tracelake.sandbox.final_state import CACHES, FinalState
from tracelake.sandbox.gate import Gate
from tracelake.sandbox.jail.base import JailError
from tracelake.sandbox.jail.spec import MEBIBYTE, JailSpec, Limits
from tracelake.sandbox.jail.tree import Entry, Tree, read_entry, walk
from tracelake.sandbox.tools import Access
from tracelake.sandbox.workspace import Workspace

_MAX_BYTES, _MAX_FILES = 128 * MEBIBYTE, 10_000
_JAIL = JailSpec(limits=Limits(disk_mb=512, files=50_000, seconds=300))
_GIT = "export GIT_DIR=/tmp/git GIT_WORK_TREE=$PWD;"
# The folder's own attributes must not change line endings on the way.
_RECORD = f"""{_GIT} git init --quiet --template= && mkdir /tmp/git/info &&
echo '* -text -ident -filter !diff !working-tree-encoding' > /tmp/git/info/attributes &&
git add --all --force && git write-tree > /tmp/before"""
_COMPARE = f"{_GIT} git add --all --force && git diff --cached --binary --no-renames $(cat /tmp/before)"


def copy_of(folder: Path, gate: Gate, check: str | None = None) -> Workspace:
    """What the scope does not let the agent read is left out, because `shell` could read it."""
    if not folder.is_dir():
        raise BadInput(f"{folder}: not a folder")
    if is_home(folder):
        raise BadInput(f"{folder}: it is a home, which holds a private key")
    files: Tree = {}
    size = 0
    for name, path in walk(folder, _is_left_out):
        if path.name != ".git" and name.isprintable() and gate.permits(Access("read", name)):
            if (size := size + path.lstat().st_size) > _MAX_BYTES or len(files) >= _MAX_FILES:
                limit = f"{_MAX_FILES} files or {_MAX_BYTES // MEBIBYTE} MiB"
                raise BadInput(f"{folder}: more than {limit}; narrow `read` in the scope")
            files[name] = read_entry(path)
    return Workspace(files, check, _JAIL)


def diff(workspace: Workspace, state: FinalState, left_out: Collection[str]) -> bytes:
    """For `git apply`. Git makes it in a jail, and it never reaches into a `.git` folder."""

    refused = {name.rstrip("/") for name in left_out}
    above_refused = {str(parent) for name in refused for parent in PurePosixPath(name).parents}

    def dropped(name: str) -> bool:
        # Git knows no folders, and removing one would take files with it that must stay.
        entries = (state.written.get(name), workspace.files.get(name))
        known_to_git = any(isinstance(entry, Entry) and entry.kind in ("file", "link") for entry in entries)
        below_refused_file = any(str(parent) in left_out for parent in PurePosixPath(name).parents)
        in_the_way = name in refused or name in above_refused or below_refused_file
        return not known_to_git or in_the_way or ".git" in name.lower().split("/")

    roomy = _JAIL.limits.model_copy(update={"output_bytes": 2 * _MAX_BYTES})
    with replace(workspace, jail=JailSpec(limits=roomy)).open() as jail:
        result = jail.run(_RECORD)
        if result.ok:
            state.without(dropped).apply(jail)
            result = jail.run(f"{{ {_COMPARE}; }} 2>/dev/null")
    if not result.ok:
        raise JailError(f"git could not make the diff: {result.limit or as_text(result.output[:500])}")
    return result.output


def _is_left_out(folder: Path) -> bool:
    return folder.name in (".git", *CACHES) or (folder / "pyvenv.cfg").exists() or is_home(folder)


def is_home(folder: Path) -> bool:
    return (folder / "key.pem").exists() and (folder / "trust.toml").exists()
