"""From a commit to a task that has yet to be tried. Nothing here runs the project's code."""

import posixpath
import re
from dataclasses import dataclass, replace

from tracelake.core.types import as_text, fingerprint
from tracelake.environments.from_git.drops import Unfit
from tracelake.environments.from_git.fix import Fix, belongs_to_tests, steers_tests
from tracelake.environments.from_git.history import Commit, History, Listing
from tracelake.environments.from_git.libraries import Libraries
from tracelake.environments.from_git.options import Options
from tracelake.environments.from_git.project import read_project
from tracelake.environments.from_git.prompt import is_prose, prompt_of
from tracelake.environments.from_git.splitting import Footprint
from tracelake.sandbox.jail.tree import Tree

_MAX_FIX_FILES = 50
_MAX_PATCH_BYTES = 256 * 1024


@dataclass(frozen=True)
class Candidate:
    fix: Fix
    prompt: str
    left_out: dict[str, str]
    footprint: Footprint


def candidate(commit: Commit, history: History, libraries: Libraries, options: Options) -> Candidate:
    """Raises Unfit."""
    _screen_message(commit, history, options)
    old, new = history.listing(commit.parents[0]), history.listing(commit.id)
    changed = _changed_outside_tests(old, new, options)
    if len(patch := history.patch(commit, changed)) > _MAX_PATCH_BYTES:
        raise Unfit("too large", f"its patch is over {_MAX_PATCH_BYTES // 1024} KiB")
    start, end = history.files(old), history.files(new)
    hidden = {name: entry for name, entry in end.items() if steers_tests(name, options)}
    project = read_project(end)
    fix = Fix(start | project.generated(start | end), hidden, patch, {}, options.for_tests)
    prompt = prompt_of(commit.message, fix, {name: end[name] for name in changed if name in end})
    fix = replace(fix, libraries=libraries.of(project, hidden, _modules(start | end, options)))
    left_out = {str(as_text(name)): fault for name, item in old.items() if (fault := item.fault(name))}
    written = frozenset(f"{name} {new[name].id}" for name in changed if name in new and not is_prose(name))
    before = frozenset(f"{name} {item.id}" for name, item in old.items())
    return Candidate(fix, prompt, left_out, Footprint(_change_of(patch), before, written))


def _screen_message(commit: Commit, history: History, options: Options) -> None:
    if len(commit.parents) > 1:
        raise Unfit("merge")
    if not re.search(options.grep, commit.message, re.IGNORECASE | re.MULTILINE):
        raise Unfit("message does not match")
    if not commit.parents:
        raise Unfit("no parent", "the clone is shallow; `git fetch --unshallow` gets the rest" * history.is_shallow)


def _changed_outside_tests(old: Listing, new: Listing, options: Options) -> list[str]:
    changed = sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))
    others = [name for name in changed if not belongs_to_tests(name, options)]
    if others == changed:
        raise Unfit("changes no test")
    if all(is_prose(name) or steers_tests(name, options) for name in others):
        raise Unfit("changes no code")
    for name in changed:
        for item in filter(None, (old.get(name), new.get(name))):
            if fault := item.fault(name):
                raise Unfit("unsupported file", f"{name}: {fault}")
    if len(others) > _MAX_FIX_FILES:
        raise Unfit("too large", f"it changes more than {_MAX_FIX_FILES} files")
    return others


def _modules(files: Tree, options: Options) -> set[str]:
    """The top-level ones."""
    roots = [posixpath.normpath(each) for each in options.python_path]
    names = (name.removeprefix(f"{root}/") for root in roots for name in files)
    return {found[1] for name in names if (found := re.fullmatch(r"(\w+)(\.py|/__init__\.py)", name))}


def _change_of(patch: bytes) -> str:
    sections = re.split(r"^diff --git ", patch.decode(errors="replace"), flags=re.MULTILINE)
    code = "".join(each for each in sections if not is_prose(each.partition("\n")[0].rstrip('"')))
    lines = re.findall(r"^(?!\+\+\+ |--- )[-+].*", code, re.MULTILINE)
    return fingerprint(["".join(line.split()) for line in lines] or code)
