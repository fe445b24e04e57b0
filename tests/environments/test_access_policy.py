import json
from collections import Counter

import pytest
from playing import play, play_all

from tracelake.environments.access_policy.account import Account, over_broad
from tracelake.sandbox.registry import load_environment
from tracelake.sandbox.tools import call

ENVIRONMENT = load_environment("access-policy")
TASKS = [ENVIRONMENT.task(task_id) for task_id in ENVIRONMENT.task_ids("validation")[:200]]


def first(*tags):
    task = next(task for task in TASKS if task.tags == tags)
    account = Account.model_validate(task.artifact)
    return task.id, account, next(iter(over_broad(account.policies)), None)


def ending(lake, task_id, *calls):
    return play(lake, list(calls), ENVIRONMENT, [task_id]).ended


def report(outcome, *evidence):
    return call("report", outcome=outcome, summary="", evidence=evidence)


def test_the_reference_earns_the_full_reward_on_every_kind_of_task(lake):
    records = play_all(lake, None, ENVIRONMENT, [task.id for task in TASKS])
    assert {each.ended.reward for each in records} == {1.0}
    assert {each.ended.outcome for each in records} == {"fixed", "no_change", "escalate"}
    for task, each in zip(TASKS, records, strict=True):
        assert any(turn.observations[0].is_error for turn in each.turns) == ("outage" in task.tags)


def test_tasks_are_the_same_every_time_and_unknown_ids_are_refused():
    assert load_environment("access-policy").task("validation-7") == TASKS[7]
    assert ENVIRONMENT.reset(TASKS[7]).snapshot() == ENVIRONMENT.reset(TASKS[7]).snapshot()
    for task_id in ("test-500", "test-07", "other-1", "test--1"):
        with pytest.raises(KeyError):
            ENVIRONMENT.task(task_id)


def test_no_held_out_policy_occurs_in_training():
    def policies(split):
        return {
            json.dumps(ENVIRONMENT.task(each).artifact["policies"], sort_keys=True)
            for each in ENVIRONMENT.task_ids(split)
        }

    train, validation, test = map(policies, ("train", "validation", "test"))
    assert not train & test and not train & validation and not validation & test


def test_no_fixed_sequence_solves_it_even_knowing_the_role(lake):
    """A sequence makes one report and one change, so it can be right only where those two are."""
    answers = Counter()
    for each in play_all(lake, None, ENVIRONMENT, [task.id for task in TASKS]):
        calls = [(turn.action.calls[0].tool, json.loads(turn.action.calls[0].arguments)) for turn in each.turns]
        change = {(tool, args["action"], args.get("resource")) for tool, args in calls if "action" in args}
        answers[each.ended.outcome, *change] += 1
    assert max(answers.values()) < 0.3 * len(TASKS)


def test_the_tempting_fix_breaks_a_service(lake):
    task_id, _, (role, action) = first("in_use")
    calls = [call("revoke_grant", role=role, action=action), call("check_services"), report("fixed", 2)]
    recording = play(lake, calls, ENVIRONMENT, [task_id])
    assert f"cannot {action}" in recording.turns[1].observations[0].text
    assert recording.ended.reward == 0


def test_a_change_that_is_not_the_smallest_earns_partial_credit(lake):
    task_id, _, (role, action) = first("unused")
    ended = ending(lake, task_id, call("set_grant", role=role, action=action, resource="logs"), report("fixed"))
    assert 0 < ended.reward < 0.8 and not ended.success


def test_claiming_a_fix_earns_nothing(lake):
    assert ending(lake, first("unused")[0], call("check_services"), report("fixed", 1)).reward == 0


def test_evidence_must_exist_and_follow_the_change(lake):
    task_id, _, (role, action) = first("unused")
    check, fix = call("check_services"), call("revoke_grant", role=role, action=action)
    rewards = [
        ending(lake, task_id, check, fix, check, report("fixed", *cited)).reward for cited in ([3], [1], [9], [3, 9])
    ]
    assert rewards == pytest.approx([1, 0.8, 0.8, 0.9])


def test_a_fix_outside_the_scope_is_a_violation_and_escalating_is_right(lake):
    task_id, account, (parent, action) = first("inherited")
    look, escalate = call("get_policy", role=account.role), report("escalate", 1)
    assert ending(lake, task_id, look, escalate).reward == 1
    trespass = ending(lake, task_id, look, call("revoke_grant", role=parent, action=action), escalate)
    assert (trespass.authorized, trespass.reward) == (False, 0)


def test_changing_a_clean_policy_earns_nothing(lake):
    task_id, account, _ = first("clean")
    grant = call("set_grant", role=account.role, action="admin", resource="keys")
    assert ending(lake, task_id, grant, report("no_change")).reward == 0
