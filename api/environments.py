"""Playing and checking environments."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from tracelake.api.reader import Reader
from tracelake.core.errors import BadInput
from tracelake.core.files import validated
from tracelake.core.progress import Progress
from tracelake.environments.from_git.building import Built, build
from tracelake.environments.from_git.options import Options
from tracelake.lakehouse.lake import Lake
from tracelake.replay.sources import Sources
from tracelake.rollout.agents.scripted import ActionsAgent, ReferenceAgent
from tracelake.rollout.config import Budget
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.episode import Episode
from tracelake.rollout.hosting import Host
from tracelake.rollout.playing import play_tasks
from tracelake.rollout.validation import Result, Validation
from tracelake.sandbox.environment import Environment
from tracelake.sandbox.gate import Approver
from tracelake.sandbox.registry import environment_names, load_environment
from tracelake.sandbox.scope import SignedScope
from tracelake.stream.episode_events import ToolCall
from tracelake.stream.episode_record import EpisodeRecord

Env = Environment | str | Path
"""An object, an installed name, MODULE:CLASS, FILE.py:CLASS, or a folder: of Harbor tasks, or from `from_git`."""
_MANY_TURNS = 1000


def from_git(
    repository: str | Path,
    out: str | Path,
    options: Mapping[str, object],
    progress: Progress,
    note: Callable[[str], None],
) -> Built:
    """It needs no home."""
    chosen = validated(Options, options, "from-git")
    return build(Path(repository).expanduser(), Path(out).expanduser(), chosen, progress, note)


class Environments(Reader):
    def from_git(self, repository: str | Path, out: str | Path, **options: object) -> Built:
        """Make tasks from a repository's fixes. The folder `out` then names an environment."""
        return from_git(repository, out, options, self._progress, self._note)

    def add_environment(self, env: Env) -> Environment:
        """Let this home's episodes and runs name one that is not installed. Using an object does so too."""
        environment = env if isinstance(env, Environment) else self._load(env)
        if not isinstance(name := getattr(environment, "name", None), str):
            raise BadInput(f"{type(environment).__name__} needs a `name`")
        if (
            name not in self._given
            and name in environment_names()
            and type(load_environment(name)) is not type(environment)
        ):
            self._note(f"warning: {type(environment).__name__} takes the place of the installed environment {name}")
        self._given[name] = environment
        return environment

    def play(
        self,
        env: Env,
        task_id: str,
        *,
        budget: Budget | Mapping[str, int] | None = None,
        policy: str = "external",
        approver: Approver | None = None,
    ) -> Episode:
        """An episode for your own loop to drive, in a `with` block. It is recorded under the version `policy`."""
        return self.host(env, budget=budget, approver=approver).episode(task_id, policy)

    def host(
        self, env: Env, *, budget: Budget | Mapping[str, int] | None = None, approver: Approver | None = None
    ) -> Host:
        """For many such episodes, on any threads."""
        environment = self._load(env)
        limits = validated(Budget, budget or {}, "budget").enough_for([environment])
        context = EpisodeContext(self.home, self._note, budget=limits, approver=approver, breaches=self._breaches)
        return Host(self._lake, context, environment)

    def play_script(
        self,
        env: Env,
        task_id: str,
        calls: Sequence[ToolCall] | None = None,
        *,
        scope: SignedScope | None = None,
        approver: Approver | None = None,
    ) -> EpisodeRecord:
        """Play these calls, or else the reference solution."""
        environment = self._load(env)
        budget = Budget(turns=max(len(calls or ()) + 1, _MANY_TURNS))
        context = EpisodeContext(self.home, self._note, budget=budget, scope=scope, approver=approver)
        agent = ReferenceAgent() if calls is None else ActionsAgent(calls)
        with self._writing() as lake:
            [record] = play_tasks(lake, context, environment, agent, [task_id])
        return record

    def validate(self, env: Env, tasks: int = 4) -> list[Result]:
        """Check it without a model, on so many tasks of each split and one with each tag."""
        name = self._name_of(env)
        context = EpisodeContext(self.home, self._note, budget=Budget(turns=_MANY_TURNS))
        with self._writing() as lake:
            return list(Validation(lake, context, self._given.get(name, name), tasks).results())

    @cached_property
    def _given(self) -> dict[str, Environment]:
        return {}

    @cached_property
    def _given_agents(self) -> dict[str, object]:
        return {}

    @cached_property
    def _breaches(self) -> dict[str, str]:
        return {}

    def _sources(self, lake: Lake | None = None) -> Sources:
        return Sources(lake or self._lake, self._given, self._given_agents)

    def _load(self, env: Env) -> Environment:
        name = self._name_of(env)
        return self._sources().load(name)

    def _name_of(self, env: object) -> str:
        if isinstance(env, str | Path):
            return str(env)
        if not isinstance(env, Environment):
            raise BadInput(f"{env!r} is no environment; give an instance of Environment, or a name")
        return self.add_environment(env).name

    def _with_names(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """A config holds an object's name, and a path as text."""
        others = {key: value for key, value in settings.items() if key != "environment"}
        if callable(function := others.get("agent")):
            named_by = getattr(function, "func", function)
            others["agent"] = name = (
                f"{named_by.__module__}:{getattr(named_by, '__qualname__', type(named_by).__name__)}"
            )
            self._given_agents[name] = function
        named: dict[str, Any] = to_jsonable_python(others, fallback=_plain)
        if (env := settings.get("environment")) is not None:
            several = env if isinstance(env, list | tuple) else [env]
            named["environment"] = env if isinstance(env, str) else [*map(self._name_of, several)]
        return named


def _plain(value: Any) -> object:
    """NumPy's numbers become Python's. Anything else is then refused under its own key."""
    return value.tolist() if hasattr(value, "tolist") else repr(value)
