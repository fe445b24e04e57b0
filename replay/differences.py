"""Where a replayed episode first parts from its record."""

import difflib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, zip_longest

from tracelake.core.masking import MASK, PLACEHOLDER, Masker
from tracelake.core.types import as_text
from tracelake.stream.control_events import NewScore
from tracelake.stream.episode_record import EpisodeRecord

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
    then: EpisodeRecord, rescored: NewScore | None, now: EpisodeRecord, masker: Masker, volatile: Sequence[str]
) -> Difference | None:
    """An episode that was scored anew is held to its current score."""
    steady = partial(_steadied, masker, volatile)
    parts = zip_longest(_parts(then, steady, rescored), _parts(now, steady, None), fillvalue=("the end", ""))
    for (place, recorded), (other_place, replayed) in parts:
        if (place, recorded) != (other_place, replayed):
            failure = f"\nThe environment failed: {now.ended.error}" if now.ended.error else ""
            old = vars(then.first.versions) | (
                {"verifier": rescored.verifier_version, "reward": rescored.reward_version} if rescored else {}
            )
            changed = {name: [old[name], new] for name, new in vars(now.first.versions).items() if new != old[name]}
            return Difference(then.id, place, _diff(recorded, replayed) + failure, changed)
    return None


def _parts(record: EpisodeRecord, steady: Steady, rescored: NewScore | None) -> Iterator[Part]:
    yield "the prompt", "\n".join(f"{each.role}: {steady(each.content)}" for each in record.started.messages)
    for step in record.steps():
        assert step.ruling is not None
        yield f"step {step.number}, the gate", f"{step.ruling.decision}: {step.ruling.reason}"
        yield f"step {step.number}, the observation", "error: " * bool(step.is_error) + steady(step.observation or "")
    yield "the final state", steady(str(as_text(record.final_state or b"")))
    checks = rescored.checks if rescored else record.verdict.checks if record.verdict else ()
    yield "the verifier's checks", "\n".join(f"{c.name}: {c.passed} {steady(c.detail)}".rstrip() for c in checks)
    ended = record.ended.model_copy(update=rescored.model_dump(include={*_SCORES}) if rescored else None)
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
