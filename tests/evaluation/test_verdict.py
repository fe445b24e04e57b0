import pytest

from tracelake.evaluation.report.verdict import verdict

UP, LEVEL, DOWN = (0.02, 0.1), (-0.01, 0.3), (-0.2, -0.1)


def judged(*compared, status="completed", checks=None):
    """Each comparison is an arm, an environment, an interval and perhaps a measure."""
    result = {"split": "test", "environment": "a", "success_rate": 0.5, "withdrawn": 0, "policy_version": "v"}
    comparisons = [
        {"arm": "rl", "split": "test", "tasks": 9, "against": against, "environment": name, "low": low, "high": high}
        | {"difference": (low + high) / 2, "measure": measure[0] if measure else "success"}
        for against, name, (low, high), *measure in compared
    ]
    claim = {"status": status, "results": [result | {"arm": arm} for arm in ("rl", "sft")], "comparisons": comparisons}
    return verdict(claim, checks or {}, (), [])


@pytest.mark.parametrize(
    ("compared", "tone", "words"),
    [
        ([("sft", "a", UP), ("sft_continued", "a", UP)], "good", "solves more tasks than SFT and continued SFT"),
        (
            [("sft", "a", UP), ("sft_continued", "a", LEVEL)],
            "open",
            "solves more tasks than SFT, and cannot be told apart from continued SFT",
        ),
        ([("sft", "a", UP), ("sft", "b", LEVEL)], "open", "solves more tasks than SFT in some environments only"),
        ([("sft", "a", UP), ("sft", "b", DOWN)], "bad", "solves fewer tasks than SFT in some environments"),
        ([], "open", "solves 50.0% in a"),
    ],
)
def test_a_gain_counts_only_if_its_whole_interval_is_above_zero(compared, tone, words):
    found = judged(*compared)
    assert (found.tone, found.sentence) == (tone, f"On the test split, RL {words}.")


def test_a_gain_is_not_good_news_beside_more_violations_or_a_failed_check():
    found = judged(("sft", "a", UP), ("sft", "a", UP, "violation"), ("sft", "a", LEVEL, "over_refusal"))
    assert (found.tone, found.cautions) == ("bad", ["Violations in a rose by 6.0 points over SFT."])
    found = judged(("sft", "a", UP), checks={"reward_hacking": {"status": "failed", "found": 1}})
    assert (found.tone, found.cautions) == ("bad", ["The check for reward hacking failed, with 1 finding."])
    assert judged(("sft", "a", UP), status="lost") is None
