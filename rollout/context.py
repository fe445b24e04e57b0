"""What the episodes of one driver have in common."""

from dataclasses import dataclass, field
from functools import cached_property

from tracelake.core.masking import Masker
from tracelake.rollout.config import Budget
from tracelake.rollout.incidents import Announcer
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
    dataset: str | None = None
    in_memory: bool = False
    """For episodes that only check an environment. They stay out of the log, but their incidents do not."""
    breaches: dict[str, str] = field(default_factory=dict)
    """By environment, an episode that crossed its boundary. Its other episodes then stop."""
    _warned: set[str] = field(default_factory=set)

    def warn_once(self, place: str, cause: str, what: str = "an episode failed and gets no reward") -> None:
        """A broken environment may fail thousands of episodes alike."""
        if not self.in_memory and place not in self._warned:
            self._warned.add(place)
            self.announce(f"warning: {what} ({place}): {cause}")

    @cached_property
    def journal(self) -> Journal:
        return self.home.journal()

    @cached_property
    def canaries(self) -> Canaries:
        return Canaries(self.home)

    @cached_property
    def masker(self) -> Masker:
        return self.home.masker.also(self.canaries.tokens)
