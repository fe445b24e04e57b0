"""A run's checkpoint folders: writing them, opening them for training, and removing old ones."""

from collections.abc import Callable
from pathlib import Path

from tracelake.core.errors import TracelakeError
from tracelake.core.types import derive_seed, fingerprint
from tracelake.lakehouse.run_history import History, Version
from tracelake.learner.config import ObjectiveConfig, OptimizerConfig
from tracelake.learner.network.ranks import Ranks
from tracelake.learner.trainer import CRITIC_FILE, OPTIMIZER_FILE, Start, Trainer
from tracelake.policy import checkpoints
from tracelake.policy.checkpoint_files import CheckpointFiles
from tracelake.policy.model import Policy
from tracelake.stream.control_events import PublishedPolicy
from tracelake.stream.home import Home
from tracelake.training.config import ExperimentConfig


class CheckpointStore:
    def __init__(self, home: Home, history: History, config: ExperimentConfig, ranks: Ranks) -> None:
        self._home, self._history, self._config, self._ranks = home, history, config, ranks
        self._files, self._swept = CheckpointFiles(home), set[int]()

    def folder(self, published: PublishedPolicy) -> Path:
        return checkpoints.published_folder(self._home, published)

    def load(self, published: PublishedPolicy) -> Policy:
        return checkpoints.load_published(self._home, published, self._config.device, self._config.dtype)

    def trainer(
        self, stage: str, start: Version, optimizer: OptimizerConfig, objective: ObjectiveConfig | None
    ) -> Trainer:
        """A stage begins with a new optimizer, and is resumed with its own."""
        folder = self.folder(start.policy)
        trainer = Trainer.open(trainer_start(self._config, folder, optimizer, objective), self._ranks)
        if start.policy.stage == stage:
            check_training_state(self._home.path, start)
            trainer.restore(folder)
        return trainer

    def save(self, policy: Policy, trainer: Trainer | None, stage: str, parent: str | None) -> Version:
        """The next step's folder, synced. It counts once an event names it."""
        history, step = self._history, len(self._history.versions)
        # A dead attempt's event may still arrive, so no later attempt writes into its folder.
        path = Path("runs", history.run_id, "checkpoints", f"{step:06}-{history.attempts}")
        folder = self._home.path / path
        if trainer:
            trainer.save(folder)
        base = self._files.fetch(history.versions[0].policy.path) if step else None
        checkpoints.save_checkpoint(policy, folder, base=base)
        self._files.keep(path.as_posix())
        weights = checkpoints.weights_hash(folder)
        published = PublishedPolicy(
            policy_version=fingerprint(history.run_id, step, parent, weights),
            parent=parent,
            step=step,
            stage=stage,
            weights_hash=weights,
            tokenizer_hash=policy.chat.tokenizer_hash,
            context_hash=checkpoints.context_hash(folder),
            path=path.as_posix(),
            attempt=history.attempts,
        )
        return Version(published, history.run_id, _file_hash(folder, OPTIMIZER_FILE), _file_hash(folder, CRITIC_FILE))

    def sweep(self, named_elsewhere: Callable[[], set[str]]) -> None:
        """The start, each stage's last and the evaluated ones always stay, as do those that workers may yet load."""
        config, history, least = self._config.checkpoints, self._history, self._config.rl.staleness + 1
        due = [
            step
            for step in history.versions.keys() - self._swept
            if not config.keeps(step, len(history.versions), least)
        ]
        needed = {each.policy_version for each in history.evaluations} | named_elsewhere() if due else set()
        for version in map(history.versions.__getitem__, due):
            self._swept.add(version.policy.step)
            stays = version is history.latest(version.policy.stage) or version.policy.policy_version in needed
            if version.run_id == history.run_id and not stays:
                self._files.remove(version.policy.path)


def trainer_start(
    config: ExperimentConfig, folder: Path, optimizer: OptimizerConfig, objective: ObjectiveConfig | None
) -> Start:
    seed = derive_seed(config.seed, "lora")
    return Start(folder, config.device, config.lora, seed, optimizer, objective, config.threads, config.dtype)


def check_training_state(home: Path, version: Version) -> None:
    folder = home / version.policy.path
    for name, expected in ((OPTIMIZER_FILE, version.optimizer_hash), (CRITIC_FILE, version.critic_hash)):
        if expected not in (None, _file_hash(folder, name)):
            way_out = f"`run --set model={version.run_id}:{version.policy.step}` starts from the weights alone"
            raise TracelakeError(f"{folder / name} is missing, or is not the file that the log names; {way_out}")


def _file_hash(folder: Path, name: str) -> str | None:
    return checkpoints.files_hash([folder / name]) if (folder / name).exists() else None
