"""What a worker's key can do, and what it cannot. Joining and revoking run against the real broker and bucket."""

import shutil
import time
from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import islice

import pytest
from commands import as_json, fork, tracelake
from machines import beside, obey, ordered, share
from playing import record, sql
from serving import serving
from toy_environment import Toy
from traces import chat, import_records

from tracelake.api.catalog import diagnose_home
from tracelake.core.errors import BadInput, TracelakeError
from tracelake.fleet.machines import announce, revoke
from tracelake.ingest.lakes import open_lake
from tracelake.lakehouse.audit.tables import audit
from tracelake.lakehouse.watermarks import REBUILDS
from tracelake.replay.buffer.admission import Admission
from tracelake.replay.reexecution import replay
from tracelake.replay.sources import Sources, Unavailable, secrets_of
from tracelake.rollout.agents.scripted import ActionsAgent
from tracelake.rollout.incidents import incidents, open_incident
from tracelake.rollout.provenance import revisions_of
from tracelake.sandbox.scope import Scope
from tracelake.sandbox.tools import call
from tracelake.stream.control_events import IncidentClosed
from tracelake.stream.event import Event
from tracelake.stream.home import Home, Locations
from tracelake.stream.reward import RewardWeights
from tracelake.stream.watch import Watch

SECRET = "ghp_" + "a1B2c3D4e5F6" * 3


def admitted(lake, *episodes):
    left_out, admission = Counter(), Admission(lake, {"toy": revisions_of(Toy())}, RewardWeights())
    return [*admission.read(episodes, left_out)], dict(left_out)


def test_a_machine_joins_with_one_command_and_its_own_key_and_plays_what_it_is_ordered(lake, broker, bucket, tmp_path):
    home, folder = share(lake, broker, bucket).home, tmp_path / "other"
    with fork(home.path, "machine", "invite") as inviting:
        command = next(line for line in iter(inviting.stderr.readline, "") if "machine join" in line).split()[1:]
        assert "no open invitation" in tracelake(folder, *command[:-1], "guess", exits=2).stderr
        assert as_json(folder, *command, "--name", "gpu-1")["home"] == home.identity.id
        assert inviting.wait(60) == 0
    assert "no open invitation" in tracelake(tmp_path / "third", *command, exits=2).stderr
    assert not home.files.within("invitations").sizes()
    everything = b"".join(each.read_bytes() for each in folder.rglob("*") if each.is_file())
    assert home.key.pem().splitlines()[1] not in everything and home.secret.hex().encode() not in everything
    with Home(shutil.copytree(folder, tmp_path / "taken")) as machine:
        [listed] = as_json(home.path, "machine", "list")
        assert listed == {"name": "gpu-1", "key": machine.key.public, "roles": ["worker"], "revoked_since": None}
        with pytest.raises(TracelakeError, match="joined as a worker, and playing a task needs the role scope"):
            record(machine)
        with pytest.raises(TracelakeError, match="needs the home's secret"):
            import_records(open_lake(machine), chat())
        copy = call("put", path="work/answer", text=SECRET)
        episode = obey(machine, ordered(home), ActionsAgent([copy]))
        [played] = lake.records([episode.episode_id]).values()
        assert [*secrets_of(played, home).values()] == [SECRET] and SECRET not in played.verdict.sealed_secrets
        with pytest.raises(Unavailable, match="lacks the home's secret"):
            secrets_of(played, machine)
        assert as_json(home.path, "machine", "revoke", "gpu-1", "--reason", "retired")["kept_episodes"] == 1
    assert "key was revoked" in tracelake(folder, "worker", exits=1).stderr


def test_a_home_keeps_its_topic_and_import_hashes_with_another_key_and_an_older_home_keeps_its_own(lake, tmp_path):
    home = lake.home
    older = shutil.copytree(home.path, tmp_path / "older", ignore=shutil.ignore_patterns("identity.toml", "secret"))
    assert (Home(older).topic, Home(older).derive(b"x")) == (
        f"tracelake-{home.key.public[:8]}.events",
        home.key.derive(b"x"),
    )
    for folder in (home.path, older):
        (folder / "key.pem").unlink()
        assert Home(folder).topic == home.topic and Home(folder).key.public != home.key.public
    assert Home(home.path).derive(b"x") == home.derive(b"x")
    with pytest.raises(TracelakeError, match="knows its imports by the key"):
        Home(older).require_import_hashes()


def test_a_worker_can_sign_no_scope_and_admit_nobody_and_can_open_an_incident_but_not_close_it(lake):
    home, (machine, admission) = lake.home, beside(lake.home)
    with machine:
        announce(home, admission)
        machine.fetch_roster()
        wide, honest = Scope(write=("*",)), obey(machine, ordered(home))
        with pytest.raises(TracelakeError, match="not trusted to sign scopes"):
            obey(machine, ordered(machine, scope=wide))
        # Its own gate is in its own hands.
        machine.trust.joined[machine.key.public] = "worker", "scope", "controller"
        self_signed = obey(machine, ordered(machine, scope=wide))
        borrowed = obey(machine, ordered(home, "train-1", wide).model_copy(update={"task_id": "train-0"}))
        assert admitted(lake, honest, self_signed, borrowed) == ([honest.episode_id], {"unsigned_scope": 2})
        announce(machine, admission.model_copy(update={"roles": ("controller",)}))
        open_incident(machine, None, print, honest.episode_id, "toy", "a canary")
        machine.record_decision(IncidentClosed(incident_id=incidents(lake)[0]["incident_id"], reason="all is well"))
    assert sql(lake, "SELECT status FROM incidents") == [("open",)]
    home.fetch_roster()
    assert home.trust.joined == {machine.key.public: ("worker",)}
    assert [each["fault"].split()[3] for each in audit(lake).faults] == ["(machine.admitted)", "(incident.closed)"]


def test_episodes_that_overtake_their_machines_admission_count_and_a_timely_one_rebuilds_nothing(lake):
    home, (machine, admission) = lake.home, beside(lake.home)
    announce(home, beside(home, "idle")[1])
    with machine:
        machine.trust.joined[machine.key.public] = admission.roles
        obey(machine, ordered(home))
        assert (sql(lake, "SELECT count(*) FROM episodes"), lake.table("events").mark(REBUILDS)) == ([(0,)], 0)
    with Home(home.path) as another_process:
        announce(another_process, admission)
    assert sql(lake, "SELECT count(*) FROM episodes") == [(1,)]
    revoke(lake, "worker", None, "retired")
    assert (sql(lake, "SELECT count(*) FROM episodes"), lake.table("events").mark(REBUILDS)) == ([(1,)], 1)


def test_a_revoked_key_signs_nothing_however_it_dates_its_events_and_earlier_episodes_stay(lake, broker, monkeypatch):
    lake.home.remember(Locations(kafka=broker.address))
    home, (machine, admission) = lake.home, beside(lake.home)
    announce(home, admission)
    with machine, Home(home.path) as elsewhere:
        machine.fetch_roster()
        reader, earlier = open_lake(elsewhere), obey(machine, ordered(home))
        time.sleep(0.01)
        stolen_at, unsigned = datetime.now(UTC), Event.unsigned
        long_ago = {"time": stolen_at - timedelta(days=1)}
        monkeypatch.setattr(Event, "unsigned", lambda text, signer, fields: unsigned(text, signer, fields | long_ago))
        between = obey(machine, ordered(home))
        assert sql(reader, "SELECT count(*) FROM episodes WHERE started_at < now() - INTERVAL 1 HOUR") == [(1,)]
        watch = Watch(elsewhere, ["episode.ended"])
        with pytest.raises(BadInput, match="future"):
            revoke(lake, "worker", stolen_at + timedelta(days=1), "stolen")
        done = revoke(lake, "worker", stolen_at, "stolen")
        assert (done.kept_episodes, done.withdrawn_episodes) == (1, 1)
        assert watch.news() == []
        later = obey(machine, ordered(home))
        open_incident(machine, None, print, earlier.episode_id, "toy", "a false alarm")
        assert watch.news() == []
        assert sql(reader, "SELECT episode_id FROM episodes") == [(earlier.episode_id,)]
        assert admitted(reader, earlier, between, later) == ([earlier.episode_id], {"unverified": 2})
        assert incidents(reader) == []
        report = audit(reader)
        assert (report.faults, report.episodes, report.revoked_events) == ([], 1, 5)
    with serving(home.path) as server, server.listen("start=beginning&type=episode.ended") as events:
        trusted = {event["stream_id"]: event["trusted"] for _, event in islice(events, 3)}
    assert trusted == {earlier.episode_id: True, between.episode_id: False, later.episode_id: False}


def test_what_a_revoked_learner_ordered_earlier_is_still_admitted_and_replayed(lake):
    learner, admission = beside(lake.home, "standby")
    announce(lake.home, admission.model_copy(update={"roles": ("controller", "scope")}))
    machine, admission = beside(lake.home)
    announce(lake.home, admission)
    with machine:
        machine.fetch_roster()
        episode = obey(machine, ordered(learner))
        revoke(lake, "standby", None, "retired")
        machine.fetch_roster()
        with pytest.raises(TracelakeError, match="not trusted to sign scopes"):
            obey(machine, ordered(learner))
    assert admitted(lake, episode) == ([episode.episode_id], {})
    assert replay(lake, [episode.episode_id], Sources(lake), print).passed


def test_a_workers_incident_with_a_missing_blob_stops_no_reader(lake, monkeypatch):
    machine, admission = beside(lake.home)
    announce(lake.home, admission)
    with machine, monkeypatch.context() as patch:
        patch.setattr("tracelake.stream.journal.write_payload", lambda *_: '{"$blob":"' + "0" * 64 + '"}')
        open_incident(machine, None, print, "ep-1", "toy", "unreadable")
    assert (incidents(lake), sql(lake, "SELECT count(*) FROM incidents")) == ([], [(0,)])
    assert revoke(lake, "worker", None, "stolen").name == "worker"


def test_doctor_checks_the_bucket_that_it_is_given(lake, bucket):
    found = (next(diagnose_home(lake.home.path, None, each)).fault for each in (bucket, "s3://missing/agents"))
    assert next(found) is None and "NoSuchBucket" in next(found)
