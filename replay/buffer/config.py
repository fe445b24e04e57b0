"""Settings for replaying earlier episodes."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from tracelake.core.types import Label, Score, Settings


class ReplayConfig(Settings):
    share: float = Field(default=0.25, ge=0, lt=1)
    """The part of each batch that is replayed, when enough earlier episodes exist."""
    max_lag: PositiveInt = 4
    """How many updates old an episode may be. Its stored baseline grows stale with it."""
    where: str | None = Field(default=None, min_length=1, max_length=100_000)
    """A SQL condition on `episodes`."""
    runs: tuple[Label, ...] = ()
    """Earlier runs to draw on too. Each counts as if its last update came just before this run's first."""
    capacity: PositiveInt = 200_000
    """The most episodes to choose among. The newest stay."""
    baseline: Literal["stored", "split", "mixed"] = "stored"
    priority_exponent: Score = 0.0
    """0 draws evenly, without replacement."""
    first_weight_exponent: Score = 0.4
    """How much of the priorities' bias the first update undoes. The last undoes all of it."""
    recoveries: Score = 0.0
    rare_failures: Score = 0.0
    """The parts of what is replayed that are kept for these."""
    rare_below: Score = 0.05
    """A kind of failure is rare if no more than this share of the candidates end in it."""

    @model_validator(mode="after")
    def _quotas_fit(self) -> Self:
        if self.recoveries + self.rare_failures > 1:
            raise ValueError("recoveries and rare_failures add up to more than 1")
        return self
