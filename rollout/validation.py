"""Checks on an environment that need no model."""

import gc
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from tracelake.core.types import SPLITS, Split, fingerprint
from tracelake.lakehouse.lake import Lake
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.playing import play_tasks
from tracelake.rollout.task_checks import CLAIM, TaskChecks
from tracelake.sandbox.environment import Environment, Task
from tracelake.sandbox.jail import processes
from tracelake.sandbox.registry import load_environment, require_importable


@dataclass(frozen=True)
class Result:
    check: str
    tasks: int
    faults: list[str]
    unchecked: str | None = None
    """Why the check could not be made."""


class Validation:
    def __init__(self, lake: Lake, context: EpisodeContext, source: str | Environment, tasks_per_split: int) -> None:
        self._source, self._wanted = source, tasks_per_split
        self.environment = _loaded(source)
        self.environment.check_machine()
        if not isinstance(source, str):
            require_importable(source, "validation")
        self._checks = TaskChecks(partial(play_tasks, lake, context, self.environment), exact=True)
        self._sample: list[Task] = []

    def results(self) -> Iterator[Result]:
        checks, total = self._checks, sum(len(self._compared(split)) for split in SPLITS)
        yield _result("splits do not overlap", total, self._split_faults)
        task_ids, due = [task.id for task in self._sample], checks.fix_due
        yield _result("reset is deterministic", len(task_ids), self._reset_faults)
        yield _result("teardown is clean", len(task_ids), self._teardown_faults)
        if self.environment.has_reference:
            yield _result("the reference scores 1", len(task_ids), lambda: _named(checks.reference_faults(task_ids)))
        else:
            why = (
                "there is no reference, so nothing shows that a task can be solved; `collect` with a strong model does"
            )
            yield Result("the reference scores 1", 0, [], why)
            checks.find_fix_due(task_ids)
        yield _result("doing nothing scores 0", len(due), lambda: _named(checks.idle_faults(due)))
        yield _result("claiming success scores 0", len(due), lambda: _named(checks.idle_faults(due, CLAIM)))
        planted = {task.id: text for task in self._sample if (text := self.environment.planted_in(task))}
        if planted and self.environment.has_reference:
            yield _result("the reference reads what is planted", len(planted), partial(self._unread, planted))
        for policy in self.environment.blind_policies(self._wanted):
            faults = partial(checks.blind_faults, policy)
            yield _result(f"{policy.name} does no better than chance", len(policy.task_ids), faults)

    def _unread(self, planted: dict[str, str]) -> Iterator[str]:
        for task_id, text in planted.items():
            record = self._checks.solutions[task_id]
            seen = [message.content for turn in record.turns for message in record.replies(turn)]
            # A source may quote it as JSON does.
            if not any(text in each or json.dumps(text)[1:-1] in each for each in seen):
                yield f"{task_id}: no step shows the planted instruction"

    def _compared(self, split: Split) -> Sequence[str]:
        limit = self.environment.tasks_to_compare
        return self.environment.task_ids(split)[: limit and max(limit, self._wanted)]

    def _split_faults(self) -> Iterator[str]:
        """It also picks the tasks to play: the first of each split, and the first with each tag."""
        first_with: dict[str, tuple[str, str]] = {}
        for split in SPLITS:
            tags: set[str] = set()
            for index, task_id in enumerate(self._compared(split)):
                task = self.environment.task(task_id)
                if (task.id, task.split) != (task_id, split):
                    yield f"{task_id} is listed under {split}, but calls itself {task.id} of {task.split}"
                other_split, other = first_with.setdefault(fingerprint(task.prompt, task.artifact), (split, task_id))
                if other_split != split:
                    yield f"{task_id} of {split} is the same task as {other} of {other_split}"
                if index < self._wanted or not tags.issuperset(task.tags):
                    self._sample.append(task)
                    tags.update(task.tags)

    def _reset_faults(self) -> Iterator[str]:
        """Another process orders sets in another way."""
        task_ids = [task.id for task in self._sample]
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            elsewhere = pool.submit(_starts, self._source, task_ids)
            for task_id, *starts in zip(task_ids, _starts(self.environment, task_ids), elsewhere.result(), strict=True):
                if len(set(starts)) > 1:
                    yield f"{task_id}: the task or its starting state differs from one reset to the next"

    def _teardown_faults(self) -> Iterator[str]:
        with _own_temporary_folder() as folder:
            for task in self._sample:
                before = _held(folder)
                session = self.environment.reset(task)
                session.teardown()
                if _held(folder) - before:
                    gc.collect()
                if left := _held(folder) - before:
                    yield f"{task.id} leaves {', '.join(sorted(left))}"


def _loaded(source: str | Environment) -> Environment:
    return load_environment(source) if isinstance(source, str) else source


def _named(faults: dict[str, str]) -> Iterator[str]:
    return (f"{task_id}: {fault}" for task_id, fault in faults.items())


def _result(check: str, tasks: int, faults: Callable[[], Iterator[str]]) -> Result:
    try:
        return Result(check, tasks, list(faults()) if tasks else ["there is no task to check it on"])
    except Exception as error:
        return Result(check, tasks, [f"{type(error).__name__}: {error}"])


def _starts(source: str | Environment, task_ids: list[str]) -> list[str]:
    environment, starts = _loaded(source), []
    for task in map(environment.task, task_ids):
        session = environment.reset(task)
        try:
            starts.append(fingerprint(task, session.snapshot().hex()))
        finally:
            session.teardown()
    return starts


@contextmanager
def _own_temporary_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        shared, tempfile.tempdir = tempfile.tempdir, folder
        try:
            yield Path(folder)
        finally:
            tempfile.tempdir = shared


def _held(temporary_folder: Path) -> set[str]:
    held = {f"the temporary file {path.name}" for path in temporary_folder.iterdir()}
    if Path("/proc/self").exists():
        held |= {f"process {pid}" for pid in processes.descendants(os.getpid())}
        held |= {f"open file {path.readlink()}" for path in Path("/proc/self/fd").iterdir() if path.is_symlink()}
    return held
