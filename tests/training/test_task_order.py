from collections import Counter
from functools import partial
from itertools import islice

import pytest
from playing import sql
from running import from_folder, interrupt_at, resume, run, weights

from tracelake.environments.service_config.environment import ServiceConfig
from tracelake.training.stages import difficulty, tasks


@pytest.mark.parametrize("draw", [partial(tasks.demonstrated, tag_shares={}), tasks.practised], ids=["sft", "rl"])
def test_even_kinds_draws_every_rule_and_outcome_equally_often(draw):
    drawn = list(islice(draw([ServiceConfig()], {}, seed=0, even_kinds=True), 84))
    assert len({task_id for _, task_id in drawn}) == 84
    counts = Counter(environment.task(task_id).tags for environment, task_id in drawn)
    assert (len(counts), set(counts.values())) == (42, {2})


def test_focus_prefers_the_kinds_that_miss_reward_and_drops_none():
    headroom = {}
    for group in map(str, range(20)):
        rewards = [("learned", group, 1), ("learned", group, 1), ("mixed", group, 0), ("mixed", group, 1)]
        headroom = difficulty.updated_headroom(headroom, rewards)
    kinds = ("learned", "mixed", "untried")
    shares = [sum(difficulty.is_drawn(kind, headroom, 0.8, 0, n) for n in range(1000)) / 1000 for kind in kinds]
    assert shares == pytest.approx([0.2, 1, 1], abs=0.04)


def test_a_focused_run_passes_tasks_over_and_resumes_to_the_same_weights(
    lake, toy_model, no_quality_suites, monkeypatch
):
    monkeypatch.setattr(difficulty, "is_drawn", lambda _, headroom, *rest: hash((*headroom.values(), rest[-1])) % 2)
    settings = [*from_folder(toy_model), "rl.focus=0.8", "rl.updates=3"]
    run(lake, *settings, run_id="whole")
    with pytest.raises(KeyboardInterrupt):
        run(lake, *settings, progress=interrupt_at(("rl", 1)))
    resume(lake)
    assert weights(lake) == weights(lake, "whole")
    numbers = [int(group.rpartition("/")[2]) for (group,) in sql(lake, "SELECT DISTINCT group_id FROM episodes")]
    assert max(numbers) > len(set(numbers))
