"""tests/test_cluster.py takes real brokers away. These look at one rule each."""

import json
import threading
import time
from contextlib import closing
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from commands import wait_for
from playing import REPORT, SOLVE, assignments_for, logged, play, sql, worker_for
from relay import Relay
from running import from_folder, quietly, run
from toy_environment import Toy
from vllm_stand_in import serving

from tracelake.api.queries.workers import Workers
from tracelake.core import outages
from tracelake.core.bucket import Bucket
from tracelake.core.errors import LeaseLost, LogUnavailable, StorageFailed, TracelakeError
from tracelake.fleet.pools import LocalPool
from tracelake.fleet.pulse import Pulse
from tracelake.fleet.remote_pool import Briefing, RemotePool
from tracelake.fleet.router import Router
from tracelake.ingest.outbox import empty_outbox, sole_importer
from tracelake.lakehouse import table
from tracelake.policy.backends import endpoint, vllm_servers
from tracelake.policy.config import EndpointConfig
from tracelake.rollout import episode
from tracelake.rollout.agents.endpoint import EndpointAgent
from tracelake.rollout.agents.scripted import ReferenceAgent
from tracelake.rollout.config import Budget, PlaySettings
from tracelake.stream import heartbeats
from tracelake.stream.config import HomeSettings
from tracelake.stream.control_events import ORDER_PROTOCOL, WorkerReported
from tracelake.stream.episode_events import EpisodeStarted
from tracelake.stream.home import Locations
from tracelake.stream.reward import RewardWeights

IDLE = WorkerReported(lane="0", slots=8, playing=0, protocol=ORDER_PROTOCOL)


def outage_in_another_thread(home, seconds):
    def work():
        if time.monotonic() < until:
            raise LogUnavailable("away")

    until = time.monotonic() + seconds
    (thread := threading.Thread(target=home.outages.outlast, args=["Kafka", work])).start()
    wait_for(lambda: home.outages.is_under_way or not thread.is_alive())
    return thread


def test_each_use_of_the_bucket_waits_for_it_and_a_refusal_does_not(lake, bucket, s3_variables, monkeypatch):
    monkeypatch.setattr(outages, "_LONGEST_PAUSE_SECONDS", 0.01)
    home = lake.home
    with Relay(int(s3_variables["AWS_ENDPOINT_URL"].rpartition(":")[2])) as relay:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{relay.port}")
        home.remember(Locations(lake=bucket))
        home.record_decision(IDLE)
        lake.refresh(events_only=True)

        def despite_an_outage(work):
            waited = home.outages.seconds
            with home.outages.waited_out(relay.away_until_noticed()):
                result = work()
            assert home.outages.seconds > waited
            return result

        digest = despite_an_outage(lambda: home.blobs.put(b"kept"))
        assert despite_an_outage(lambda: home.blobs.get(digest)) == b"kept"
        with lake.stored("events") as snapshot:
            assert despite_an_outage(lambda: snapshot.rows("SELECT type FROM events")) == [{"type": IDLE.type}]
            assert despite_an_outage(lambda: snapshot.tuples("SELECT seq FROM events")) == [(0,)]
        with home.leases.holding("lock") as lease:
            despite_an_outage(lease.confirm)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        with home.outages.waited_out(quietly), pytest.raises(StorageFailed):
            home.blobs.get(digest)


def test_a_commit_whose_answer_was_lost_is_not_made_twice(lake, bucket, monkeypatch):
    lake.home.remember(Locations(lake=bucket))
    write, answers = table.write_deltalake, iter([OSError("connection reset")])

    def write_unanswered(*given, **named):
        write(*given, **named)
        if failure := next(answers, None):
            raise failure

    monkeypatch.setattr(table, "write_deltalake", write_unanswered)
    lake.home.record_decision(IDLE)
    with lake.home.outages.waited_out(quietly):
        assert lake.rows("events", "SELECT count(*) AS count FROM events") == [{"count": 1}]
    assert next(answers, None) is None


def test_no_tool_runs_during_an_outage_and_the_episodes_clock_stands_still(lake):
    home, during = lake.home, []

    def begin_an_outage():
        during.append(home.outages.is_under_way)
        if len(during) == 1:
            outage_in_another_thread(home, 2.5)

    with home.outages.waited_out(quietly):
        record = play(lake, [SOLVE, SOLVE, REPORT], Toy(on_call=begin_an_outage), budget=Budget(seconds=2))
    assert (during, record.ended.stop_reason, record.ended.reward) == ([False, False], "reported", 1)


def test_an_episode_that_waited_too_long_is_played_again_and_not_graded(lake, monkeypatch):
    monkeypatch.setattr(episode, "LONGEST_WAIT_SECONDS", 0.1)
    first = iter([True])

    def wait_once():
        if next(first, False):
            outage_in_another_thread(lake.home, 0.2).join()

    with lake.home.outages.waited_out(quietly), closing(worker_for(lake.home, Toy(on_call=wait_once))) as worker:
        pool = LocalPool(worker, slots=1)
        pool.agent = ReferenceAgent()
        [counted] = Router(lake, "run", {}, pool).settle(assignments_for(Toy(), ["train-0"])).values()
    query = f"SELECT stop_reason, reward, episode_id = '{counted.episode_id}' FROM episodes ORDER BY attempt"
    assert sql(lake, query) == [("outage_error", None, False), ("reported", 1, True)]


@pytest.mark.usefixtures("no_quality_suites")
def test_a_run_outlasts_a_vllm_server_that_is_away_for_longer_than_its_timeout(lake, toy_model, monkeypatch):
    monkeypatch.setattr(vllm_servers, "WATCH_SECONDS", 0.05)
    monkeypatch.setattr("tracelake.training.run.write_report", quietly)
    with serving(toy_model) as server, lake.home.outages.waited_out(lambda text: setattr(server, "stopping", False)):
        away_at = ["/pause", "/v1/completions"]

        def go_away(route, _):
            if away_at and route.startswith(away_at[0]) and not server.stopping:
                server.stopping = bool(away_at.pop(0))

        def come_back(text, *_):
            server.stopping &= "outage" not in text

        server.before = go_away
        shape = ["rl.updates=1", "rl.batch_size=4", "rl.replay.share=0", "vllm.timeout_seconds=3"]
        run(lake, *from_folder(toy_model), f'vllm.urls=["{server.url}"]', *shape, progress=come_back)
    assert not away_at and sql(lake, "SELECT 1 FROM episodes WHERE stop_reason = 'outage_error' AND reward IS NULL")
    assert sql(lake, "SELECT count(e.reward) FROM samples JOIN episodes e USING (episode_id)") == [(4,)]


def test_an_endpoint_is_waited_for_once_it_has_answered(lake, monkeypatch):
    class Chatty(BaseHTTPRequestHandler):
        log_message = quietly

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": "Hm."}}]}).encode())

    monkeypatch.setattr(endpoint, "_RETRIES", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Chatty) as server, Relay(server.server_port) as relay:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        config, short = EndpointConfig(url=f"http://127.0.0.1:{relay.port}/v1", model="m"), Budget(turns=1)
        play(lake, known := EndpointAgent(config, 0), budget=short)
        with lake.home.outages.waited_out(relay.away_until_noticed()):
            reasons = [play(lake, each, budget=short).ended.stop_reason for each in (EndpointAgent(config, 0), known)]
        server.shutdown()
    assert reasons == ["generation_error", "turn_limit"]


class Fleet:
    """A learner's pool, with workers that do only what the test says."""

    def __init__(self, lake, monkeypatch):
        self.home, self.now = lake.home, time.monotonic()
        monkeypatch.setattr("tracelake.fleet.remote_pool.time", self)
        self.pool = RemotePool(lake, "run", 1, Budget(), [Toy()], quietly)
        playing = {"environments": ("toy",), "revisions": {}, "temperature": 1, "vllm": None}
        self.pool.publish("rl", Briefing(None, PlaySettings(budget=Budget(), reward=RewardWeights(), **playing)))

    def monotonic(self):
        return self.now

    def start(self, worker):
        started = EpisodeStarted(source="model", worker=worker, assignment_id="rl/0/0")
        self.home.journal().new_stream("ep", "run").record(started)

    def returned_within(self, seconds, step=5, **reports):
        returned = []
        for _ in range(seconds // step):
            for worker, report in reports.items():
                (heart := heartbeats.Heart(self.home, worker)).send(heart.prepare(report))
            self.now += step
            returned += self.pool.collect().returned
        return returned


def test_a_learner_takes_its_own_outage_for_nobodys_silence_and_a_worker_that_returns_for_no_loss(lake, monkeypatch):
    fleet = Fleet(lake, monkeypatch)
    for _ in range(6):
        fleet.start("ctl-a")
        assert fleet.returned_within(5, **{"ctl-a": IDLE}) == fleet.returned_within(3600, step=3600) == []
        assert fleet.returned_within(35) == ["rl/0/0"]
    with pytest.raises(TracelakeError, match="5 workers were lost while playing assignment rl/0/0"):
        for number in range(4):
            fleet.start(f"ctl-{number}")
            fleet.returned_within(40)


def test_a_worker_that_waits_keeps_its_episodes_unless_another_can_play_them(lake, monkeypatch):
    fleet, waiting = Fleet(lake, monkeypatch), {"ctl-a": IDLE.model_copy(update={"lane": None, "waiting": True})}
    fleet.start("ctl-a")
    assert fleet.returned_within(60, **waiting) == []
    assert fleet.returned_within(5, **waiting, **{"ctl-b": IDLE}) == ["rl/0/0"]


def test_idle_heartbeats_reach_the_dashboard_and_are_not_kept(any_lake, monkeypatch):
    home, workers = any_lake.home, Workers(any_lake.home)
    monkeypatch.setattr(heartbeats, "KEPT", 4)
    monkeypatch.setattr(heartbeats, "_TRIM_EVERY", 2)

    def states():
        with any_lake.snapshot("events") as snapshot:
            return [each["state"] for each in workers.rows(snapshot)]

    with (pulse := Pulse(home, lambda: IDLE)).beating():
        while home.heartbeats.ends()[0] < 12:
            pulse.hurry()
        assert states() == ["idle"]
    assert (states(), len(logged(home.log))) == (["left"], 2)
    if home.locations.kafka:
        assert home.heartbeats._configs(home.heartbeats._topic)["retention.ms"] == "7200000"
    else:
        assert len(logged(home.heartbeats)) <= 6


def test_the_batch_of_a_stalled_import_is_sent_by_its_successor_or_never(lake, bucket, monkeypatch):
    home, batch = lake.home, [("ep-1", b'{"a": "b c"}'), ("ep-2", b"{}")]
    home.settings = HomeSettings(fleet={"lease_seconds": 1})
    home.remember(Locations(lake=bucket))
    with monkeypatch.context() as patch, sole_importer(home) as stalled, pytest.raises(ZeroDivisionError):
        patch.setattr(home.log, "append", lambda _: 1 / 0)
        stalled.send(batch)
    with sole_importer(home):
        assert [each.value for each in logged(home.log)] == [value for _, value in batch]
        with pytest.raises(LeaseLost):
            stalled.send([("ep-3", b"too late")])
    empty_outbox(home)
    assert len(logged(home.log)) == 2 and [*home.files.within("outbox").sizes()] == ["3.settled"]


def test_a_write_that_stalls_and_then_succeeds_is_not_taken_from_an_episodes_time(lake, broker, monkeypatch):
    lake.home.remember(Locations(kafka=broker.address))
    stalls, send = [], lake.home.log._send_once
    monkeypatch.setattr(
        lake.home.log, "_send_once", lambda each: time.sleep(stalls.pop() if stalls else 0) or send(each)
    )
    toy = Toy(on_call=partial(stalls.append, 1.3))
    assert play(lake, [SOLVE, SOLVE, SOLVE, REPORT], toy, budget=Budget(seconds=2)).ended.stop_reason == "reported"


def test_an_outside_agent_is_spoiled_by_one_long_wait_and_not_by_many_short_ones(monkeypatch):
    monkeypatch.setattr(outages, "_STALL_SECONDS", 0)
    monkeypatch.setattr(outages, "_LONG_SECONDS", 0.5)
    waits, began = outages.Outages(), time.monotonic()
    for _ in range(12):
        waits.outlast("Kafka", partial(time.sleep, 0.05), is_quick=True)
    assert waits.seconds > 0.5 and not waits.was_long_since(began)
    waits.outlast("Kafka", partial(time.sleep, 0.6), is_quick=True)
    assert waits.was_long_since(began) and not waits.was_long_since(time.monotonic())


def test_a_large_upload_or_a_listing_is_slow_without_an_outage(bucket, monkeypatch):
    monkeypatch.setattr(outages, "_STALL_SECONDS", 0)
    files = Bucket(bucket, waits := outages.Outages())
    files.put("large", bytes(2**21))
    assert files.sizes() == {"large": 2**21} and waits.seconds == 0
    files.put("small", b"")
    assert waits.seconds > 0


def test_a_store_that_asks_to_slow_down_is_waited_for(lake, bucket, monkeypatch):
    monkeypatch.setattr(outages, "_LONGEST_PAUSE_SECONDS", 0)
    lake.home.remember(Locations(lake=bucket))
    refusals = iter(range(20))

    def put():
        if next(refusals, None) is not None:
            raise StorageFailed("An error occurred (SlowDown) when calling the PutObject operation")

    with lake.home.outages.waited_out(quietly):
        lake.home.files.outlast(put)
    assert next(refusals, None) is None


def test_an_order_goes_out_although_an_outage_came_after_its_worker_was_chosen(any_lake, monkeypatch):
    fleet, [task] = Fleet(any_lake, monkeypatch), assignments_for(Toy(), ["train-0"])
    fleet.returned_within(5, **{"ctl-a": IDLE.model_copy(update={"lane": "no partition"})})
    assert fleet.pool.room() == (8, 8)
    fleet.now += 3600
    control = any_lake.home.journal().new_stream("ctl", "run")
    fleet.pool.give([task.model_copy(update={"assignment_id": "rl/0/0"})], control)
    assert fleet.returned_within(45) == ["rl/0/0"]
