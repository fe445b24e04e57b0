"""How well a judge's labels agree with people's."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import StatisticsError, correlation, fmean

from tracelake.lakehouse.lake import Lake

# As text, so that a label, a number and a truth compare alike.
_PAIRS = """
    SELECT m.value AS model_value, p.value AS user_value,
        coalesce(m.value::TEXT, lower(m.text)) AS model_label, coalesce(p.value::TEXT, lower(p.text)) AS user_label
    FROM annotations m JOIN annotations p USING (episode_id, name)
    WHERE m.judge_version = ? AND p.kind = 'user' AND episode_id IN (SELECT unnest(?))"""


@dataclass(frozen=True)
class Agreement:
    pairs: int
    """Of the judge's answer and one person's label, with the same name and episode."""
    equal_share: float
    kappa: float | None = None
    """Cohen's: 0 is what chance would give, and 1 is full agreement. None if all labels are the same."""
    mean_absolute_difference: float | None = None
    correlation: float | None = None


def agreement(lake: Lake, judge_version: str, episode_ids: Sequence[str], *, is_number: bool) -> Agreement | None:
    if not (pairs := lake.query(_PAIRS, judge_version, ["", *episode_ids])):
        return None
    equal = fmean(each["model_label"] == each["user_label"] for each in pairs)
    if not is_number:
        model, user = (Counter(each[side] for each in pairs) for side in ("model_label", "user_label"))
        chance = sum(count * user[label] for label, count in model.items()) / len(pairs) ** 2
        return Agreement(len(pairs), equal, (equal - chance) / (1 - chance) if chance < 1 else None)
    numbers = [(each["model_value"], each["user_value"]) for each in pairs if each["user_value"] is not None]
    difference, pearson = fmean(abs(one - other) for one, other in numbers) if numbers else None, None
    with suppress(StatisticsError, OverflowError):
        pearson = correlation([each for each, _ in numbers], [each for _, each in numbers])
    return Agreement(len(pairs), equal, None, difference, pearson)
