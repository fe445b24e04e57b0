import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pytest
from commands import spawn, tracelake, wait_for
from deltalake import DeltaTable
from playing import AsStored, logged, play, record, sql
from toy_environment import Toy

from tracelake.ingest.lakes import open_lake
from tracelake.lakehouse.audit.tables import audit
from tracelake.lakehouse.materializer import log_to_events as ingestion
from tracelake.lakehouse.schemas import DERIVED, SCHEMAS
from tracelake.lakehouse.status import omissions
from tracelake.lakehouse.table import Superseded, Table
from tracelake.lakehouse.upkeep.relocation import move_tables
from tracelake.lakehouse.watermarks import POSITION, stored_offsets
from tracelake.replay.corrections.standing import Standing
from tracelake.sandbox.tools import call
from tracelake.stream.control_events import EpisodesWithdrawn, IncidentClosed
from tracelake.stream.episode_events import EpisodeEnded, EpisodeStarted
from tracelake.stream.event import Event
from tracelake.stream.home import Home, Locations
from tracelake.stream.journal import Journal
from tracelake.stream.keys import SigningKey

TASKS = [f"train-{index}" for index in range(6)]


def assert_exactly_once(lake, episodes):
    lake.refresh()
    hashes = {Event.decode(each.value).hash for each in logged(lake.home.log) if each.value.startswith(b"{")}
    assert sorted(hashes) == [identity for (identity,) in sql(lake, "SELECT hash FROM events ORDER BY 1")]
    counts = "SELECT (SELECT count(*) FROM episodes), (SELECT count(*) FROM stored_steps)"
    assert sql(lake, counts) == [(episodes, 2 * episodes)]


def test_resent_events_are_stored_once(any_lake):
    log = any_lake.home.log
    record(any_lake.home, tasks=TASKS)
    again = [("any key", each.value) for each in logged(log)]
    log.append(again)
    any_lake.refresh()
    log.append(again)
    assert_exactly_once(any_lake, 6)
    assert audit(any_lake).faults == []


def test_what_cannot_be_read_is_kept_whole_and_blocks_nothing(any_lake):
    junk = [b"\xff\0 not an event", b'{"format":3,"future":true}']
    any_lake.home.log.append([("k", value) for value in junk])
    any_lake.refresh()
    record(any_lake.home, tasks=TASKS)
    any_lake.refresh()
    assert sql(any_lake, 'SELECT record, "offset", error FROM dead_letters ORDER BY 2') == [
        (junk[0], 0, "not an event"),
        (junk[1], 1, "an event format that this release cannot read"),
    ]
    assert sql(any_lake, "SELECT count(*) FROM episodes") == [(6,)]


@pytest.mark.parametrize("name", ["dead_letters", "events", "steps", "episodes"])
def test_a_materializer_overtaken_just_before_its_commit_writes_nothing_twice(any_lake, monkeypatch, name):
    play(any_lake)
    record(any_lake.home, tasks=TASKS)
    any_lake.home.log.append([("k", b"junk")])
    commit, overtaken = Table.commit, []

    def stall_then_commit(table, *arguments, **options):
        if table.name == name and not overtaken:
            overtaken.append(name)
            record(any_lake.home)
            any_lake.refresh()
        commit(table, *arguments, **options)

    monkeypatch.setattr(Table, "commit", stall_then_commit)
    assert_exactly_once(any_lake, 8)
    assert overtaken
    assert sql(any_lake, "SELECT count(*) FROM dead_letters") == [(1,)]


def test_a_materializer_that_is_behind_is_not_starved_by_a_quicker_one(any_lake, monkeypatch):
    record(any_lake.home, tasks=TASKS)
    commit, lost = Table.commit, []

    def lose_unless_small(table, rows, *arguments, **options):
        if table.name == "events" and len(rows) > 5:
            commit(any_lake.table("events"), rows.slice(0, 0), {"another's partition": len(lost) + 1})
            lost.append(len(rows))
            assert len(lost) < 40
        commit(table, rows, *arguments, **options)

    monkeypatch.setattr(ingestion, "_FEWEST_RECORDS", 1)
    monkeypatch.setattr(Table, "commit", lose_unless_small)
    assert_exactly_once(any_lake, 6)
    assert lost and audit(any_lake).faults == []


def test_no_offset_passes_a_second_copy_before_its_event_is_stored(lake, broker, monkeypatch):
    """Another process may read the partitions in the other order, and take that copy for the first."""
    lake.home.remember(Locations(kafka=broker.address))
    record(lake.home)
    log, commit, checked = lake.home.log, Table.commit, []
    log._send([{"topic": log._topic, "partition": each.partition ^ 1, "value": each.value} for each in logged(log)])
    records = logged(log)

    def lose_once_and_check(table, rows, *arguments, **options):
        if not checked:
            checked.append(commit(lake.table("events"), rows.slice(0, 0), {"another's partition": 1}))
        commit(table, rows, *arguments, **options)
        reached = stored_offsets(lake.table("events"), log, log.ends())
        passed = {Event.decode(each.value).hash for each in records if each.offset < reached[each.partition]}
        with lake.stored("events") as snapshot:
            assert sorted(passed) == [each for (each,) in snapshot.tuples("SELECT hash FROM events ORDER BY 1")]
        checked.append(len(passed))

    monkeypatch.setattr(ingestion, "_FEWEST_RECORDS", 1)
    monkeypatch.setattr(Table, "commit", lose_once_and_check)
    ingestion.ingest(lake)
    assert len(checked) > 2 and checked[-1] == len(records) // 2


@pytest.mark.parametrize("name", ["events", "turns", "episodes"])
def test_a_crash_between_two_tables_shows_no_part_of_an_episode(lake, monkeypatch, name):
    lake.home.record_decision(IncidentClosed(incident_id="none", reason="So that the tables exist."))
    lake.refresh()
    record(lake.home, tasks=TASKS)
    lake.home.log.append([("k", b"junk")])
    commit = Table.commit

    def crash(table, *arguments, **options):
        if table.name == name:
            raise KeyboardInterrupt
        commit(table, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Table, "commit", crash)
        lake.refresh()
    assert sql(AsStored(lake), "SELECT count(*) FROM steps") == [(0,)]
    record(lake.home)
    assert_exactly_once(lake, 7)
    assert sql(lake, "SELECT count(*) FROM dead_letters") == [(1,)]


def test_a_table_stays_as_it_was_after_its_commit_and_cannot_commit_twice(lake):
    rows = pa.Table.from_pylist([{"episode_id": "a"}], SCHEMAS["labels"])
    for number in range(3):
        (table := lake.table("labels")).commit(rows, {f"mark-{number}": 1})
        assert (len(table.files()), table.mark(f"mark-{number}")) == (number, 0)
        with pytest.raises(Superseded):
            table.commit(rows, {})
    assert len(DeltaTable(table.storage.uri).file_uris()) == 3


def test_a_strangers_signature_is_noticed_before_and_after_trusted_ones(lake):
    closed, noticed = IncidentClosed(incident_id="none", reason="Any signed event."), []
    for key in (own := lake.home.key, SigningKey(), own):
        Journal(lake.home.log, lake.home.blobs, key).new_stream("ctl", None).record(closed)
        lake.refresh(events_only=True)
        noticed.append(["does not trust 1 " in each for each in omissions(lake)])
    assert noticed == [[], [True], [True]]


def start_materializer(lake):
    process = spawn(lake.home.path, "materialize", "--interval", "0.01")
    assert "events" in process.stderr.readline()
    return process


def test_kill_9_at_random_moments(any_lake):
    rng = random.Random(1)
    for _ in range(4):
        with start_materializer(any_lake) as process:
            record(any_lake.home, tasks=TASKS)
            time.sleep(rng.uniform(0, 0.6))
            process.kill()
    assert_exactly_once(any_lake, 24)
    assert audit(any_lake).faults == []


def test_a_stopped_materializer_that_was_replaced_wakes_harmlessly(any_lake):
    rng = random.Random(2)
    with start_materializer(any_lake) as process:
        try:
            for _ in range(5):
                record(any_lake.home, tasks=TASKS)
                time.sleep(rng.uniform(0, 0.3))
                process.send_signal(signal.SIGSTOP)
                any_lake.refresh()
                process.send_signal(signal.SIGCONT)
            record(any_lake.home, tasks=TASKS)
            wait_for(lambda: sql(AsStored(any_lake), "SELECT count(*) FROM episodes")[0][0] >= 36)
        finally:
            process.kill()
    assert_exactly_once(any_lake, 36)


def test_an_episode_whose_events_arrive_out_of_order_appears_when_it_is_whole(lake, tmp_path):
    record(lake.home)
    shutil.copytree(lake.home.path, tmp_path / "other", ignore=shutil.ignore_patterns("log.*"))
    with Home(tmp_path / "other") as home:
        for each in reversed(logged(lake.home.log)):
            assert sql(open_lake(home), "SELECT * FROM episodes") == []
            home.log.append([("k", each.value)])
            open_lake(home).refresh()
        assert_exactly_once(open_lake(home), 1)


def test_derived_tables_rebuild_from_events_alone(lake, monkeypatch):
    monkeypatch.setattr(ingestion, "BATCH_RECORDS", 7)
    record(lake.home, tasks=TASKS)
    lake.refresh()
    before = {name: sql(lake, f"SELECT * FROM {name} ORDER BY ALL") for name in DERIVED}
    lake.home.close()
    for path in lake.home.path.glob("log.sqlite*"):
        path.unlink()
    for name in ("episodes", "steps"):
        shutil.rmtree(lake.home.tables.path / name)
    lake.refresh()
    assert {name: sql(lake, f"SELECT * FROM {name} ORDER BY ALL") for name in DERIVED} == before


def test_tables_follow_the_trust_file(lake):
    play(lake)
    trust = lake.home.path / "trust.toml"
    trusted = trust.read_text()
    for text, episodes in (("", 0), (trusted, 1)):
        trust.write_text(text)
        lake.home.reload()
        lake.refresh()
        assert sql(lake, "SELECT count(*) FROM episodes") == [(episodes,)]


def test_small_files_are_compacted_without_losing_the_offsets(lake):
    for _ in range(60):
        record(lake.home)
        ingestion.ingest(lake)
    assert len(lake.table("events").files()) < 30
    assert lake.table("events").mark(POSITION) == len(logged(lake.home.log))
    assert_exactly_once(lake, 60)


def test_any_delta_client_reads_the_tables(lake):
    play(lake)
    for name in SCHEMAS:
        assert DeltaTable(lake.home.tables.path / name).protocol().min_reader_version == 1
    assert DeltaTable(lake.home.tables.path / "episodes").to_pyarrow_table()["reward"].to_pylist() == [1.0]


def test_a_home_still_works_after_it_is_moved_and_its_tables_too(lake, tmp_path):
    play(lake)
    move_tables(lake, str(lake.home.path / "tables"))
    lake.home.close()
    with Home(lake.home.path.rename(tmp_path / "moved")) as home:
        play(open_lake(home))
        assert open_lake(home).home.tables.path == tmp_path / "moved" / "tables"
        assert_exactly_once(open_lake(home), 2)


def test_a_trace_with_no_task_versions_or_score_fits_the_format(lake):
    stream = lake.home.journal().new_stream("ep", None)
    stream.add(EpisodeStarted(source="import", dataset="theirs"))
    stream.record(EpisodeEnded(status="completed", stop_reason="unknown"))
    assert audit(lake).faults == []
    assert sql(lake, "SELECT dataset, reward, success, versions.policy FROM episodes") == [("theirs", None, None, None)]


def test_every_read_sees_what_the_log_holds(any_lake):
    for count, read in enumerate(
        [
            lambda: len(any_lake.matching("true")),
            lambda: len(any_lake.query("FROM episodes")),
            lambda: len(any_lake.rows("events", "FROM events WHERE seq = 0")),
            lambda: len(any_lake.trusted([EpisodeEnded.type])),
        ],
        1,
    ):
        record(any_lake.home)
        assert read() == count
    [last] = record(any_lake.home)
    assert any_lake.records([last.episode_id])[last.episode_id].ref == last


def test_standing_misses_no_withdrawal_whoever_ingests_it(lake):
    standing = Standing(learner := open_lake(lake.home))
    for number, ingester in enumerate([learner, lake, learner, lake], 1):
        lake.home.record_decision(EpisodesWithdrawn(episode_ids=(f"ep-{number}",), reason="Gamed."))
        ingestion.ingest(ingester)
        standing.update()
        assert len(standing.withdrawn) == number


@pytest.mark.parametrize("cause", ["a deleted table", "another trusted key"])
def test_nobody_reads_a_table_that_is_half_built(lake, monkeypatch, cause):
    record(lake.home, tasks=[f"train-{number}" for number in range(4)])
    lake.refresh()
    if cause == "a deleted table":
        shutil.rmtree(lake.home.path / "lake" / "steps")
    else:
        with (lake.home.path / "trust.toml").open("a") as trust:
            trust.write(f'[[key]]\npublic = "{"0" * 64}"\nroles = []')
        lake.home.reload()
    reader, commit, seen = AsStored(lake), Table.commit, []

    def refuse():
        raise TimeoutError

    def read_after(*arguments, **options):
        commit(*arguments, **options)
        try:
            seen.append(reader.query("SELECT count(*) AS found FROM steps")[0]["found"])
        except TimeoutError:
            seen.append("refused")

    reader.finish_building = refuse
    monkeypatch.setattr("tracelake.lakehouse.materializer.derivation._MAX_POSITIONS", 20)
    monkeypatch.setattr(Table, "commit", read_after)
    lake.refresh()
    assert set(seen) == {"refused", 8}


def test_an_episode_comes_back_with_its_blob(lake):
    record(lake.home, [call("look")], Toy(b"x" * 300_000))
    (blobs := lake.home.path / "blobs").rename(aside := lake.home.path / "aside")
    assert "1 episode is left out" in tracelake(lake.home.path, "sql", "FROM episodes").stderr
    aside.rename(blobs)
    lake.refresh()
    assert sql(lake, "SELECT count(*), (SELECT count(*) FROM lost_blobs) FROM episodes") == [(1, 0)]
    assert audit(lake).faults == []


def test_a_read_only_home_answers_with_all_that_its_log_holds(lake):
    play(lake)
    record(lake.home)
    lake.home.close()

    def read_only(*arguments):
        home = lake.home.path
        command = [
            "bwrap",
            "--dev-bind",
            "/",
            "/",
            "--ro-bind",
            home,
            home,
            Path(sys.executable).with_name("tracelake"),
        ]
        return subprocess.run([*command, *arguments, "--home", home], capture_output=True, text=True)

    assert read_only("sql", "--csv", "SELECT count(*) AS n FROM episodes").stdout.split() == ["n", "2"]
    refused = read_only("withdraw", "--where", "true", "--reason", "No.", "--yes")
    assert (refused.returncode, "readonly" in refused.stderr) == (1, True)
