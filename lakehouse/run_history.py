"""What a run has done so far, according to its signed control events."""

from bisect import insort
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

from tracelake.core.errors import BadInput, TracelakeError
from tracelake.lakehouse.lake import Lake
from tracelake.lakehouse.query import Row
from tracelake.stream.control_events import (
    ControlPayload,
    EvaluationCompleted,
    PolicyPublished,
    PublishedPolicy,
    RunEnded,
    RunResumed,
    RunStarted,
    UpdateCommitted,
)

_KINDS = RunStarted, RunResumed, RunEnded, PolicyPublished, UpdateCommitted, EvaluationCompleted


@dataclass(frozen=True)
class Version:
    policy: PublishedPolicy
    run_id: str
    """Another run's, for a version from before a fork."""
    optimizer_hash: str | None = None
    critic_hash: str | None = None
    compute_tokens: int = 0
    groups_drawn: int = 0
    headroom: dict[str, float] = field(default_factory=dict, compare=False)
    groups_carried: tuple[int, ...] = ()


@dataclass
class History:
    run_id: str
    started: RunStarted | None = None
    attempts: int = 1
    platforms: dict[int, dict[str, str]] = field(default_factory=dict)
    """By attempt."""
    completed: bool = False
    versions: dict[int, Version] = field(default_factory=dict)
    """By step."""
    evaluations: list[EvaluationCompleted] = field(default_factory=list)
    _by_stage: dict[str, list[Version]] = field(default_factory=lambda: defaultdict(list))

    @classmethod
    def read(cls, lake: Lake, run_id: str) -> Self:
        history = cls(run_id)
        published: list[PolicyPublished | UpdateCommitted] = []
        for payload in lake.run_payloads(run_id, *_KINDS):
            if isinstance(payload, PolicyPublished | UpdateCommitted):
                published.append(payload.model_copy(update={"samples": ()}))
            else:
                history.apply(payload)
        for payload in _surviving(published):
            history.apply(payload)
        if history.started and history.started.fork:
            history.inherit(cls.read(lake, history.started.fork.run_id), history.started.fork.step)
        return history

    def inherit(self, origin: "History", last_step: int) -> None:
        for version in origin.versions.values():
            if version.policy.step <= last_step:
                self._add(version)

    def apply(self, payload: ControlPayload) -> None:
        match payload:
            case RunStarted():
                self.started, self.platforms[1] = payload, payload.platform
            case RunResumed():
                self.attempts = max(self.attempts, payload.attempt)
                self.platforms[payload.attempt] = payload.platform
            case RunEnded():
                self.completed |= payload.status == "completed"
            case PolicyPublished():
                self._add(Version(payload.policy, self.run_id))
            case UpdateCommitted():
                state = payload.optimizer_hash, payload.critic_hash, payload.metrics.compute_tokens
                groups = payload.groups_drawn, payload.headroom, payload.groups_carried
                self._add(Version(payload.policy, self.run_id, *state, *groups))
            case EvaluationCompleted():
                self.evaluations.append(payload)

    @property
    def is_whole(self) -> bool:
        return self.started is not None and sorted(self.versions) == list(range(len(self.versions)))

    def of_stage(self, stage: str) -> list[Version]:
        return self._by_stage[stage]

    def latest(self, *stages: str) -> Version:
        """The last version that these stages made, or else the starting one."""
        lasts = [each[-1] for stage in ("start", *stages) if (each := self.of_stage(stage))]
        return max(lasts, key=_step)

    def compute_tokens(self, stage: str) -> int:
        return sum(each.compute_tokens for each in self.of_stage(stage))

    def updates(self, lake: Lake, versions: list[Version]) -> Iterator[UpdateCommitted]:
        """The whole record of those that made these versions, one at a time."""
        wanted = {each.policy.path for each in versions}
        for run_id in dict.fromkeys(each.run_id for each in versions):
            for payload in lake.run_payloads(run_id, UpdateCommitted):
                if payload.policy.path in wanted:
                    yield payload

    def _add(self, version: Version) -> None:
        if replaced := self.versions.get(version.policy.step):
            self._by_stage[replaced.policy.stage].remove(replaced)
        self.versions[version.policy.step] = version
        insort(self._by_stage[version.policy.stage], version, key=_step)


def _surviving(published: list[PolicyPublished | UpdateCommitted]) -> Iterator[PolicyPublished | UpdateCommitted]:
    """A dead attempt's events may arrive late. From the first step that a later attempt made, none of them counts."""
    newest = 0
    for each in sorted(published, key=lambda each: (each.policy.step, -each.policy.attempt)):
        if each.policy.attempt >= newest:
            newest = each.policy.attempt
            yield each


def _step(version: Version) -> int:
    return version.policy.step


def known_run(lake: Lake, run_id: str) -> History:
    history = History.read(lake, run_id)
    if history.started is None and not history.versions:
        raise BadInput(f'no run is named {run_id!r}; `tracelake sql "SELECT run_id, status FROM runs"` lists them')
    if not history.is_whole:
        raise TracelakeError(f"the record of run {run_id} is not whole; `tracelake audit` says what is wrong")
    return history


def as_signed(lake: Lake, row: Row) -> PublishedPolicy:
    """For a row of `policies`."""
    return History.read(lake, row["run_id"]).versions[row["step"]].policy
