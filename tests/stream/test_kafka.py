"""What only Kafka has: security, topics, retention and outages. All against a real broker."""

import os
import subprocess
import time
from contextlib import closing
from datetime import UTC, datetime

import pytest
from commands import tracelake, wait_for
from kafka import KafkaAdminClient, TopicPartition
from kafka.admin import ConfigResource
from kafka.coordinator.consumer import ConsumerCoordinator
from playing import REPORT, SOLVE, logged, play, record, sql
from toy_environment import Toy

from tracelake.api.catalog import diagnose_home
from tracelake.core.errors import BadInput, LogGap, LogUnavailable
from tracelake.ingest.lakes import open_lake
from tracelake.lakehouse.audit.tables import audit
from tracelake.lakehouse.upkeep.relocation import move_log
from tracelake.stream.home import Home, Locations
from tracelake.stream.log.broker import Broker, free_port
from tracelake.stream.log.kafka_topics import config_faults, topic_configs

PASSWORD = "correct-horse-battery"


def home_on(folder, address, settings):
    folder.mkdir(exist_ok=True)
    (folder / "settings.toml").write_text(f"[kafka]\n{settings}")
    home = Home(folder)
    home.remember(Locations(kafka=address))
    return home


def test_a_topic_made_beforehand_is_used_and_none_is_created(broker, tmp_path):
    with home_on(tmp_path, broker.address, 'topic_prefix = "team.a"\ncreate_topics = false') as home:
        with pytest.raises(BadInput, match=r"no topic team\.a\.events"):
            home.log.bounds()
        with KafkaAdminClient(bootstrap_servers=broker.address) as admin:
            layout = {"team.a.events": {"num_partitions": 7, "replication_factor": 1}}
            admin.create_topics(layout, wait_for_metadata=True)
        assert play(open_lake(home)).ended.success
        assert len(home.log.bounds()) == 7


def test_a_resent_event_is_stored_once_although_the_partitions_changed(broker, tmp_path):
    with home_on(tmp_path, broker.address, "partitions = 1") as home:
        record(home, tasks=[f"train-{index}" for index in range(8)])
        stored = sql(open_lake(home), "SELECT count(*) FROM events")
        with KafkaAdminClient(bootstrap_servers=broker.address) as admin:
            admin.create_partitions({home.topic: 5})
        home.close()
        home.log.append([(str(each.offset), each.value) for each in logged(home.log)])
        assert len({each.partition for each in logged(home.log)}) > 1
        assert sql(open_lake(home), "SELECT count(*) FROM events") == stored
        assert audit(open_lake(home)).faults == []


def test_a_worker_gets_its_lane_although_a_poll_times_out_during_a_rejoin(broker, tmp_path, monkeypatch):
    assign = ConsumerCoordinator._perform_assignment
    joins = []

    def empty_and_then_slow(coordinator, *given):
        """As when the first join comes before the topic's metadata, on a busy machine."""
        joins.append(shares := assign(coordinator, *given))
        if len(joins) == 1:
            coordinator._assignment_snapshot = {}
            for share in shares.values():
                share.assigned_partitions = []
        elif len(joins) == 2:
            time.sleep(0.5)
        return shares

    monkeypatch.setattr(ConsumerCoordinator, "_perform_assignment", empty_and_then_slow)
    with home_on(tmp_path, broker.address, "") as home, closing(home.log.inbox("worker", 6)) as inbox:
        lane = wait_for(lambda: inbox.take(0.2) or inbox.lane(), 30)
        home.log.deliver([(lane, b"order")])
        assert wait_for(lambda: inbox.take(0.2), 30) == [b"order"]
    assert len(joins) >= 2


def test_a_busy_worker_keeps_no_newcomer_waiting(broker, tmp_path):
    with home_on(tmp_path, broker.address, "") as home, closing(home.log.inbox("busy", 6)) as busy:
        wait_for(lambda: busy.take(0.2) or busy.lane(), 30)
        with closing(home.log.inbox("new", 6)) as new:
            wait_for(lambda: new.take(0.2) or (new.lane() and new.lane() != busy.lane()), 30)


def test_records_that_expired_unread_are_a_loud_error(broker, tmp_path):
    with home_on(tmp_path, broker.address, "partitions = 1") as home:
        record(home)
        with KafkaAdminClient(bootstrap_servers=broker.address) as admin:
            admin.delete_records({TopicPartition(home.topic, 0): 3})
        with pytest.raises(LogGap, match="holds offsets 3"):
            open_lake(home).refresh()


def test_switching_logs_leaves_no_event_behind(broker, lake):
    record(lake.home)
    move_log(lake, broker.address, pytest.fail)
    record(lake.home)
    move_log(lake, "off", pytest.fail)
    play(lake)
    assert sql(lake, "SELECT count(*), count(DISTINCT log) FROM events WHERE type = 'episode.ended'") == [(3, 2)]


def test_with_the_broker_down_no_tool_runs_and_nothing_is_reported(tmp_path):
    calls = []
    with (
        Broker(tmp_path / "broker", port=0) as broker,
        home_on(tmp_path / "home", broker.address, "timeout_seconds = 4") as home,
    ):
        play(open_lake(home))

        def kill_broker():
            calls.append("ran")
            broker.process.kill()
            broker.process.wait()

        toy = Toy(on_call=kill_broker)
        with pytest.raises(LogUnavailable):
            record(home, [SOLVE, SOLVE, REPORT], toy)
    assert (calls, toy.teardowns) == (["ran"], 1)

    witness = tmp_path / "witness"
    arguments = ("env", "play", "toy", "--task", "train-0", "--reference", "--json")
    result = tracelake(home.path, *arguments, exits=1, TOY_WITNESS=str(witness))
    assert (result.stdout, witness.exists()) == ("", False)
    assert broker.address in result.stderr
    assert "may be behind" in tracelake(home.path, "sql", "SELECT count(*) FROM episodes").stderr

    with Broker(tmp_path / "broker", broker.port), Home(home.path) as again:
        open_lake(again).refresh()
        # The decision for the call that ran had been acknowledged, so it outlives kill -9 of the broker.
        assert sql(open_lake(again), "SELECT count(*) FROM events WHERE type = 'gate.decided'") == [(3,)]
        assert sql(open_lake(again), "SELECT count(*) FROM episodes") == [(1,)]


def test_sasl_over_tls(tmp_path, monkeypatch):
    keytool = ["keytool", "-keystore", tmp_path / "store.p12", "-storepass", "changeit", "-alias", "broker"]
    names = ["-dname", "CN=localhost", "-ext", "san=dns:localhost,ip:127.0.0.1"]
    subprocess.run([*keytool, "-genkeypair", "-keyalg", "EC", *names], check=True, capture_output=True)
    subprocess.run([*keytool, "-exportcert", "-rfc", "-file", tmp_path / "ca.pem"], check=True, capture_output=True)
    broker, secure = Broker(tmp_path / "broker", port=0), f"127.0.0.1:{free_port()}"
    login = "org.apache.kafka.common.security.plain.PlainLoginModule"
    broker.properties["listeners"] += f",SECURE://{secure}"
    broker.properties["listener.security.protocol.map"] += ",SECURE:SASL_SSL"
    broker.properties |= {
        "sasl.enabled.mechanisms": "PLAIN",
        "listener.name.secure.plain.sasl.jaas.config": f'{login} required user_ada="{PASSWORD}";',
        "ssl.keystore.location": str(tmp_path / "store.p12"),
        "ssl.keystore.password": "changeit",
    }
    sasl = 'timeout_seconds = 4\nsecurity_protocol = "SASL_SSL"\nsasl_mechanism = "PLAIN"\nusername = "ada"\n'
    with broker:
        monkeypatch.setenv("TRACELAKE_KAFKA_PASSWORD", PASSWORD)
        with home_on(tmp_path / "home", secure, sasl + 'ca_file = "../ca.pem"') as home:
            assert play(open_lake(home)).ended.success
            assert home.masker.mask(f"is {PASSWORD}") == "is [masked]"
        with home_on(tmp_path / "unknown certificate", secure, sasl) as home, pytest.raises(LogUnavailable):
            record(home)
        monkeypatch.setenv("TRACELAKE_KAFKA_PASSWORD", "wrong")
        with Home(tmp_path / "home") as home, pytest.raises(LogUnavailable):
            record(home)


def test_our_topics_lose_nothing_and_doctor_names_what_is_wrong_with_a_users_own(broker, tmp_path):
    prefix, risky = (
        tmp_path.name + os.urandom(4).hex(),
        {"retention.bytes": "1000", "retention.ms": "60000", "min.insync.replicas": "2"},
    )
    with (
        home_on(tmp_path / "ours", broker.address, "") as home,
        KafkaAdminClient(bootstrap_servers=broker.address) as admin,
    ):
        home.log.deliver([("0", b"")])
        topics = [home.topic, home.topic.replace(".events", ".tasks")]
        for configs in admin.describe_configs([ConfigResource("TOPIC", each) for each in topics])["topic"].values():
            assert (configs["retention.bytes"]["value"], configs["min.insync.replicas"]["value"]) == ("-1", "1")
        assert [vars(each) for each in diagnose_home(home.path, None)] == [
            {"part": f"topic {each}", "fault": None} for each in topics
        ]
        layout = {"num_partitions": 1, "replication_factor": 1, "configs": risky}
        admin.create_topics({f"{prefix}.events": layout}, wait_for_metadata=True)
    with home_on(tmp_path / "theirs", broker.address, f'topic_prefix = "{prefix}"') as home:
        [found] = diagnose_home(home.path, None)
        assert {each.split()[0] for each in found.fault.split(". ")} == risky.keys()
        with pytest.raises(BadInput, match="not LogAppendTime"):
            home.log.offsets_at(datetime.now(UTC))
        home.log.stamp_arrivals()
        wait_for(home.log._is_stamped)
    in_sync = topic_configs(3, -1) | {"max.message.bytes": "1048588"}
    assert config_faults(in_sync, 3, 3, must_last=True, must_stamp=True) == []
    [fault] = config_faults(in_sync | {"min.insync.replicas": "1"}, 3, 3, must_last=True, must_stamp=True)
    assert fault.endswith("lost with one broker; set it to 2")
