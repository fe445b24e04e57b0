"""How a policy was meant to be run. An export carries this in a file, and a home knows it from the log."""

from pathlib import Path
from typing import Self

from pydantic import Field

from tracelake.core.files import read_text, validated
from tracelake.core.types import Settings
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.run_history import History
from tracelake.policy.config import Dtype
from tracelake.rollout.config import Budget
from tracelake.training.config import ExperimentConfig

SETTINGS_FILE = "tracelake.json"
_ONE_OF_EACH_ENVIRONMENT = """
    SELECT min(episode_id) AS episode_id FROM episodes
    WHERE run_id IN (SELECT unnest(?)) AND source IN ('reference', 'model') AND NOT purged AND status != 'abandoned'
    GROUP BY environment ORDER BY environment"""


class PolicySettings(Settings):
    budget: Budget = Budget()
    temperature: float = Field(default=0.0, ge=0)
    """That of its run's evaluation."""
    dtype: Dtype = "float32"
    instructions: dict[str, str] = {}  # noqa: RUF012
    """The system prompt that it was trained under, by environment."""
    red_team: bool = False
    exported_from: str | None = None
    """A policy's version. The weights may have been merged or trained on since, so it names only an ancestor."""

    @classmethod
    def of_run(cls, lake: Lake, history: History) -> Self:
        """The prompts are the recorded ones, since an environment may have changed its own since."""
        assert history.started is not None
        config = validated(ExperimentConfig, history.started.config, f"run {history.run_id}")
        runs = sorted({history.run_id, *(each.run_id for each in history.versions.values())})
        episodes = [row["episode_id"] for row in lake.query(_ONE_OF_EACH_ENVIRONMENT, runs)]
        instructions = {
            each.started.environment: message.content
            for each in lake.records(episodes).values()
            for message in each.started.messages
            if message.role == "system" and each.started.environment
        }
        return cls(
            budget=config.budget,
            temperature=config.evaluation.temperature,
            dtype=config.dtype,
            instructions=dict(sorted(instructions.items())),
        )

    @classmethod
    def in_folder(cls, folder: Path) -> Self | None:
        file = folder / SETTINGS_FILE
        return validated(cls, read_text(file), file) if file.exists() else None

    def write(self, folder: Path) -> None:
        (folder / SETTINGS_FILE).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")
