"""Finding the installed environment and task that a recorded episode came from."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from tracelake.core.errors import BadInput
from tracelake.lakehouse.lake import Lake
from tracelake.sandbox.environment import Environment, Task
from tracelake.sandbox.registry import HOW_TO_GIVE, environment_names, from_the_root, load_environment
from tracelake.stream.control_events import RunStarted
from tracelake.stream.episode_record import EpisodeRecord
from tracelake.stream.home import Home


class Unavailable(Exception):
    """Why an episode cannot be worked on again."""


class Missing(Unavailable):
    """Its record, or what it ran on, should be there and is not."""


class Sources:
    def __init__(
        self, lake: Lake, given: Mapping[str, Environment] | None = None, agents: Mapping[str, object] | None = None
    ) -> None:
        """`given` are by name. The folders and classes that this home's runs used are found without being given."""
        self._lake, self.given = lake, dict(given or {})
        self.agents = dict(agents or {})
        """The outside agents that were given as functions, by name."""
        self._loaded: dict[str, Environment | None] = {**self.given}

    def load(self, source: str) -> Environment:
        """One that a config names."""
        # A config spells a name as a path if there is a folder of that name.
        given = (each for name, each in self.given.items() if source == name or source == from_the_root(name))
        environment = next(given, None) or load_environment(source)
        self._loaded[environment.name] = environment
        return environment

    def environment(self, name: str | None) -> Environment:
        """One that a record names."""
        if name and name not in self._loaded:
            for source in [name] if name in environment_names() else self._sources_of_runs():
                with suppress(BadInput):
                    if (found := load_environment(source)).name == name:
                        self._loaded[name] = found
                        break
        if not (environment := self._loaded.setdefault(name or "", None)):
            raise Missing(f"environment {name} is not installed; {HOW_TO_GIVE}")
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

    def _sources_of_runs(self) -> Iterator[str]:
        """Newest first. A colleague's config names no code that is imported unasked."""
        for event, started in reversed(self._lake.trusted([RunStarted.type])):
            is_own = event.signer == self._lake.home.key.public
            for name in map(str, vars(started)["config"].get("environment", ())):
                if (Path(name).is_absolute() and Path(name).is_dir()) or (is_own and ":" in name):
                    yield name


def secrets_of(record: EpisodeRecord, home: Home) -> dict[str, str]:
    """By placeholder."""
    if not (record.verdict and record.verdict.sealed_secrets):
        return {}
    if (content := home.unseal(record.verdict.sealed_secrets)) is None:
        raise Unavailable("its secrets are sealed, and this machine lacks the home's secret")
    return dict(json.loads(content))
