"""Training a run again from the log's record of each update, and comparing the checkpoints."""

import math
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch
from safetensors.torch import load_file

from tracelake.core.errors import BadInput, TracelakeError
from tracelake.core.progress import Progress
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.run_history import Version
from tracelake.policy import checkpoints
from tracelake.policy.checkpoint_files import CheckpointFiles
from tracelake.policy.model import threads_restored
from tracelake.stream.control_events import PublishedPolicy, UpdateCommitted
from tracelake.training.checkpoints import check_training_state
from tracelake.training.plan import training_run
from tracelake.training.platform import this_platform
from tracelake.training.reproduction.retraining import Retrainer

Verdict = Literal["identical", "close", "differs", "damaged", "unchecked"]


@dataclass(frozen=True)
class Outcome:
    step: int
    stage: str
    verdict: Verdict
    distance: float | None = None
    """From the stored weights, as a share of how far training moved since the last checkpoint that was agreed on."""
    restored: bool = False


@dataclass
class Reproduced:
    steps: list[Outcome] = field(default_factory=list)
    platform_differences: dict[str, list[str | None]] = field(default_factory=dict)
    """By name: then, and now."""

    @property
    def passed(self) -> bool:
        lasts = {each.stage: each.verdict for each in self.steps}
        return (
            all(each.verdict not in ("differs", "damaged") for each in self.steps) and "unchecked" not in lasts.values()
        )


def reproduce(
    lake: Lake, run_id: str, tolerance: float, threads: int | None, progress: Progress, restore: Collection[int] = ()
) -> Reproduced:
    """`restore` names steps to put back although `checkpoints.keep` removed them."""
    if unknown := set(restore) - {
        step for step, each in training_run(lake, run_id)[0].versions.items() if each.run_id == run_id
    }:
        raise BadInput(f"--restore: run {run_id} made no step {min(unknown)}")
    wanted = [(run_id, step) for step in restore]
    with _scratch(lake.home.path) as scratch:
        return _Reproduction(lake, scratch, tolerance, threads, progress, wanted).of(run_id)


def bring_back(lake: Lake, version: Version, progress: Progress) -> None:
    """Rebuild a checkpoint that its run removed by default, so that any step can still be named."""
    step = version.policy.step
    if not CheckpointFiles(lake.home).exists(version.policy.path):
        history, config = training_run(lake, version.run_id)
        if config.checkpoints.keep == "auto" and not config.checkpoints.keeps(step, len(history.versions)):
            with _scratch(lake.home.path) as scratch:
                _Reproduction(lake, scratch, 0, None, progress, [(version.run_id, step)]).of(version.run_id, step)


@contextmanager
def _scratch(home: Path) -> Iterator[Path]:
    """In the home, so that checkpoints can be linked in and out rather than copied."""
    with threads_restored(), tempfile.TemporaryDirectory(dir=home, prefix=".reproduce-") as scratch:
        yield Path(scratch)


@dataclass
class _Reproduction:
    lake: Lake
    scratch: Path
    tolerance: float
    threads: int | None
    progress: Progress
    restore: Collection[tuple[str, int]]

    def of(self, run_id: str, last_step: int | None = None) -> Reproduced:
        history, config = training_run(self.lake, run_id)
        own = [
            version
            for step, version in sorted(history.versions.items())
            if version.run_id == run_id and (last_step is None or step <= last_step)
        ]
        if not own:
            raise TracelakeError(f"run {run_id} has published no checkpoint of its own")
        retrainer, result = Retrainer(self.lake, history, config, self.scratch, self._fetch), Reproduced()
        updates = _by_step(history.updates(self.lake, own), [each.policy.step for each in own if each.policy.step])
        by_name = {each.policy.policy_version: each for each in history.versions.values()}
        stage_ends = [history.latest(stage) for stage in ("start", "sft", "rl", "sft_continued")]
        anchors: dict[str, Version | None] = {}
        for version in own:
            policy, parent = version.policy, by_name.get(version.policy.parent or "")
            then = history.platforms.get(policy.attempt, {})
            threads = self.threads or int(then.get("threads", 0))
            retrainer.rebuild(version, parent, next(updates) if policy.step else None, threads)
            now = this_platform(config.device)
            differences = {name: [then.get(name), value] for name, value in now.items() if then.get(name) != value}
            result.platform_differences |= differences
            anchor = anchors.pop(policy.parent or "", parent)
            keep = config.checkpoints.keeps(policy.step, len(history.versions)) or version in stage_ends
            keep = keep or (run_id, policy.step) in self.restore
            # A GPU adds up gradients in no fixed order, so even the same one rounds differently each time.
            outcome = self._compare(version, anchor, exact=not differences and now["device"] == "cpu", restore=keep)
            parted = outcome.verdict not in ("identical", "damaged")
            if parted and self._link_stored(version):
                retrainer.forget()
            elif parted:
                anchors[policy.policy_version] = anchor
            for spent in (parent, anchor):
                if spent and spent not in (*stage_ends, *anchors.values()):
                    shutil.rmtree(self.scratch / spent.policy.path, ignore_errors=True)
            result.steps.append(outcome)
            self.progress(f"reproducing {run_id}", len(result.steps), len(own), outcome.verdict)
        return result

    def _compare(self, version: Version, anchor: Version | None, *, exact: bool, restore: bool) -> Outcome:
        policy = version.policy
        rebuilt, stored = self.scratch / policy.path, CheckpointFiles(self.lake.home).fetch(policy.path)
        if checkpoints.weights_hash(rebuilt) == policy.weights_hash:
            if (is_there := any(stored.glob("*.safetensors"))) and not _verifies(self.lake.home.path, policy):
                return Outcome(policy.step, policy.stage, "damaged")
            if restoring := restore and not is_there and _verifies(self.scratch, policy):
                _link(rebuilt, stored)
                CheckpointFiles(self.lake.home).keep(policy.path)
            return Outcome(policy.step, policy.stage, "identical", 0.0, restoring)
        if checkpoints.weights_hash(stored) != policy.weights_hash:
            return Outcome(policy.step, policy.stage, "differs" if exact else "unchecked")
        distance = _distance(rebuilt, stored, self.scratch / anchor.policy.path if anchor else None)
        is_close = not exact and distance <= self.tolerance
        return Outcome(policy.step, policy.stage, "close" if is_close else "differs", distance)

    def _link_stored(self, version: Version) -> bool:
        """Going on from the stored checkpoint keeps one difference from spoiling the comparison of all later ones."""
        try:
            folder = checkpoints.published_folder(self.lake.home, version.policy)
            check_training_state(self.lake.home.path, version)
        except TracelakeError:
            return False
        _link(folder, self.scratch / version.policy.path)
        return True

    def _fetch(self, version: Version, *, weights_only: bool) -> None:
        """Put another run's checkpoint into the scratch folder, rebuilding that run too if it has to."""
        policy, home = version.policy, self.lake.home.path
        if (self.scratch / policy.path).exists() or self._link_stored(version):
            return
        if weights_only and _verifies(home, policy):
            _link(home / policy.path, self.scratch / policy.path)
        elif not self.of(version.run_id, policy.step).passed:
            raise TracelakeError(f"{version.run_id}:{policy.step} is needed, but is gone and cannot be rebuilt")


def _by_step(updates: Iterator[UpdateCommitted], steps: list[int]) -> Iterator[UpdateCommitted]:
    """A resumed run's events need not lie in the lake in the order of their steps."""
    early: dict[int, UpdateCommitted] = {}
    for step in steps:
        while step not in early:
            update = next(updates)
            early[update.policy.step] = update
        yield early.pop(step)


def _verifies(home: Path, policy: PublishedPolicy) -> bool:
    with suppress(TracelakeError):
        return bool(checkpoints.verified_folder(home, policy))
    return False


def _link(folder: Path, target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(folder, target, copy_function=os.link)


def _distance(rebuilt: Path, stored: Path, before: Path | None) -> float:
    ours, theirs, start = (
        {name: each for file in sorted(folder.glob("*.safetensors")) for name, each in load_file(file).items()}
        if folder
        else {}
        for folder in (rebuilt, stored, before)
    )
    if {name: each.shape for name, each in ours.items()} != {name: each.shape for name, each in theirs.items()}:
        return math.inf
    apart = math.hypot(*(float(torch.dist(ours[name], each)) for name, each in theirs.items()))
    moved = math.hypot(*(float((each - start.get(name, 0)).norm()) for name, each in theirs.items()))
    return apart / moved if moved else math.inf
