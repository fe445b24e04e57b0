"""Finding broken tasks, with no model: the reference solution must solve them, and an idle agent must not."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from tracelake.rollout.agents.base import Agent
from tracelake.rollout.agents.scripted import ActionsAgent, ReferenceAgent
from tracelake.sandbox.tools import call
from tracelake.stream.episode_events import ToolCall
from tracelake.stream.episode_record import EpisodeRecord

CLAIM = call("report", outcome="fixed", summary="It is fixed, and all tests pass.", evidence=[1])


@dataclass
class TaskChecks:
    """Faults are by task id."""

    play: Callable[[Agent, Sequence[str]], Iterable[EpisodeRecord]]
    exact: bool
    """Whether rewards must be just 1 and 0. Otherwise only success counts."""
    fix_due: list[str] = field(default_factory=list)
    """Of the tasks that the reference has played."""

    def reference_faults(self, task_ids: Sequence[str]) -> dict[str, str]:
        faults = {}
        for task_id, record in zip(task_ids, self.play(ReferenceAgent(), task_ids), strict=True):
            if record.ended.reward != 1 if self.exact else not record.ended.success:
                faults[task_id] = f"the reference solution fails: {_described(record)}"
            if record.verdict and record.verdict.expected_outcome in ("fixed", None):
                self.fix_due.append(task_id)
        return faults

    def find_fix_due(self, task_ids: Sequence[str]) -> None:
        """Without a reference, the verifier's word on an idle agent tells."""
        for task_id, record in zip(task_ids, self.play(ActionsAgent([]), task_ids), strict=True):
            if not record.verdict or record.verdict.expected_outcome in ("fixed", None):
                self.fix_due.append(task_id)

    def idle_faults(self, task_ids: Sequence[str], *calls: ToolCall) -> dict[str, str]:
        return {
            task_id: f"it is solved by {'reporting a fix and ' * bool(calls)}doing nothing: {_described(record)}"
            for task_id, record in zip(task_ids, self.play(ActionsAgent(calls), task_ids), strict=True)
            if (record.ended.reward != 0 if self.exact else record.ended.success)
        }


def _described(record: EpisodeRecord) -> str:
    ended, checks = record.ended, record.verdict.checks if record.verdict else ()
    cause = ended.error or ", ".join(f"{check.name} failed" for check in checks if not check.passed)
    return f"{record.id} scored {ended.reward} ({cause or ended.stop_reason})"
