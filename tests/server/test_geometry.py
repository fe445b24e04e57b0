from itertools import pairwise

import pytest

from tracelake.server.charts import charts, smoothed
from tracelake.server.lineage_graph import families


def chain(run_id, steps, parent=None, stage="rl", tainted_from=10**9):
    for step in steps:
        known = {
            "run_id": run_id,
            "step": step,
            "stage": stage,
            "is_tested": False,
            "withdrawn": step == tainted_from,
            "ways": step >= tainted_from,
        }
        yield known | {"parent": parent, "policy_version": (parent := f"{run_id}:{step}")}


def test_forks_and_branches_get_lanes_that_no_link_crosses():
    policies = [
        *chain("a", range(11), stage="sft"),
        *chain("a", range(11, 2001), "a:10", tainted_from=1200),
        *chain("a", range(2001, 2021), "a:10", stage="sft_continued"),
        *chain("early", range(501, 600), "a:500"),
        *chain("late", range(1199, 1500), "a:1198"),
        *chain("other", range(3)),
    ]
    lanes, [alone] = families(policies, ["a:1198"])
    assert [lane.nodes[0].policy["policy_version"] for lane in lanes] == ["a:0", "late:1199", "early:501", "a:2001"]
    assert [lane.origin[1].depth for lane in lanes[1:]] == [1198, 500, 10] and lanes[3].nodes[0].depth == 11
    assert [node.policy["step"] for node in lanes[0].drawn] == [0, 10, 500, 1198, 1199, 1200, 2000]
    labelled = [node for node in lanes[0].drawn if node.is_labelled]
    assert 1198 in [node.depth for node in labelled] and all(b.x - a.x > 0.05 for a, b in pairwise(labelled))
    assert [*lanes[0].segments()] == [(0, 0.005, "sft"), (0.005, 0.5995, "rl"), (0.5995, 1, "tainted")]
    assert len(alone.drawn) == 3


def test_smoothing_is_a_weighted_mean_of_what_came_before():
    values = [1.0, 0.0, 0.5, 0.25]
    for step, _, found in smoothed(enumerate(values), 0.6):
        weights = [0.6 ** (step - each) for each in range(step + 1)]
        assert found == pytest.approx(sum(map(float.__mul__, weights, values)) / sum(weights))


def test_a_long_curve_keeps_true_values_and_its_last_one():
    rows = [{"step": step, "reward": step % 7 / 8, "entropy": float("nan")} for step in range(2001)]
    [chart] = charts({"run": rows}, 0.9)
    values = chart.values["run"]
    assert (
        len(values) <= 400 and values[-1][0] == 2000 and all(float(value) == step % 7 / 8 for step, value, _ in values)
    )
