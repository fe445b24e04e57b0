import pytest

from tracelake.evaluation import rates

BEFORE = [[1, 1, 1, 1], [0, 0, 0, 0], [1, 1, 1, 0], [0, 0, 0, 0], [1, 1, 1, 1], [0, 1, 0, 0]]
AFTER = [[1, 1, 1, 1], [0, 1, 0, 0], [1, 1, 1, 1], [0, 0, 0, 0], [1, 1, 0, 1], [1, 1, 0, 1]]


def close(expected):
    return pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("outcomes", "interval"),
    [(BEFORE, (0.120455, 0.879545)), ([[1, 1, 1, 1], [0, 0], [1, 0, 0], [1], [0, 1]], (0.185718, 0.947615))],
)
def test_intervals_are_clustered_by_task(outcomes, interval):
    assert rates.mean_interval([sum(each) / len(each) for each in outcomes], rates.Z) == close(interval)


def test_few_tasks_take_students_t_and_tasks_that_all_did_alike_still_leave_doubt():
    assert rates.success_interval(dict(enumerate(BEFORE))) == close(
        (0.5 - 2.570582 * 0.193649, 0.5 + 2.570582 * 0.193649)
    )
    assert rates.success_interval({task: [1, 1, 1] for task in range(20)}) == close((0.838875, 1))


def test_a_paired_difference_uses_only_the_tasks_that_both_played():
    found = rates.paired(dict(enumerate(BEFORE)), dict(enumerate([*AFTER, [1]])), rates.Z)
    assert found == close({"tasks": 6, "difference": 0.125, "low": -0.084802, "high": 0.334802})
    same = dict.fromkeys(range(20), (1,))
    assert rates.paired(same, same) == close({"tasks": 20, "difference": 0, "low": -0.161125, "high": 0.161125})


def test_a_paired_interval_stays_within_what_a_rate_can_change_by():
    found = rates.paired({0: [1], 1: [1], 2: [0]}, {0: [0], 1: [0], 2: [1]})
    assert (found["low"], found["high"]) == (-1, 1)


@pytest.mark.parametrize(
    ("counts", "any_of", "all_of"),
    [
        ((10, 3, 2), 0.533333, 0.066667),
        ((10, 3, 1), 0.3, 0.3),
        ((10, 3, 8), 1, 0),
        ((5, 0, 2), 0, 0),
        ((5, 5, 3), 1, 1),
    ],
)
def test_pass_rates(counts, any_of, all_of):
    assert (rates.pass_at_k(*counts), rates.pass_all_k(*counts)) == close((any_of, all_of))
