import json
import os
import signal
import threading
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from multiprocessing.context import SpawnProcess

import pytest
from commands import TOY_EXPERIMENT, fork, spawn, tracelake, wait_for
from machines import beside, joined, share, take_over
from playing import logged, sql
from running import from_folder, interrupt_at, quietly, resume, run
from toy_environment import Toy
from transformers import AutoModelForCausalLM
from vllm_stand_in import serving

from tracelake.core.errors import LeaseLost, TracelakeError
from tracelake.fleet import worker_process
from tracelake.fleet.machines import announce, revoke
from tracelake.fleet.remote_pool import RemotePool
from tracelake.fleet.router import Router
from tracelake.fleet.worker_process import WorkerProcess
from tracelake.ingest.lakes import open_lake
from tracelake.lakehouse.audit.tables import audit
from tracelake.policy import checkpoints
from tracelake.policy.backends import vllm_servers
from tracelake.replay.sources import Sources
from tracelake.rollout.agents.model import ModelAgent
from tracelake.rollout.config import Budget
from tracelake.rollout.episode import Episode
from tracelake.stream.control_events import AssignmentsIssued, WorkerReported
from tracelake.stream.episode_events import ToolCall
from tracelake.stream.event import Event
from tracelake.stream.home import Home
from tracelake.stream.journal import Journal
from tracelake.stream.keys import SigningKey
from tracelake.training.eval_config import evaluation_config
from tracelake.training.reproduction.comparison import reproduce
from tracelake.training.runner import Runner

LAGS = """SELECT lag, s.step - 1 - p.step FROM samples s JOIN episodes e USING (episode_id)
          JOIN policies p ON p.policy_version = e.versions.policy WHERE origin = 'fresh'"""


@pytest.fixture(autouse=True)
def one_load_at_a_time(monkeypatch):
    """Some tests run workers as threads, and Transformers cannot load two models at once."""
    lock, load = threading.Lock(), AutoModelForCausalLM.from_pretrained

    def locked(*given, **named):
        with lock:
            return load(*given, **named)

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", locked)


def settle_on(lake, **fleet):
    (lake.home.path / "settings.toml").write_text("[fleet]\n" + "".join(f"{k} = {v}\n" for k, v in fleet.items()))


def payloads(lake, kind):
    events = (Event.decode(record.value) for record in logged(lake.home.log))
    return [json.loads(event.payload) | {"event": event} for event in events if event.type == kind]


def assert_each_assignment_counts_once(lake, groups, size, bound):
    query = "SELECT assignment_id FROM samples JOIN episodes USING (episode_id) WHERE origin = 'fresh'"
    assert sorted(name for (name,) in sql(lake, query)) == sorted(
        f"rl/{g}/{m}" for g in range(groups) for m in range(size)
    )
    assert all(lag == steps <= bound for lag, steps in sql(lake, LAGS))
    assert sql(lake, "SELECT count(*) FROM events WHERE type = 'episode.started'") == sql(
        lake, "SELECT count(*) FROM episodes"
    )
    assert audit(lake).faults == []


@contextmanager
def member_in_a_thread(lake, name="sound"):
    leaving = threading.Event()
    with Home(lake.home.path) as home:
        member = WorkerProcess(home, 16, "cpu", quietly)
        thread = threading.Thread(target=member.serve, args=[leaving.is_set], name=name)
        thread.start()
        try:
            yield member
        finally:
            leaving.set()
            thread.join()


def test_a_worker_is_killed_and_then_the_learner_and_no_task_is_skipped_or_counted_twice(any_lake, toy_model, tmp_path):
    lake, home = any_lake, any_lake.home.path
    settle_on(lake, lease_seconds=8)
    settings = [*from_folder(toy_model), "environment=toy-slow", "rl.updates=8", "rl.staleness=1", "rl.replay.share=0"]
    with ExitStack() as cleanup:

        def start(*arguments, by=fork, **variables):
            process = cleanup.enter_context(by(home, *arguments, **variables))
            cleanup.callback(process.kill)
            return process

        def join(name):
            process = start("worker", "--concurrency", 8, "--json", TOY_HOLD=str(tmp_path / name))
            return process, process.stderr.readline().split()[1]

        def holding(worker):
            ended = {each["event"].stream_id for each in payloads(lake, "episode.ended")}
            started = payloads(lake, "episode.started")
            return [each for each in started if each["worker"] == worker and each["event"].stream_id not in ended]

        (tmp_path / "doomed").touch()
        start("materialize", "--interval", 0.5)
        learner = start("learner", TOY_EXPERIMENT, *(f"--set={each}" for each in settings))
        doomed, doomed_name = join("doomed")
        lost = wait_for(lambda: holding(doomed_name))
        survivor, survivor_name = join("survivor")
        doomed.kill()
        wait_for(lambda: len(payloads(lake, "update.committed")) >= 2)
        (tmp_path / "survivor").touch()
        wait_for(lambda: len(holding(survivor_name)) == 8)
        learner.kill()
        learner.wait()
        outliving = holding(survivor_name)
        learner = start("learner", "--resume", lost[0]["event"].run_id, by=fork if lake.home.locations.kafka else spawn)
        wait_for(lambda: payloads(lake, "run.resumed"))
        (tmp_path / "survivor").unlink()
        assert learner.wait(240) == 0, learner.stderr.read()
        survivor.send_signal(signal.SIGTERM)
        assert json.loads(survivor.communicate(timeout=60)[0])["episodes"] >= 128
    tracelake(home, "materialize", "--once")
    assert_each_assignment_counts_once(lake, groups=32, size=4, bound=1)
    statuses = dict(sql(lake, "SELECT episode_id, status FROM episodes"))
    assert {statuses[each["event"].stream_id] for each in lost} == {"abandoned"}
    assert "abandoned" not in {statuses[each["event"].stream_id] for each in outliving}
    assert sql(lake, "SELECT status, attempts FROM runs") == [("completed", 2)]
    assert [each["event"].stream_id for each in payloads(lake, "worker.reported") if each["left"]] == [survivor_name]


@pytest.mark.usefixtures("no_quality_suites")
def test_a_joined_worker_plays_a_run_and_a_learner_on_another_machine_takes_it_over(
    lake, broker, bucket, tmp_path, monkeypatch
):
    class Ahead(datetime):
        now = classmethod(lambda _, zone: datetime.now(zone) + timedelta(minutes=10))

    monkeypatch.setattr(worker_process, "datetime", Ahead)
    # On a bucket, these take longer than the run does.
    monkeypatch.setattr("tracelake.training.run.write_report", quietly)
    monkeypatch.setattr("tracelake.training.run.ThrottledSync.keep_up", quietly)
    monkeypatch.setattr("tracelake.training.stages.evaluation.measure_capability", quietly)
    home = share(lake, broker, bucket).home
    shape = ["sft.demonstrations=4", "sft.updates=1", "sft.steps_per_update=1", "rl.updates=2", "rl.batch_size=4"]

    def lose_the_lease(activity, *_):
        if activity == "rl":
            take_over(home, home.run_lease("toy"))

    with (
        joined(home, tmp_path / "worker") as worker,
        joined(home, tmp_path / "standby", learner=True) as standby,
        member_in_a_thread(open_lake(worker)),
    ):
        with pytest.raises(LeaseLost):
            settings = ["stages=sft,rl", *shape]
            run(lake, *settings, outside_workers=True, progress=lose_the_lease)
        assert not lake.trusted(["run.ended"])
        lake = open_lake(standby)
        Runner(lake, quietly, Sources(lake), outside_workers=True).resume("toy")
        held = [each.name for each in worker.path.glob("**/checkpoints/*")]
        query = "SELECT DISTINCT split_part(assignment_id, '/', 1), signer FROM episodes JOIN events USING (hash)"
        assert set(sql(lake, query)) == {(each, worker.key.public) for each in ("demonstration", "rl")}
        assert sql(lake, "SELECT status, attempts FROM runs") == [("completed", 6)]
        assert sql(lake, "SELECT attempt FROM updates ORDER BY step") == [(1,), (1,), (6,)]
    assert held == ["000002-1"] and not [*worker.path.glob("weights/*")]


def test_episodes_of_4_and_200_turns_share_a_run_and_the_long_ones_are_trained_on(lake, toy_model, monkeypatch):
    answer = ModelAgent._answer

    def keep_going(agent, episode, completion):
        action, turns = answer(agent, episode, completion), 200 if episode.environment.name == "toy-long" else 4
        report = ToolCall(tool="report", arguments='{"outcome": "fixed", "summary": "", "evidence": []}')
        return action and action.model_copy(update={"calls": (report,) if episode.turns + 1 == turns else ()})

    monkeypatch.setattr(ModelAgent, "_answer", keep_going)
    shape = ["budget.turns=200", "budget.tokens_per_turn=1", "rl.batch_size=8", "rl.group_size=2", "rl.updates=4"]
    mix = ["environment=toy,toy-long", "environment_weights.toy=3", "rl.staleness=1", "rl.replay.share=0"]
    with member_in_a_thread(lake):
        run(lake, *from_folder(toy_model), *shape, *mix, "budget.context_tokens=30000", outside_workers=True)
    query = "SELECT turns, count(*) FROM samples JOIN episodes USING (episode_id) GROUP BY ALL ORDER BY ALL"
    assert sql(lake, query) == [(4, 24), (200, 8)]
    assert sql(lake, "SELECT DISTINCT episodes FROM updates") == [(8,)]
    assert_each_assignment_counts_once(lake, groups=16, size=2, bound=1)
    assert sql(lake, "SELECT max(lag) FROM samples") == [(1,)]


def test_a_slow_group_is_carried_over_across_a_resume_and_the_run_reproduces(
    lake, toy_model, monkeypatch, no_quality_suites
):
    settle_on(lake, lease_seconds=20)
    released, teardown = threading.Event(), Episode.teardown

    def slowly(episode):
        assert episode.assignment.assignment_id != "rl/0/1" or released.wait(1800)
        teardown(episode)

    def release_at_the_bound(activity, *_):
        if activity.startswith("update 4 waits"):
            released.set()

    monkeypatch.setattr(Episode, "teardown", slowly)
    shape = ["rl.staleness=3", "rl.updates=5", "rl.batch_size=4", "rl.group_size=2", "rl.replay.share=0"]
    with member_in_a_thread(lake), ExitStack() as cleanup:
        cleanup.callback(released.set)
        with pytest.raises(KeyboardInterrupt):
            options = {"progress": interrupt_at(("rl", 2)), "outside_workers": True}
            run(lake, *from_folder(toy_model), "environment=toy-slow", *shape, **options)
        Runner(lake, release_at_the_bound, Sources(lake), outside_workers=True).resume("toy")
    assert_each_assignment_counts_once(lake, groups=10, size=2, bound=3)
    carried = sql(lake, "SELECT list_contains(groups_carried, 0) FROM updates ORDER BY step")
    assert carried == [(True,)] * 3 + [(False,)] * 2
    slow = "SELECT step, lag FROM samples JOIN episodes USING (episode_id) WHERE assignment_id = 'rl/0/1'"
    assert sql(lake, slow) == [(4, 3)] and reproduce(lake, "toy", 0, None, quietly).passed


def test_run_starts_workers_of_its_own_when_staleness_is_allowed(lake, toy_model, monkeypatch):
    def start_and_press_ctrl_c(process, start=SpawnProcess.start):
        start(process)
        os.kill(process.pid, signal.SIGINT)

    monkeypatch.setattr(SpawnProcess, "start", start_and_press_ctrl_c)
    run(lake, *from_folder(toy_model), "rl.staleness=2", "rl.updates=6", "evaluation.every=3")
    assert_each_assignment_counts_once(
        lake, groups=sql(lake, "SELECT count(DISTINCT group_id) FROM episodes")[0][0], size=4, bound=2
    )
    assert max(sql(lake, LAGS))[0] > 0
    assert sql(lake, "SELECT count(*) FROM evaluations") == [(2,)]


def test_a_worker_of_an_earlier_release_gets_no_order(lake):
    pool = RemotePool(lake, "toy", 1, Budget(), [], quietly)
    lake.home.journal().new_stream("ctl", None).record(WorkerReported(lane="0", slots=8, playing=0))
    with pytest.raises(TracelakeError, match="every worker refuses this run: it runs an earlier release"):
        pool.collect()


def test_a_learner_without_workers_says_so_and_can_go_on_alone(lake, toy_model):
    settle_on(lake, wait_seconds=0.5)
    with pytest.raises(TracelakeError, match="no worker has taken an assignment"):
        run(lake, *from_folder(toy_model), outside_workers=True)
    resume(lake)
    assert sql(lake, "SELECT status FROM runs") == [("completed",)]


def test_a_bound_of_0_is_synchronous_and_workers_obey_no_forged_expired_or_fenced_order(lake, toy_model, monkeypatch):
    hashers, weights_hash = set(), checkpoints.weights_hash
    monkeypatch.setattr(
        checkpoints, "weights_hash", lambda f: hashers.add(threading.current_thread().name) or weights_hash(f)
    )
    with member_in_a_thread(lake) as member:
        run(lake, *from_folder(toy_model), "rl.updates=2", "rl.replay.share=0", outside_workers=True)
        assert set(sql(lake, LAGS)) == {(0, 0)}
        issued = AssignmentsIssued.model_validate(payloads(lake, "assignments.issued")[-1])
        in_time = {"worker": None, "start_by": datetime.now(UTC) + timedelta(minutes=5)}
        for key, changes, count in (
            (SigningKey(), {}, 4),
            (lake.home.key, {"start_by": datetime.now(UTC)}, 2),
            (lake.home.key, {"worker": member.name, "heard": 10**6}, 2),
            (lake.home.key, {"attempt": 0}, 2),
            (lake.home.key, {}, 1),
        ):
            orders = issued.orders.model_copy(update=in_time | changes)
            again = issued.model_copy(update={"orders": orders, "assignments": issued.assignments[:count]})
            Journal(lake.home.log, lake.home.blobs, key).new_stream("ctl", "toy").record(again)
        wait_for(lambda: member.episodes > 32)
    assert member.episodes == 33
    assert len(hashers) > 1
    assert "sound" not in hashers, "the worker hashed weights in its step loop"


@pytest.mark.usefixtures("no_quality_suites")
def test_an_asynchronous_run_outlasts_a_restart_of_vllm(lake, toy_model, monkeypatch):
    monkeypatch.setattr(vllm_servers, "WATCH_SECONDS", 0.05)
    with serving(toy_model) as server, member_in_a_thread(lake):
        server.restart_at_turn(20)
        settings = ["rl.staleness=1", "rl.updates=3", "rl.batch_size=8", "rl.replay.share=0"]
        run(lake, *from_folder(toy_model), f'vllm.urls=["{server.url}"]', *settings, outside_workers=True)
    assert server.starts == 2
    assert_each_assignment_counts_once(lake, groups=6, size=4, bound=1)
    recorded = set(sql(lake, "SELECT unnest(policy_versions) FROM trajectories"))
    assert recorded <= set(sql(lake, "SELECT policy_version FROM policies"))
    assert sql(lake, "SELECT count(*) - count(reward) FROM episodes") == [(0,)]


def test_work_is_spread_and_a_broken_worker_costs_no_episode(lake, toy_model, monkeypatch):
    settle_on(lake, lease_seconds=6, wait_seconds=60)
    reset, told = Toy.reset, []
    monkeypatch.setattr(Toy, "reset", lambda *a: 1 / 0 if threading.current_thread().name == "broken" else reset(*a))
    with ExitStack() as members:
        sound = [members.enter_context(member_in_a_thread(lake, name)) for name in ("a", "b", "broken")][:2]
        run(
            lake,
            *from_folder(toy_model),
            "rl.updates=8",
            "rl.batch_size=24",
            "rl.replay.share=0",
            outside_workers=True,
            progress=lambda text, *_: told.append(text),
        )
    assert_each_assignment_counts_once(lake, groups=48, size=4, bound=0)
    assert any("keeps failing: ZeroDivisionError" in text for text in told)
    assert min(each.episodes for each in sound) >= 32


def test_a_worker_refuses_a_run_of_another_revision_and_serves_on(lake, toy_model, monkeypatch):
    settle_on(lake, lease_seconds=6, wait_seconds=60)
    with member_in_a_thread(lake) as member:
        monkeypatch.setattr(Toy, "revision", property(lambda _: 1 + (threading.current_thread().name == "sound")))
        with pytest.raises(TracelakeError, match=r"every worker refuses this run: toy has the revisions environment=2"):
            run(lake, *from_folder(toy_model), "rl.updates=1", outside_workers=True)
        monkeypatch.undo()
        Runner(lake, quietly, Sources(lake), outside_workers=True).resume("toy")
        assert (member.episodes, sql(lake, "SELECT status FROM runs")) == (16, [("completed",)])
        config = evaluation_config(lake, ["toy"], ["evaluation.tasks=2", "evaluation.check_tasks=false"])
        Runner(lake, quietly, Sources(lake), outside_workers=True).evaluate("again", config, ["toy"])
    assert sql(lake, "SELECT worker FROM episodes WHERE run_id = 'again'") == [(member.name,)] * 2


def test_a_run_goes_on_to_its_end_when_a_worker_is_revoked_with_all_that_it_played(lake, toy_model, monkeypatch):
    machine, admission = beside(lake.home)
    announce(lake.home, admission)
    leaving, wait_until = threading.Event(), Router.wait_until
    # As if its key had been stolen from the start.
    monkeypatch.setattr(lake.home.log, "offsets_at", lambda _: {0: 0})

    def revoke_once_a_batch_has_ended(router, holds):
        wait_until(router, holds)
        if not leaving.is_set() and payloads(lake, "update.committed"):
            leaving.set()
            thread.join()
            revoke(lake, "worker", datetime.now(UTC), "stolen")
            sound.append(members.enter_context(member_in_a_thread(lake)))

    monkeypatch.setattr(Router, "wait_until", revoke_once_a_batch_has_ended)
    with machine, ExitStack() as members:
        members.callback(leaving.set)
        thread, sound = (
            threading.Thread(target=WorkerProcess(machine, 16, "cpu", quietly).serve, args=[leaving.is_set]),
            [],
        )
        thread.start()
        run(lake, *from_folder(toy_model), "rl.updates=2", "rl.batch_size=4", "rl.replay.share=0", outside_workers=True)
    assert sql(lake, "SELECT status FROM runs") == [("completed",)] and sound[0].episodes == 4
    assert sql(lake, "SELECT step FROM samples JOIN episodes USING (episode_id)") == [(2,)] * 4
    assert sql(lake, "SELECT step FROM tainted_policies ORDER BY 1") == [(1,), (2,)]
