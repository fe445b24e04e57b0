import random

import pytest

from tracelake.lakehouse.run_history import History
from tracelake.stream.control_events import PolicyPublished, PublishedPolicy


def published(step, attempt, parent):
    names = {"policy_version": f"{step}-{attempt}", "path": f"runs/run/checkpoints/{step:06}-{attempt}"}
    hashes = {"weights_hash": "0" * 64, "tokenizer_hash": "t"}
    return PolicyPublished(policy=PublishedPolicy(step=step, parent=parent, stage="rl", **names, **hashes))


@pytest.mark.parametrize("seed", range(4))
def test_a_dead_attempts_late_updates_never_break_the_chain_of_parents(lake, seed):
    events = [published(0, 1, None), published(1, 2, "0-1"), published(1, 1, "0-1"), published(2, 1, "1-1")]
    for event in random.Random(seed).sample(events, 4) if seed else events:
        lake.home.record_decision(event, "run")
    lake.refresh()
    assert [each.policy.policy_version for each in History.read(lake, "run").of_stage("rl")] == ["0-1", "1-2"]
    assert [row["policy_version"] for row in lake.query("FROM policies ORDER BY step")] == ["0-1", "1-2"]
