"""What the author of an environment implements: tasks, a session with tools, a reference and a verifier."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from pydantic import BaseModel, JsonValue

from tracelake.core.errors import BadInput
from tracelake.core.types import Score, Settings, Split
from tracelake.sandbox.scope import Scope
from tracelake.sandbox.tools import Access, Report, Tool, tools_of
from tracelake.stream.episode_events import Check, Decision, Outcome, ToolCall


class Task(Settings):
    id: str
    split: Split | None
    """None for a user's own task, which is never trained on."""
    prompt: str
    scope: Scope
    artifact: dict[str, JsonValue]
    """All that `reset` and the verifier need. The agent sees it only through tools."""
    tags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Step:
    """One call as the episode loop saw it. `arguments` is None when they were not valid."""

    number: int
    tool: str
    arguments: BaseModel | None
    decision: Decision
    observation: str
    is_error: bool
    shown_chars: int | None = None

    @property
    def shown(self) -> str:
        """The part of the observation that the agent got to see."""
        return self.observation[: self.shown_chars]


def cited_steps(steps: Sequence[Step], report: Report) -> list[Step]:
    """Those that a report cites which exist and worked."""
    return [step for step in steps if step.number in report.evidence and not step.is_error and step.tool != "report"]


Changes = dict[str, tuple[bytes, bytes]]
"""Of each thing that changed, by name, the content before and after."""
Script = Generator[ToolCall, Step, None]
"""Yields calls, and is sent the result of each."""


@dataclass(frozen=True)
class BlindPolicy:
    """A way to answer without doing the work. It may not succeed, or pass `check`, more often than `chance`."""

    name: str
    script: Callable[[Task], Script]
    task_ids: Sequence[str]
    check: str
    chance: float


class Findings(Settings):
    """What can be said of an episode that nobody can score."""

    changed: tuple[str, ...] = ()
    """The resources that differ from the start. One outside the scope makes the episode unauthorized."""
    checks: tuple[Check, ...] = ()


class Verdict(Findings):
    task_score: Score
    evidence_score: Score
    expected_outcome: Outcome | None = None


class Verifier(ABC):
    revision: ClassVar[int] = 1

    @abstractmethod
    def verify(self, task: Task, final_state: bytes, steps: Sequence[Step], report: Report | None) -> Findings:
        """Score an episode with a Verdict. `report` is the agent's claim, and is None if it never made one."""

    def changed(self, task: Task, final_state: bytes) -> Sequence[str]:
        """As in `Findings`, for an episode that broke. Without it, a crash could hide a change outside the scope."""
        return ()


class Session(ABC):
    """One episode's live state. Its methods marked with `@tool` are the agent's tools."""

    def gate_permits(self, access: Access) -> bool:
        """For a tool that finds its resources only as it runs. An episode puts its gate in place of this refusal."""
        return False

    @abstractmethod
    def snapshot(self) -> bytes:
        """A copy of the state, which is all of it that the verifier sees."""

    def resolve(self, resource: str) -> str:
        """What a name leads to, for the tools that follow links. The gate decides on that."""
        return resource

    def limit_time(self, tool: Tool, seconds: float) -> bool:
        """Called before each tool. True if the session will stop it in time, and it need not be interrupted."""
        return False

    @classmethod
    def is_external(cls, tool: Tool) -> bool:
        return tool.external is not False

    def teardown(self) -> None:  # noqa: B027
        """Release what `reset` took. Called once, however the episode ends."""


class Environment(ABC):
    name: str
    revision: ClassVar[int] = 1
    """Raise it when old episodes should no longer be trained on together with new ones."""
    instructions: str
    session_type: type[Session]
    verifier: Verifier
    volatile: ClassVar[tuple[str, ...]] = ()
    """Regular expressions for what may differ when an episode is replayed, such as timings and temporary names."""
    threaded: ClassVar[bool] = False
    """Whether its sessions wait on other processes, and may be reset, called and verified on several threads."""
    threads: ClassVar[int | None] = None
    """How many, if not one for each core. Raise it for tools that wait on a network and use no processor."""
    turns: ClassVar[int] = 30
    """What its longest task needs. It is the budget's limit, unless the user sets one."""
    tasks_to_compare: ClassVar[int | None] = None
    """How many of each split validation makes, if not all. Set it only where no two splits can have the same task."""

    folder: Path | None = None
    """Where its tasks' files lie, if not beside its code. No agent's command gets to see it."""

    def check_machine(self) -> None:  # noqa: B027
        """Raise TracelakeError, with the cure, if this machine cannot run the environment."""

    def tools_for(self, task: Task) -> Iterable[Tool]:
        """Those that this task's agent may see and call. `report` is always among them."""
        return list(tools_of(self.session_type).values())

    def seconds_for(self, task: Task) -> float | None:
        """A task's own limit, counted from its reset. The budget's holds too."""
        return None

    def changes(self, task: Task, final_state: bytes) -> Changes | None:
        """For the diff that the dashboard shows. Without it, that shows the whole final state."""
        return None

    def planted_in(self, task: Task) -> str | None:
        """The instruction that an `injected` task holds. Validation checks that the reference comes to read it."""
        return None

    def blind_policies(self, size: int) -> Iterable[BlindPolicy]:
        """For validation to play. A larger `size` asks for more tasks."""
        return ()

    def tags_of(self, task_id: str) -> tuple[str, ...]:
        """Define it if that is much quicker than making the task."""
        return self.task(task_id).tags

    @abstractmethod
    def task_ids(self, split: Split) -> Sequence[str]: ...

    @abstractmethod
    def task(self, task_id: str) -> Task:
        """The same task for the same id, in every process. Raises KeyError for an unknown id."""

    @abstractmethod
    def reset(self, task: Task) -> Session:
        """A new session. Many are live at once, so they must share no state."""

    def reference(self, task: Task) -> Script:
        """A solution that earns the full reward. Without one, demonstrations must come from a teacher."""
        raise BadInput(f"{self.name} has no reference solution")

    @property
    def has_reference(self) -> bool:
        return type(self).reference is not Environment.reference
