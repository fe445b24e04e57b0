"""What the methods of a home return, where the package that does the work has no type for it."""

from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from tracelake.lakehouse.query import Row
from tracelake.lakehouse.status import Lag
from tracelake.stream.control_events import EvaluationCompleted, ReleaseDecided
from tracelake.stream.episode_record import EpisodeRecord


@dataclass(frozen=True)
class EpisodeDetails:
    record: EpisodeRecord = field(repr=False)
    """From its signed events."""
    row: Row
    """Of `episodes`, with its current score."""
    messages: list[Row] = field(repr=False)
    """The opening ones."""
    turns: list[Row] = field(repr=False)
    steps: list[Row] = field(repr=False)
    opinions: list[Row] = field(repr=False)


@dataclass(frozen=True)
class HomeStatus:
    lag: Lag
    lake: str
    bytes: dict[str, int]
    dead_letter_errors: dict[str, int]
    lost_runs: list[Row]


class Evaluation(EvaluationCompleted):
    run_id: str
    rescoring: int
    time: datetime


@dataclass(frozen=True)
class RunResult:
    run_id: str
    """It also names the run's policy."""
    evaluations: list[Evaluation]
    report: Path
    disclosures: Row = field(repr=False)
    """All that the report says."""


@dataclass(frozen=True)
class Release:
    policy_version: str
    released: bool
    reasons: list[str]
    decision: ReleaseDecided | None = field(repr=False)
    lifted: list[str] = field(default_factory=list)
    """The thresholds that ask less than their defaults."""
    causes: list[str] = field(default_factory=list)
    """The withdrawals and re-scores that have touched it."""
    next_steps: list[str] = field(default_factory=list)
    """Commands."""
