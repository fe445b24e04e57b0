"""What the episodes of one worker have in common."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from tracelake.core.masking import Masker
from tracelake.rollout.config import Budget
from tracelake.rollout.incidents import Announcer, IncidentReporter
from tracelake.sandbox.containment import Canaries
from tracelake.sandbox.gate import Approver
from tracelake.sandbox.scope import SignedScope
from tracelake.stream.home import Home
from tracelake.stream.journal import Journal
from tracelake.stream.reward import RewardWeights


@dataclass(frozen=True)
class EpisodeContext:
    home: Home
    announce: Announcer
    run_id: str | None = None
    budget: Budget = Budget()  # noqa: RUF009
    weights: RewardWeights = RewardWeights()  # noqa: RUF009
    scope: SignedScope | None = None
    """Stands in for each task's own scope."""
    approver: Approver | None = None
    worker: str | None = None
    """The process's name in a fleet."""

    def changed(self, **changes: Any) -> Self:
        """It shares this one's journal and canaries."""
        other = replace(self, **changes)
        vars(other).update(journal=self.journal, canaries=self.canaries, masker=self.masker)
        return other

    @cached_property
    def journal(self) -> Journal:
        return self.home.journal()

    @cached_property
    def canaries(self) -> Canaries:
        return Canaries(self.home)

    @cached_property
    def masker(self) -> Masker:
        return self.home.masker.also(self.canaries.tokens)

    @cached_property
    def incidents(self) -> IncidentReporter:
        return IncidentReporter(self.journal, self.run_id, self.announce, self.home.settings.containment.webhook)
