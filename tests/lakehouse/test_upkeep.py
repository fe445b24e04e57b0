import os
import shutil
import time
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest
from commands import as_json, tracelake
from deltalake import DeltaTable
from deltalake.exceptions import CommitFailedError
from kafka import KafkaAdminClient, TopicPartition
from playing import logged, play, record, sql

from tracelake.core.errors import LogGap, MalformedEvent, TracelakeError
from tracelake.core.files import locked
from tracelake.core.leases import Lease
from tracelake.lakehouse.audit.tables import audit
from tracelake.lakehouse.materializer import log_to_events as ingestion
from tracelake.lakehouse.schemas import DERIVED, SCHEMAS
from tracelake.lakehouse.status import lag, sizes
from tracelake.lakehouse.table import Superseded
from tracelake.lakehouse.upkeep import dead_letters
from tracelake.lakehouse.upkeep import maintenance as upkeep
from tracelake.lakehouse.upkeep.vacuum import vacuum
from tracelake.lakehouse.views import VIEWS


def everything(lake):
    return {name: sql(lake, f"SELECT * FROM {name} ORDER BY ALL") for name in SCHEMAS}


def stored_files(lake, name="events"):
    return set((lake.home.tables.path / name).glob("part-*"))


def test_after_all_clean_up_the_tables_are_the_same_and_rebuild_from_events(lake):
    for _ in range(5):
        play(lake)
    before, size = everything(lake), sizes(lake.home)
    upkeep.maintain(lake, everything=True)
    assert (len(stored_files(lake)), logged(lake.home.log)) == (1, [])
    assert sizes(lake.home)["log"] < size["log"] and sizes(lake.home)["blobs"] == size["blobs"]
    for name in DERIVED:
        shutil.rmtree(lake.home.tables.path / name)
    assert audit(lake).faults == []
    assert everything(lake) == before
    assert play(lake).ended.success


def test_a_log_at_rest_drops_what_the_tables_hold_unless_a_run_is_going(lake, monkeypatch):
    def held():
        upkeep.keep_up(lake)
        return lake.home.log.bounds()[0]

    monkeypatch.setattr(upkeep, "_RECORDS_KEPT", 2)
    record(lake.home)
    assert held() == range(9)
    for file in lake.home.path.glob("log.sqlite*"):
        os.utime(file, (time.time() - 130,) * 2)
    lake.home.run_folder("going").mkdir(parents=True)
    with locked(lake.home.run_folder("going") / "lock", wait=False):
        assert held() == range(9)
    assert (held(), lake.length) == (range(7, 9), 9)


def test_clean_up_comes_by_itself_and_spares_what_is_recent_or_unread(lake, monkeypatch):
    def as_if_due():
        os.utime(lake.home.path / "maintenance.lock", (0, 0))
        upkeep.keep_up(lake)

    play(lake)
    play(lake)
    upkeep.keep_up(lake)
    lake.table("events").compact()
    (orphan := lake.home.tables.path / "events" / "part-orphan.parquet").touch()
    os.utime(orphan, (time.time() - 7200,) * 2)
    files = stored_files(lake)
    upkeep.keep_up(lake)
    assert stored_files(lake) == files
    as_if_due()
    assert (stored_files(lake), len(logged(lake.home.log))) == (files - {orphan}, 18)

    class Later(datetime):
        @classmethod
        def now(cls, _):
            record(lake.home)
            return datetime.now(UTC) + timedelta(hours=25)

    monkeypatch.setattr(upkeep, "datetime", Later)
    as_if_due()
    assert lake.home.log.bounds() == {0: range(18, 27)}
    assert audit(lake).episodes == 3


def test_a_writer_that_stalled_cannot_commit_a_file_that_was_cleaned_away(lake):
    play(lake)
    play(lake)
    writer, compactor = lake.table("events"), DeltaTable(lake.home.tables.path / "events")
    for _ in range(2):
        (lake.home.tables.path / "events" / "part-not-committed-yet.parquet").write_bytes(b"x")
        before = lake.table("events").version
        assert vacuum(lambda: lake.table("events"), Lease(), 1, everything=True) == 1
        assert lake.table("events").version == before + 1
    with pytest.raises(Superseded):
        writer.commit(pa.Table.from_pylist([{"hash": "x"}], SCHEMAS["events"]), {})
    with pytest.raises(CommitFailedError):
        compactor.optimize.compact()


def test_nothing_is_removed_from_under_a_run(lake):
    (folder := lake.home.path / "runs" / "busy").mkdir(parents=True)
    with locked(folder / "lock", wait=True), pytest.raises(TracelakeError, match="run busy"):
        upkeep.maintain(lake, everything=True)


def test_a_log_trimmed_past_the_lake_is_a_loud_error_until_it_is_accepted(any_lake):
    home = any_lake.home
    play(any_lake)
    record(home)
    assert (lag(any_lake).unread_records, lag(any_lake).lost_records) == (9, 0)
    if home.locations.kafka:
        with KafkaAdminClient(bootstrap_servers=home.locations.kafka) as admin:
            admin.delete_records({TopicPartition(home.topic, part): end for part, end in home.log.ends().items()})
    else:
        home.log.trim(18)
    with pytest.raises(LogGap, match="needed next"):
        any_lake.refresh()
    assert as_json(home.path, "status", exits=1)["lost_records"] == 9
    assert "--skip-gap" in tracelake(home.path, "sql", "SELECT 1", exits=1).stderr
    assert "lost offsets" in tracelake(home.path, "materialize", "--skip-gap").stderr
    assert play(any_lake).ended.success
    assert [fault["check"] for fault in audit(any_lake).faults] == ["dead_letters"]


def test_dead_letters_are_retried_after_an_upgrade_or_given_up(lake, monkeypatch):
    def older_release(*_):
        raise MalformedEvent("an event format that this release cannot read")

    record(lake.home)
    lake.home.log.append([("k", b"junk")])
    with monkeypatch.context() as patch:
        patch.setattr(ingestion, "read_record", older_release)
        lake.refresh()
    assert as_json(lake.home.path, "status")["dead_letters"] == 10
    assert as_json(lake.home.path, "dead-letters", "retry", exits=1) == {"recovered": 9, "left": 1}
    assert (dead_letters.retry(lake), sql(lake, "SELECT reward FROM episodes")) == (0, [(1,)])
    assert len(audit(lake).faults) == 1
    assert dead_letters.discard(lake, "somebody's test") == 1
    assert audit(lake, page := lake.home.path / "audit" / "index.html").faults == []
    assert "reward_error" in page.read_text()


def test_a_view_has_the_columns_of_the_table_behind_it(lake):
    with lake.snapshot() as snapshot:
        for name in VIEWS.keys() & SCHEMAS.keys() - {"releases"}:
            # A segment's link to its trunk is only how it is stored.
            shown = [each for each in SCHEMAS[name].names if name != "trajectories" or each not in ("trunk", "shared")]
            assert snapshot.select(VIEWS[name])[0] == shown
