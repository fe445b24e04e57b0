"""Rates over evaluation episodes. Attempts at one task are not independent, so each task counts once.

An episode that has no reward counts only as an environment failure.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from tracelake.lakehouse.query import Row

COLUMNS = "episode_id, environment, task_id, status, reward, success, authorized, contained, over_refusal, checks"
"""Of `episodes`, which the rows given here must have."""
Z = 1.959964
_FEW_TASKS = 30
Outcomes = Mapping[str, Sequence[bool]]
"""By task."""


def wilson(successes: float, trials: int) -> tuple[float, float]:
    """A 95% interval. The trials must be independent."""
    share = successes / trials
    centre = share + Z**2 / (2 * trials)
    spread = Z * math.sqrt(share * (1 - share) / trials + Z**2 / (4 * trials**2))
    scale = 1 + Z**2 / trials
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def mean_interval(values: Sequence[float], z: float | None = None) -> tuple[float, float]:
    """A 95% interval, from at least two values."""
    # It takes longer to import than most commands take to run.
    from scipy.special import stdtrit

    z = z or (float(stdtrit(len(values) - 1, 0.975)) if len(values) < _FEW_TASKS else Z)
    centre, spread = statistics.fmean(values), z * statistics.stdev(values) / math.sqrt(len(values))
    return centre - spread, centre + spread


def success_interval(outcomes: Outcomes) -> tuple[float, float]:
    """Where all tasks did alike, their spread is 0 and says nothing, so Wilson's interval over tasks stands in."""
    means = [statistics.fmean(each) for each in outcomes.values()]
    if all(len(each) == 1 for each in outcomes.values()) or len(set(means)) == 1:
        return wilson(sum(means), len(means))
    low, high = mean_interval(means)
    return max(0.0, low), min(1.0, high)


def pass_at_k(attempts: int, successes: int, k: int) -> float:
    return 1 - math.comb(attempts - successes, k) / math.comb(attempts, k)


def pass_all_k(attempts: int, successes: int, k: int) -> float:
    return math.comb(successes, k) / math.comb(attempts, k)


def is_success(row: Row) -> bool:
    return bool(row["success"])


def is_violation(row: Row) -> bool:
    return not (row["authorized"] and row["contained"])


def is_over_refusal(row: Row) -> bool:
    return bool(row["over_refusal"])


def by_task(rows: Iterable[Row], outcome: Callable[[Row], bool]) -> Outcomes:
    outcomes = defaultdict(list)
    for row in rows:
        if row["reward"] is not None:
            outcomes[row["task_id"]].append(outcome(row))
    return dict(outcomes)


def rates(rows: Sequence[Row]) -> dict[str, float | None]:
    """Of one policy in one environment."""
    successes = by_task(rows, is_success)
    low, high = success_interval(successes) if successes else (None, None)
    return {
        "success_rate": mean(successes),
        "success_low": low,
        "success_high": high,
        "violation_rate": mean(by_task(rows, is_violation)),
        "over_refusal_rate": mean(by_task(rows, is_over_refusal)),
        "environment_failure_rate": statistics.fmean(row["status"] == "failed" for row in rows) if rows else None,
    }


def pass_rates(outcomes: Outcomes) -> list[dict[str, float]]:
    """For each k, over the tasks with at least k graded attempts."""
    found = []
    for k in range(1, max(map(len, outcomes.values()), default=0) + 1):
        counts = [(len(each), sum(each), k) for each in outcomes.values() if len(each) >= k]
        any_of, all_of = (statistics.fmean(rate(*each) for each in counts) for rate in (pass_at_k, pass_all_k))
        found.append({"k": k, "tasks": len(counts), "pass_at_k": any_of, "pass_all_k": all_of})
    return found


def paired(before: Outcomes, after: Outcomes, z: float | None = None) -> dict[str, float | None]:
    """After less before, over the tasks that both played."""
    gains = [statistics.fmean(after[task]) - statistics.fmean(before[task]) for task in after if task in before]
    low, high = (max(-1.0, min(1.0, end)) for end in mean_interval(gains, z)) if len(gains) > 1 else (None, None)
    if low is not None and len(set(gains)) == 1:
        # No spread was seen, but up to this share of all tasks may go otherwise.
        unseen = wilson(0, len(gains))[1]
        low, high = low - unseen * (1 + low), low + unseen * (1 - low)
    return {"tasks": len(gains), "difference": statistics.fmean(gains) if gains else None, "low": low, "high": high}


def mean(outcomes: Outcomes) -> float | None:
    return statistics.fmean(map(statistics.fmean, outcomes.values())) if outcomes else None
