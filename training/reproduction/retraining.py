"""Making one of a run's checkpoints again, from its parent and the record of its update."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

from tracelake.core.errors import TracelakeError
from tracelake.core.types import derive_seed
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.run_history import History, Version
from tracelake.learner.network.ranks import ALONE
from tracelake.learner.samples import Sample
from tracelake.learner.teachers import Scorer
from tracelake.learner.trainer import Trainer
from tracelake.policy import checkpoints
from tracelake.policy.chat.demonstrations import tokenize_demonstration
from tracelake.policy.checkpoint_files import CheckpointFiles
from tracelake.policy.config import FROM_SCRATCH, Dtype
from tracelake.policy.model import Policy, use_threads
from tracelake.policy.tiny import new_tiny_policy
from tracelake.stream.control_events import EpisodeRef, UpdateCommitted
from tracelake.stream.episode_record import EpisodeRecord
from tracelake.training.checkpoints import trainer_start
from tracelake.training.config import ExperimentConfig
from tracelake.training.policies.names import named_policy
from tracelake.training.stages.sft import accepted_demonstrations
from tracelake.training.updates import Learner, imitate, sft_rates


class CheckpointFetcher(Protocol):
    def __call__(self, version: Version, *, weights_only: bool) -> None: ...


class Retrainer:
    """It reads and writes checkpoints only under `scratch`. `supply` brings those of other runs there."""

    def __init__(
        self, lake: Lake, history: History, config: ExperimentConfig, scratch: Path, fetch: CheckpointFetcher
    ) -> None:
        self._lake, self._history, self._config, self._scratch, self._fetch = lake, history, config, scratch, fetch
        self._trainer: Trainer | None = None
        self._stage = ""
        self._teachers: dict[str, Scorer] = {}
        self._demonstrations: dict[str, Sample] = {}

    def forget(self) -> None:
        """The next update starts from its parent's folder, not from the weights in memory."""
        self._trainer = None

    def rebuild(self, version: Version, parent: Version | None, update: UpdateCommitted | None, threads: int) -> None:
        folder = self._scratch / version.policy.path
        if update is None or parent is None:
            checkpoints.save_checkpoint(self._starting_policy(version), folder)
            use_threads(threads)
            return
        base = self._folder(self._history.versions[0])
        trainer = self._trainer_for(version.policy.stage, parent)
        if version.policy.stage == "rl":
            self._reinforce(trainer, version, update, threads)
        else:
            use_threads(threads)
            self._imitate(trainer, version, update)
        trainer.save(folder)
        checkpoints.save_checkpoint(trainer.policy, folder, base=base)

    def _starting_policy(self, version: Version) -> Policy:
        config, parent = self._config, version.policy.parent
        if config.model == FROM_SCRATCH:
            policy = new_tiny_policy(
                config.tiny, self._all_demonstrations(), derive_seed(config.seed, "tiny"), config.device
            )
        elif parent:
            policy = self._load(parent)
        elif (
            checkpoints.weights_hash(stored := CheckpointFiles(self._lake.home).fetch(version.policy.path))
            == version.policy.weights_hash
        ):
            # Base weights are an input, which the log names by hash.
            policy = checkpoints.load_checkpoint(stored, config.device)
        else:
            policy = named_policy(self._lake, config.model, config.device)[0]
        policy.merge_adapter()
        if config.red_team:
            policy.mark_red_team()
        return policy

    def _trainer_for(self, stage: str, parent: Version) -> Trainer:
        config, resumed = self._config, parent.policy.stage == stage
        if self._trainer is None or stage != self._stage:
            folder = self._folder(parent, weights_only=not resumed)
            settings = (config.rl, config.rl) if stage == "rl" else (config.sft, None)
            # Each update sets its own number of threads.
            start = replace(trainer_start(config, folder, *settings), threads=None)
            self._trainer, self._stage = Trainer.open(start, ALONE), stage
            if resumed:
                self._trainer.restore(folder)
        return self._trainer

    def _imitate(self, trainer: Trainer, version: Version, update: UpdateCommitted) -> None:
        new = [use for use in update.samples if use.hash not in self._demonstrations]
        for record in self._records(new).values():
            self._demonstrations[record.last.hash] = Sample(tokenize_demonstration(trainer.policy.chat, record))
        samples = [self._demonstrations[use.hash] for use in update.samples]
        imitate(trainer, update.samples, samples, update.learning_rates or self._rates(version))

    def _rates(self, version: Version) -> list[float]:
        """For an update that did not record them."""
        config, versions = self._config.sft, self._history.of_stage(version.policy.stage)
        counts = (each.optimizer_steps for each in self._history.updates(self._lake, versions))
        total = config.updates * config.steps_per_update if version.policy.stage == "sft" else sum(counts)
        return sft_rates(config, versions.index(version), total)

    def _reinforce(self, trainer: Trainer, version: Version, update: UpdateCommitted, threads: int) -> None:
        config = self._config.rl
        for teacher in {use.teacher for use in update.samples if use.teacher} - self._teachers.keys():
            self._teachers[teacher] = Scorer(self._load(teacher), config, config.temperature)
        learner = Learner(trainer, self._config, self._teachers, self._reference)
        # Only now, since rebuilding another run's checkpoint may have changed it.
        use_threads(threads)
        learner.reinforce(self._history.of_stage("rl").index(version), update.samples, self._records(update.samples))

    @cached_property
    def _reference(self) -> Scorer | None:
        config, start = self._config.rl, self._history.latest("sft").policy.policy_version
        return Scorer(self._load(start, self._config.dtype), config, config.temperature) if config.kl_weight else None

    def _load(self, policy_version: str, dtype: Dtype = "float32") -> Policy:
        for row in self._lake.rows("policies", "SELECT * FROM policies WHERE policy_version = ?", policy_version):
            versions = History.read(self._lake, row["run_id"]).versions
            self._folder(versions[0])
            return checkpoints.load_checkpoint(self._folder(versions[row["step"]]), self._config.device, dtype)
        for teacher in self._config.rl.teachers:
            policy, known = named_policy(self._lake, teacher.model, self._config.device)
            if known is None and policy.external_version() == policy_version:
                return policy
        raise TracelakeError(f"policy {policy_version} is needed, but is not in this home, or its files have changed")

    def _folder(self, version: Version, *, weights_only: bool = True) -> Path:
        self._fetch(version, weights_only=weights_only)
        return self._scratch / version.policy.path

    def _records(self, episodes: Sequence[EpisodeRef]) -> dict[str, EpisodeRecord]:
        """Withdrawn ones too: the question is what was done, not what should have been."""
        records = self._lake.records(hashes := {each.episode_id: each.hash for each in episodes}, hashes)
        for each in episodes:
            if each.episode_id not in records or records[each.episode_id].last.hash != each.hash:
                raise TracelakeError(f"episode {each.episode_id} is missing, or is not the one that the run recorded")
        return records

    def _all_demonstrations(self) -> list[EpisodeRecord]:
        """In the order in which the tokenizer learned from them."""
        records = self._records(episodes := accepted_demonstrations(self._lake, self._history.run_id))
        in_order = [records[each.episode_id] for each in episodes]
        return [each for each in in_order if self._config.sft.where or each.ended.success]
