import shutil

import pytest
from commands import as_json
from playing import sql
from running import from_folder, run

from tracelake.core.errors import TracelakeError
from tracelake.ingest.lakes import open_lake
from tracelake.replay.corrections.withdrawal import plan_withdrawal
from tracelake.stream.control_events import EpisodesWithdrawn
from tracelake.stream.home import Home

pytestmark = pytest.mark.usefixtures("no_quality_suites")


@pytest.fixture(scope="module")
def family(tmp_path_factory, toy_model, no_quality_suites):
    with Home(tmp_path_factory.mktemp("family")) as home:
        lake, start = open_lake(home), [*from_folder(toy_model), "rl.updates=2"]
        run(lake, *start, "rl.updates=3", "rl.replay.share=0", run_id="first")
        run(lake, *start, "model=first:2", run_id="child")
        run(lake, *start, "rl.method=distill", 'rl.teachers=[{model="first"}]', run_id="student")
        replaying = ['rl.replay.runs=["first"]', "rl.replay.where=run_id = 'first' AND success", "rl.replay.share=0.9"]
        run(lake, *start, *replaying, "rl.updates=1", "rl.batch_size=40", run_id="replayer")
        run(lake, *start, "rl.method=ppo", "rl.critic.warmup_updates=1", run_id="critic")
        yield lake


def used_in(run_id, step, more="true"):
    return f"{more} AND episode_id IN (SELECT episode_id FROM samples WHERE run_id = '{run_id}' AND step = {step})"


def reached(plan):
    return {f"{row['run_id']}:{row['step']}": "+".join(row["ways"]) for row in plan.tainted}


def test_it_follows_descent_teachers_and_baselines_across_runs(family):
    plan = plan_withdrawal(family, used_in("first", 2, "NOT success"))
    assert reached(plan) == {
        "first:2": "baseline+direct",
        "first:3": "descent",
        **{f"child:{step}": "descent" for step in range(3)},
        "student:1": "teacher",
        "student:2": "descent+teacher",
        "replayer:1": "baseline+replay",
    }
    clean = {each["run_id"]: "{run_id}:{step}".format_map(each["clean"]) for each in plan.resume_from}
    assert clean == {"first": "first:1", "child": "first:1", "student": "student:0", "replayer": "replayer:0"}


def test_a_critic_carries_it_to_the_policy(family):
    assert reached(plan_withdrawal(family, used_in("critic", 1))) == {"critic:1": "critic", "critic:2": "descent"}


def test_what_came_before_or_never_used_them_stays_clean(family):
    assert set(reached(plan_withdrawal(family, used_in("child", 2, "run_id = 'child'")))) <= {"child:1", "child:2"}
    assert plan_withdrawal(family, "false").tainted == []


def test_the_command_records_only_with_yes_and_the_answer_is_never_stale(family, tmp_path):
    with Home(shutil.copytree(family.home.path, tmp_path / "copy")) as home:
        lake, command = open_lake(home), ["withdraw", "--where", used_in("first", 3), "--reason", "a reset bug"]
        shutil.rmtree(home.path / "runs/first/checkpoints/000002-1")
        shown = as_json(home.path, *command)
        assert sql(lake, "SELECT count(*) FROM episodes WHERE withdrawn") == [(0,)]
        assert as_json(home.path, *command, "--yes") == shown | {"recorded": True}
        assert shown["resume_from"][0]["clean"]["step"] == 1
        assert {row[0] for row in sql(lake, "SELECT policy_version FROM tainted_policies")} == set(
            shown["tainted_policies"]
        )
        run(lake, "model=first", "stages=rl", "rl.updates=1", 'rl.replay.runs=["first"]', run_id="later")
        assert sql(lake, "SELECT step FROM tainted_policies WHERE run_id = 'later' ORDER BY 1") == [(0,), (1,)]
        replayed = "SELECT DISTINCT withdrawn FROM samples s JOIN episodes USING (episode_id) WHERE s.run_id = 'later'"
        assert sql(lake, replayed) == [(False,)]


def test_a_withdrawal_whose_blob_is_missing_stops_the_tables_until_it_is_back(lake, tmp_path):
    withdrawn = tuple(f"ep-{number:032}" for number in range(10_000))
    lake.home.record_decision(EpisodesWithdrawn(episode_ids=withdrawn, reason="Gamed.", condition="true"))
    [blob] = (lake.home.path / "blobs").glob("*/*.gz")
    blob.rename(tmp_path / "away")
    with pytest.raises(TracelakeError, match=f"blob {blob.stem} is missing"):
        lake.refresh()
    (tmp_path / "away").rename(blob)
    lake.refresh()
    assert sql(lake, "SELECT count(*) FROM withdrawals") == [(10_000,)]
