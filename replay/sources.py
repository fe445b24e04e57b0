"""Finding the installed environment and task that a recorded episode came from."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tracelake.core.errors import BadInput
from tracelake.lakehouse.lake import Lake
from tracelake.sandbox.environment import Environment, Task
from tracelake.sandbox.registry import environment_names, load_environment
from tracelake.stream.episode_record import EpisodeRecord


class Unavailable(Exception):
    """Why an episode cannot be worked on again."""


class Missing(Unavailable):
    """Its record, or what it ran on, should be there and is not."""


class Sources:
    def __init__(self, lake: Lake, folders: Sequence[Path] = ()) -> None:
        """`folders` are Harbor folders. Those that this home's runs used are found without being named."""
        self._lake = lake
        self._loaded: dict[str, Environment | None] = {}
        for folder in folders:
            self._add(str(folder))

    def environment(self, name: str | None) -> Environment:
        if name and name not in self._loaded:
            self._loaded[name] = None
            for source in [name] if name in environment_names() else self._folders_of_runs():
                with suppress(BadInput):
                    self._add(source)
        if not (environment := self._loaded.get(name or "")):
            raise Missing(f"environment {name} is not installed")
        return environment

    def task(self, environment_name: str | None, task_id: str | None) -> Task:
        try:
            return self.environment(environment_name).task(task_id or "")
        except KeyError:
            raise Missing(f"{environment_name} no longer has the task") from None

    def of(self, record: EpisodeRecord | None) -> tuple[EpisodeRecord, Environment, Task]:
        if record is None:
            raise Missing("its events do not verify; see `tracelake audit`")
        started, ended = record.started, record.ended
        if started.scope is None or started.split is None:
            raise Unavailable("it ran on a user's own files or tools")
        if ended.contained is False:
            raise Unavailable("it is quarantined")
        if ended.status in ("failed", "abandoned") or ended.error:
            raise Unavailable("its infrastructure failed")
        task = self.task(started.environment, started.task_id)
        return record, self.environment(started.environment), task

    def _add(self, source: str) -> None:
        environment = load_environment(source)
        self._loaded[environment.name] = environment

    def _folders_of_runs(self) -> list[str]:
        configs = (json.loads(row["config"]) for row in self._lake.rows("runs", "SELECT config FROM runs"))
        names = {name for config in configs for name in config.get("environment", ()) if isinstance(name, str)}
        return sorted(name for name in names if Path(name).is_absolute() and Path(name).is_dir())
