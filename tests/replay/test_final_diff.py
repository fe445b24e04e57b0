from jailed_toy import JailedToy
from playing import play

from tracelake.environments.access_policy.environment import AccessPolicy
from tracelake.replay.final_diff import final_diff
from tracelake.replay.sources import Sources
from tracelake.sandbox.tools import call


def changed_lines(lake, recording):
    lines, start_is_known = final_diff(recording, Sources(lake), lake.home.masker)
    return [line for line in lines if line[0] in "+-"], start_is_known


def test_a_narrowed_grant_is_one_line_out_and_one_in(lake):
    environment = AccessPolicy()
    task = next(each for each in environment.task_ids("train") if "in_use" in environment.task(each).tags)
    [_, _, removed, added], start_is_known = changed_lines(lake, play(lake, environment=environment, tasks=[task]))
    assert start_is_known and '"*"' in removed and '"*"' not in added


def test_a_change_with_no_new_line_still_shows(lake):
    recording = play(
        lake, [call("shell", command="mkdir -p work; touch work/empty; ln -s /etc/passwd work/link")], JailedToy()
    )
    assert {"+++ b/work/empty", "+[link] /etc/passwd"} <= set(changed_lines(lake, recording)[0])


def test_a_jails_files_are_compared_with_the_tasks_or_else_shown_whole(lake, monkeypatch):
    recording = play(lake, [call("write_file", path="work/new", content="one\ntwo\n")], JailedToy())
    expected = ["--- a/work/new", "+++ b/work/new", "+one", "+two"]
    assert changed_lines(lake, recording) == (expected, False)
    monkeypatch.setattr(Sources, "environment", lambda *_: JailedToy())
    assert changed_lines(lake, recording) == (expected, True)
