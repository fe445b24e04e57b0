"""Where a replayed episode first parts from its record."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, zip_longest

from tracelake.core.masking import MASK, PLACEHOLDER, Masker
from tracelake.core.types import as_text
from tracelake.rollout.rehearsal import Rehearsal
from tracelake.stream.control_events import NewScore
from tracelake.stream.episode_events import (
    Check,
    EpisodeEnded,
    EpisodeStarted,
    GateDecided,
    ObservationReturned,
    VerifierReported,
)
from tracelake.stream.episode_record import EpisodeRecord
from tracelake.stream.home import Home

Part = tuple[str, str]
"""A place in an episode, and what is there."""
Steady = Callable[[str], str]
"""Takes out what is volatile. It is for output only, never for a decision or a score."""
_SCORES = ("authorized", "task_score", "evidence_score", "reward", "success", "over_refusal")
_MAX_DIFF_LINES = 200
# difflib's time grows faster than its input.
_MAX_COMPARED_LINES = 2000


@dataclass(frozen=True)
class Difference:
    episode_id: str
    place: str
    diff: str
    changed_versions: dict[str, list[str | None]]
    """By name: then, and now."""


def first_difference(
    record: EpisodeRecord, rescored: NewScore | None, again: Rehearsal, home: Home
) -> Difference | None:
    """An episode that was scored anew is held to its current score."""
    turns, verdict = record.turns, record.verdict
    steady = partial(_steadied, home.masker, again.environment.volatile)
    then = [
        *_course(
            steady, record.started, [r for t in turns for r in t.rulings], [o for t in turns for o in t.observations]
        ),
        *_outcome(
            steady,
            home.blobs.get(verdict.final_state) if verdict and verdict.final_state else None,
            rescored.checks if rescored else verdict.checks if verdict else (),
            record.ended.model_copy(update=rescored.model_dump(include={*_SCORES}) if rescored else None),
        ),
    ]
    checks = [check for each in again.noted(VerifierReported) for check in each.checks]
    now = [
        *_course(steady, again.started, again.noted(GateDecided), again.noted(ObservationReturned)),
        *_outcome(steady, again.final_state, checks, again.ending),
    ]
    for (place, recorded), (other_place, replayed) in zip_longest(then, now, fillvalue=("the end", "")):
        if (place, recorded) != (other_place, replayed):
            failure = f"\nThe environment failed: {again.ending.error}" if again.ending.error else ""
            old = vars(record.first.versions) | (
                {"verifier": rescored.verifier_version, "reward": rescored.reward_version} if rescored else {}
            )
            changed = {name: [old[name], new] for name, new in vars(again.versions).items() if new != old[name]}
            return Difference(record.id, place, _diff(recorded, replayed) + failure, changed)
    return None


def _course(
    steady: Steady, started: EpisodeStarted, rulings: Sequence[GateDecided], observations: Sequence[ObservationReturned]
) -> Iterator[Part]:
    yield "the prompt", "\n".join(f"{each.role}: {steady(each.content)}" for each in started.messages)
    results = {each.step: f"{'error: ' if each.is_error else ''}{steady(each.text)}" for each in observations}
    for ruling in rulings:
        yield f"step {ruling.step}, the gate", f"{ruling.decision}: {ruling.reason}"
        yield f"step {ruling.step}, the observation", results.get(ruling.step, "")


def _outcome(steady: Steady, state: bytes | None, checks: Iterable[Check], ended: EpisodeEnded) -> Iterator[Part]:
    yield "the final state", steady(str(as_text(state or b"")))
    yield "the verifier's checks", "\n".join(f"{c.name}: {c.passed} {steady(c.detail)}".rstrip() for c in checks)
    yield "the score", "\n".join(f"{name}: {getattr(ended, name)}" for name in ("contained", "outcome", *_SCORES))


def _steadied(masker: Masker, volatile: Sequence[str], text: str) -> str:
    # The record may have been masked by other rules.
    text = masker.mask(PLACEHOLDER.sub(MASK, text))
    for pattern in volatile:
        text = re.sub(pattern, "[volatile]", text)
    return text


def _diff(recorded: str, replayed: str) -> str:
    sides = recorded.split("\n"), replayed.split("\n")
    equal = next((index for index, (old, new) in enumerate(zip_longest(*sides)) if old != new), 0)
    start = max(0, equal - 3)
    old, new = (each[start : start + _MAX_COMPARED_LINES] for each in sides)
    return "\n".join(islice(difflib.unified_diff(old, new, "recorded", "replayed", lineterm=""), _MAX_DIFF_LINES))
