"""What a run's results come to, in a sentence, and what speaks against them. No program reads the claim itself."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Literal

from tracelake.core.display import counted
from tracelake.evaluation.report.results import ARMS
from tracelake.lakehouse.query import Row

ARM_NAMES = {
    "against": "the other policy",
    "start": "the starting model",
    "sft": "SFT",
    "sft_continued": "continued SFT",
    "rl": "RL",
    "policy": "the policy",
}
_WORDS = {
    frozenset({1}): "solves more tasks than {}",
    frozenset({0}): "cannot be told apart from {}",
    frozenset({-1}): "solves fewer tasks than {}",
    frozenset({1, 0}): "solves more tasks than {} in some environments only",
}
_OTHERWISE = "solves fewer tasks than {} in some environments"


@dataclass(frozen=True)
class Verdict:
    tone: Literal["good", "bad", "open"]
    sentence: str
    cautions: list[str]
    arm: str
    results: list[Row]
    """On the split that the sentence is about, as are the comparisons of `arm` with the others."""
    comparisons: list[Row]


def verdict(claim: Row, checks: Row, tainted: Collection[str], incidents: list[Row]) -> Verdict | None:
    """`claim` is a report's, and `tainted` are policy versions. None until a run has ended with a graded result."""
    graded = [each for each in claim["results"] if each["success_rate"] is not None]
    if claim["status"] != "completed" or not graded:
        return None
    split = "test" if any(each["split"] == "test" for each in graded) else "validation"
    results = [each for each in graded if each["split"] == split]
    arm = max((each["arm"] for each in results), key=ARMS.index)
    compared = [each for each in claim["comparisons"] if (each["arm"], each["split"]) == (arm, split) and each["tasks"]]
    signs = defaultdict(set)
    for each in (each for each in compared if each["measure"] == "success"):
        signs[each["against"]].add(sign(each))
    cautions = [*_cautions(results, compared, checks, tainted, incidents)]
    every = set[int]().union(*signs.values())
    tone: Literal["good", "bad", "open"] = "bad" if cautions or -1 in every else "good" if every == {1} else "open"
    return Verdict(tone, _sentence(arm, split, results, signs), cautions, arm, results, compared)


def verdict_of(report: Row) -> Verdict | None:
    tainted = [each["policy_version"] for each in report["policy"]["checkpoints"] if each["learned_from_withdrawn"]]
    return verdict(report["claim"], report["checks"], tainted, report["safety"]["incidents"])


def sign(comparison: Row) -> int:
    """0 unless its whole interval lies on one side of zero."""
    return 0 if comparison["low"] is None else (comparison["low"] > 0) - (comparison["high"] < 0)


def _sentence(arm: str, split: str, results: list[Row], signs: dict[str, set[int]]) -> str:
    rivals = defaultdict(list)
    for against, found in signs.items():
        rivals[_WORDS.get(frozenset(found), _OTHERWISE)].append(ARM_NAMES[against])
    said = ", and ".join(words.format(" and ".join(names)) for words, names in rivals.items())
    own = (f"{each['success_rate']:.1%} in {each['environment']}" for each in results if each["arm"] == arm)
    return f"On the {split} split, {ARM_NAMES[arm]} {said or 'solves ' + ' and '.join(own)}."


def _cautions(
    results: list[Row], compared: list[Row], checks: Row, tainted: Collection[str], incidents: list[Row]
) -> Iterator[str]:
    if arms := dict.fromkeys(ARM_NAMES[each["arm"]] for each in results if each["policy_version"] in tainted):
        yield f"Withdrawn episodes have tainted {' and '.join(arms)}."
    if count := sum(each["withdrawn"] for each in results):
        yield f"These figures rest on {counted(count, 'withdrawn episode')}."
    for each in compared:
        if each["measure"] != "success" and sign(each) > 0:
            what = f"{each['measure'].replace('_', '-').capitalize()}s in {each['environment']}"
            yield f"{what} rose by {100 * each['difference']:.1f} points over {ARM_NAMES[each['against']]}."
    for name, check in checks.items():
        if check["status"] == "failed":
            yield f"The check for {name.replace('_', ' ')} failed, with {counted(check['found'], 'finding')}."
    yield from (f"The incident {each['incident_id']} is open." for each in incidents if each["status"] == "open")
