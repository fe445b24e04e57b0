"""Going through a repository's commits, and writing the folder."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tracelake.core.errors import BadInput, TracelakeError
from tracelake.core.files import new_folder
from tracelake.core.progress import Progress
from tracelake.core.types import SPLITS, Split
from tracelake.environments.from_git.candidates import candidate
from tracelake.environments.from_git.drops import Drop, Unfit, by_reason
from tracelake.environments.from_git.fix import PROGRAMS
from tracelake.environments.from_git.folder import Index, Kept, TaskStore
from tracelake.environments.from_git.history import Commit, History
from tracelake.environments.from_git.libraries import Libraries
from tracelake.environments.from_git.options import Options
from tracelake.environments.from_git.splitting import Footprint, repeats, splits
from tracelake.environments.from_git.trial import prove
from tracelake.sandbox.jail.backends import require_bubblewrap, require_programs
from tracelake.sandbox.jail.base import UnfitFiles
from tracelake.sandbox.workspace import Workspace

_ACTIVITY = "commits"
_MAX_TESTS_NAMED = 20


@dataclass(frozen=True)
class Built:
    folder: Path
    name: str
    looked_at: int
    tasks: dict[Split, list[str]]
    dropped: list[Drop]
    reasons: dict[str, int]
    seconds: float


def build(repository: Path, out: Path, options: Options, progress: Progress, note: Callable[[str], None]) -> Built:
    """`out` appears whole or not at all, and the repository is only read."""
    began = time.monotonic()
    require_programs(PROGRAMS)
    history = History(repository)
    commits = history.commits(options.commits)
    _require_python(history, commits[0])
    if not (name := f"git/{out.resolve().name}").isprintable():
        raise BadInput(f"--out {out}: its name becomes the environment's, and must be printable")
    if file := next((each for each in out.parents if each.is_file()), None):
        raise BadInput(f"--out {out}: {file} is a file, and no folder")
    require_bubblewrap()
    with new_folder(out) as draft:
        store = TaskStore(draft)
        builder = _Builder(history, Libraries(options, note), options, store)
        looked_at = builder.go_through(commits, progress)
        if not (tasks := builder.tasks()):
            raise TracelakeError(_nothing_kept(builder.dropped))
        store.write_index(Index(name=name, python=_python_of_the_jail(), tasks=tasks, dropped=tuple(builder.dropped)))
    if left_out := {name: why for task in tasks for name, why in task.left_out.items()}:
        named = ", ".join(f"{name} ({why})" for name, why in list(left_out.items())[:5])
        note(f"warning: the workspaces lack {len(left_out)} of the repository's files, such as {named}")
    ids = {split: [task.id for task in tasks if task.split == split] for split in SPLITS}
    return Built(out, name, looked_at, ids, builder.dropped, by_reason(builder.dropped), time.monotonic() - began)


class _Builder:
    def __init__(self, history: History, libraries: Libraries, options: Options, store: TaskStore) -> None:
        self._history, self._libraries, self._options, self._store = history, libraries, options, store
        self._oldest_first: list[tuple[Commit, Kept, Footprint]] = []
        self.dropped: list[Drop] = []

    def go_through(self, commits: list[Commit], progress: Progress) -> int:
        """How many it looked at."""
        for done, commit in enumerate(commits, 1):
            try:
                self._try(commit)
            except Unfit as why:
                self._drop(commit, why)
            except UnfitFiles as error:
                self._drop(commit, Unfit("unsupported file", str(error)))
            is_enough = len(self._oldest_first) == self._options.limit
            progress(_ACTIVITY, done, done if is_enough else len(commits), self._so_far())
            if is_enough:
                break
        return done

    def tasks(self) -> tuple[Kept, ...]:
        found = self._oldest_first
        repeated = dict(repeats([footprint for *_, footprint in found]))
        for later, earlier in repeated.items():
            self._drop(found[later][0], Unfit("repeats an earlier task", found[earlier][1].id))
        kept = [task for index, (_, task, _) in enumerate(found) if index not in repeated]
        return tuple(
            task.model_copy(update={"split": each}) for task, each in zip(kept, splits(len(kept)), strict=True)
        )

    def _so_far(self) -> str:
        """A fault of the set-up drops every commit, and the user should not wait for the end to learn of it."""
        tried = (each for each in reversed(self.dropped) if each.detail)
        last = next((f"; dropped {each.commit[:7]}, {each.reason}: {each.detail[:200]}" for each in tried), "")
        return f"{len(self._oldest_first)} kept{last}"

    def _try(self, commit: Commit) -> None:
        found = candidate(commit, self._history, self._libraries, self._options)
        proof = prove(found.fix, self._options.repeats)
        task = Kept(
            commit=commit.id,
            prompt=found.prompt,
            fixed_tests=tuple(sorted(proof.fixed_tests)[:_MAX_TESTS_NAMED]),
            left_out=found.left_out,
            contents=self._store.put(found.fix, proof.due, proof.set_aside),
        )
        self._oldest_first.insert(0, (commit, task, found.footprint))

    def _drop(self, commit: Commit, why: Unfit) -> None:
        self.dropped.append(Drop(commit=commit.id, subject=commit.subject, reason=why.reason, detail=why.detail))


def _require_python(history: History, newest: Commit) -> None:
    try:
        names = history.listing(newest.id)
    except Unfit as error:
        raise BadInput(f"commit {newest.id[:12]} cannot be read: {error.detail}") from None
    if not any(name.endswith(".py") for name in names):
        raise BadInput(
            f"commit {newest.id[:12]} has no Python file; only Python projects that pytest tests are supported"
        )


def _python_of_the_jail() -> str:
    with Workspace().open() as jail:
        return jail.run('printf "%s on %s" "$(python3 -V)" "$(uname -m)"').output.decode()


def _nothing_kept(dropped: list[Drop]) -> str:
    lines = ["no commit gave a task, so nothing was written"]
    for reason, count in by_reason(dropped).items():
        first = next(each for each in dropped if each.reason == reason)
        lines.append(f"  {count} {reason}, such as {first.commit[:12]} {first.detail or first.subject}")
    return "\n".join(lines)
