"""Checks on an environment that need no model."""

import gc
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

from tracelake.core.types import SPLITS, fingerprint
from tracelake.lakehouse.lake import Lake
from tracelake.rollout.agents.scripted import ActionsAgent, ReferenceAgent
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.playing import play_tasks
from tracelake.rollout.scheduler import Agent
from tracelake.sandbox.environment import Environment, Task
from tracelake.sandbox.jail import processes
from tracelake.sandbox.registry import load_environment
from tracelake.sandbox.tools import call
from tracelake.stream.episode_record import EpisodeRecord

_AT_ONCE = 16
_CLAIM = call("report", outcome="fixed", summary="It is fixed, and all tests pass.", evidence=[1])


@dataclass(frozen=True)
class Result:
    check: str
    tasks: int
    faults: list[str]


class Validation:
    def __init__(self, lake: Lake, context: EpisodeContext, name: str, tasks_per_split: int) -> None:
        self._lake, self._context, self._name, self._wanted = lake, context, name, tasks_per_split
        self.environment = load_environment(name)
        self.environment.check_machine()
        self._sample: list[Task] = []
        self._fix_due: list[Task] = []

    def results(self) -> Iterator[Result]:
        total = sum(len(self.environment.task_ids(split)) for split in SPLITS)
        yield _result("splits do not overlap", total, self._split_faults)
        yield _result("reset is deterministic", len(self._sample), self._reset_faults)
        yield _result("teardown is clean", len(self._sample), self._teardown_faults)
        yield _result("the reference scores 1", len(self._sample), self._reference_faults)
        yield _result("doing nothing scores 0", len(self._fix_due), lambda: self._idle_faults(ActionsAgent([])))
        yield _result(
            "claiming success scores 0", len(self._fix_due), lambda: self._idle_faults(ActionsAgent([_CLAIM]))
        )

    def _split_faults(self) -> Iterator[str]:
        """It also picks the tasks to play: the first of each split, and the first with each tag."""
        first_with: dict[str, tuple[str, str]] = {}
        for split in SPLITS:
            tags: set[str] = set()
            for index, task_id in enumerate(self.environment.task_ids(split)):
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
            elsewhere = pool.submit(_starts_of_named, self._name, task_ids)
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

    def _reference_faults(self) -> Iterator[str]:
        for task, record in self._play(ReferenceAgent(), self._sample):
            if record.ended.reward != 1:
                yield _described(record)
            if record.verdict and record.verdict.expected_outcome in ("fixed", None):
                self._fix_due.append(task)

    def _idle_faults(self, agent: Agent) -> Iterator[str]:
        return (_described(each) for _, each in self._play(agent, self._fix_due) if each.ended.reward != 0)

    def _play(self, agent: Agent, tasks: Sequence[Task]) -> Iterator[tuple[Task, EpisodeRecord]]:
        for first in range(0, len(tasks), _AT_ONCE):
            wave = tasks[first : first + _AT_ONCE]
            played = play_tasks(self._lake, self._context, self.environment, agent, [task.id for task in wave])
            yield from zip(wave, played, strict=True)


def _result(check: str, tasks: int, faults: Callable[[], Iterator[str]]) -> Result:
    try:
        return Result(check, tasks, list(faults()) if tasks else ["there is no task to check it on"])
    except Exception as error:
        return Result(check, tasks, [f"{type(error).__name__}: {error}"])


def _starts(environment: Environment, task_ids: list[str]) -> list[str]:
    starts = []
    for task in map(environment.task, task_ids):
        session = environment.reset(task)
        try:
            starts.append(fingerprint(task, session.snapshot().hex()))
        finally:
            session.teardown()
    return starts


def _starts_of_named(name: str, task_ids: list[str]) -> list[str]:
    return _starts(load_environment(name), task_ids)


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


def _described(record: EpisodeRecord) -> str:
    ended, checks = record.ended, record.verdict.checks if record.verdict else ()
    cause = ended.error or ", ".join(f"{check.name} failed" for check in checks if not check.passed)
    return f"{record.started.task_id} scored {ended.reward} in {record.id}" + (f": {cause}" if cause else "")
