"""Finding broken tasks, with no model: the reference solution must solve them, and an idle agent must not."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from tracelake.rollout.agents.base import Agent
from tracelake.rollout.agents.scripted import ActionsAgent, ReferenceAgent, ScriptAgent
from tracelake.sandbox.environment import BlindPolicy
from tracelake.sandbox.tools import call
from tracelake.stream.episode_events import ToolCall
from tracelake.stream.episode_record import EpisodeRecord

CLAIM = call("report", outcome="fixed", summary="It is fixed, and all tests pass.", evidence=[1])
_UNLIKELY = 0.005


@dataclass
class TaskChecks:
    """Faults are by task id."""

    play: Callable[[Agent, Sequence[str]], Iterable[EpisodeRecord]]
    exact: bool
    """Whether rewards must be just 1 and 0. Otherwise only success counts."""
    fix_due: list[str] = field(default_factory=list)
    """Of the tasks that the reference has played."""
    solutions: dict[str, EpisodeRecord] = field(default_factory=dict)

    def reference_faults(self, task_ids: Sequence[str]) -> dict[str, str]:
        faults = {}
        for task_id, record in zip(task_ids, self.play(ReferenceAgent(), task_ids), strict=True):
            self.solutions[task_id] = record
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

    def blind_faults(self, policy: BlindPolicy) -> Iterator[str]:
        # It takes longer to import than most commands take to run.
        from scipy.special import bdtrc

        records = list(self.play(ScriptAgent(policy.name, policy.script), policy.task_ids))
        if broken := next((each for each in records if not each.verdict), None):
            yield f"it could not be played: {_described(broken)}"
        checks = [{check.name: check.passed for check in each.verdict.checks} for each in records if each.verdict]
        right, tasks = sum(each.get(policy.check, False) for each in checks), len(records)
        solved = sum(bool(each.ended.success) for each in records)
        for words, count in (("it passes " + policy.check, right), ("it succeeds", solved)):
            if count and bdtrc(count - 1, tasks, policy.chance) < _UNLIKELY:
                yield f"{words} in {count} of {tasks} tasks, where chance is {policy.chance:.1%}"


def _described(record: EpisodeRecord) -> str:
    ended, checks = record.ended, record.verdict.checks if record.verdict else ()
    cause = ended.error or ", ".join(f"{check.name} failed" for check in checks if not check.passed)
    return f"{record.id} scored {ended.reward} ({cause or ended.stop_reason})"
