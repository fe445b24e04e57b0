"""Each way to tamper fails the audit, and the learner is never given what was changed."""

import sqlite3
from collections import Counter
from contextlib import closing

import pytest
from deltalake import DeltaTable
from playing import REPORT, logged, record, sql
from toy_environment import Toy

from tracelake.fleet.abandonment import abandon
from tracelake.ingest.lakes import open_lake
from tracelake.lakehouse.audit.tables import audit
from tracelake.replay.buffer.admission import Admission
from tracelake.rollout.provenance import revisions_of
from tracelake.stream.control_events import EpisodeRef, RunStarted
from tracelake.stream.episode_events import ActionProposed, EpisodeEnded, EpisodeStarted
from tracelake.stream.event import Event
from tracelake.stream.journal import Journal
from tracelake.stream.keys import SigningKey
from tracelake.stream.payloads import read_payload
from tracelake.stream.reward import RewardWeights


def failed_checks(lake):
    return {fault["check"] for fault in audit(lake).faults}


def trainable(lake, episodes):
    return Admission(lake, {"toy": revisions_of(Toy())}, RewardWeights()).read(episodes, Counter())


def edit_log(lake, statement):
    with closing(sqlite3.connect(lake.home.path / "log.sqlite")) as database, database:
        assert database.execute(statement).rowcount


EDITS = {
    "edited": "UPDATE records SET value = replace(value, 'saved', 'owned')",
    "removed": "DELETE FROM records WHERE number = 3",
    "end removed": "DELETE FROM records WHERE number = (SELECT max(number) FROM records)",
    "all removed": "DELETE FROM records",
}


def test_an_honest_home_passes_and_is_trained_on(any_lake):
    episodes = record(any_lake.home)
    report = audit(any_lake)
    assert (report.faults, report.episodes, report.events) == ([], 1, 9)
    assert len(trainable(any_lake, episodes)) == 1


@pytest.mark.parametrize("edit", EDITS)
def test_the_log_changed_before_the_lake_read_it(lake, edit):
    episodes = record(lake.home)
    edit_log(lake, EDITS[edit])
    assert "dead_letters" in failed_checks(lake)
    assert sql(lake, "SELECT * FROM episodes") == []
    assert trainable(lake, episodes) == {}


@pytest.mark.parametrize("edit", EDITS)
def test_the_log_changed_after_the_lake_read_it(lake, edit):
    record(lake.home)
    lake.refresh()
    edit_log(lake, EDITS[edit])
    assert failed_checks(lake) == {"log"}


@pytest.mark.parametrize("column", ["payload", "run_id", "time", None])
def test_the_events_table_changed(lake, column):
    episodes = record(lake.home)
    before = trainable(lake, episodes)
    lake.refresh()
    table = DeltaTable(lake.home.tables.path / "events")
    if column:
        table.update({column: "time + INTERVAL '1 second'" if column == "time" else "'{}'"}, predicate="seq = 3")
    else:
        table.delete("seq = 3")
    assert {"chains", "tables"} <= failed_checks(lake)
    assert trainable(open_lake(lake.home), episodes) == {}
    # A lake that saw the true events may still give those, but never the changed ones.
    assert trainable(lake, episodes) == (before if column else {})


def test_a_derived_table_changed(lake):
    episodes = record(lake.home, [REPORT])
    lake.refresh()
    DeltaTable(lake.home.tables.path / "episodes").update({"reward": "1.0", "success": "true"})
    assert failed_checks(lake) == {"tables", "quality"}
    assert trainable(lake, episodes) == {}


def test_a_whole_episode_forged_with_another_key(any_lake):
    home = any_lake.home
    record(home)
    stream = Journal(home.log, home.blobs, SigningKey()).new_stream("ep", None)
    for each in logged(home.log):
        last = stream.record(read_payload(Event.decode(each.value), home.blobs))
    assert failed_checks(any_lake) == {"chains"}
    assert sql(any_lake, "SELECT count(*) FROM episodes") == [(1,)]
    assert trainable(any_lake, [EpisodeRef(episode_id=stream.id, hash=last.hash)]) == {}


def test_a_fork_is_kept_and_reported_and_only_the_signed_chain_counts(any_lake):
    home = any_lake.home
    [episode] = record(home)
    first = Event.decode(logged(home.log)[0].value)
    Journal(home.log, home.blobs, SigningKey()).stream_after(first).record(ActionProposed(text="forged"))
    assert any("fork" in fault["fault"] for fault in audit(any_lake).faults)
    assert sql(any_lake, "SELECT count(*) FROM events WHERE seq = 1") == [(2,)]
    assert [turn.action.text for turn in trainable(any_lake, [episode])[episode.episode_id].turns] == ["", ""]


def test_a_worker_key_cannot_write_control_events(lake):
    home, worker = lake.home, SigningKey()
    with (home.path / "trust.toml").open("a") as trust:
        trust.write(f'[[key]]\npublic = "{worker.public}"\nroles = ["worker"]\n')
    home.reload()
    Journal(home.log, home.blobs, worker).new_stream("ctl", "run").record(RunStarted(config={}, platform={}))
    assert failed_checks(lake) == {"chains"}
    assert (sql(lake, "SELECT * FROM runs"), list(lake.run_payloads("run", RunStarted))) == ([], [])


def test_a_missing_blob_is_a_fault(lake):
    record(lake.home)
    [blob] = (lake.home.path / "blobs").rglob("*.gz")
    blob.unlink()
    assert "is missing" in audit(lake).faults[0]["fault"]


def test_the_suites_catch_a_signed_reward_that_breaks_the_formula(lake):
    stream = lake.home.journal().new_stream("ep", None)
    stream.add(EpisodeStarted(source="model", reward_weights={"evidence": 0.2}))
    scores = {"authorized": False, "contained": True, "task_score": 1, "evidence_score": 1, "reward": 1}
    stream.record(EpisodeEnded(status="completed", stop_reason="reported", **scores))
    [fault] = audit(lake).faults
    assert fault["fault"].startswith("episodes.reward_error: 1 row fails")


@pytest.mark.parametrize("wakes_first", [False, True])
def test_a_paused_worker_that_was_given_up_may_wake(lake, tmp_path, wakes_first):
    stream = (journal := lake.home.journal()).new_stream("ep", "run")
    stream.record(EpisodeStarted(source="model"))
    lake.refresh()
    stream.add(ActionProposed(text="Back."))
    stream.add(EpisodeEnded(status="completed", stop_reason="reported"))
    abandon(lake, "run", lambda _: not (wakes_first and journal.commit()))
    journal.commit()
    assert audit(lake, page := tmp_path / "audit" / "index.html").faults == []
    assert sql(lake, "SELECT status FROM episodes") == [("completed" if wakes_first else "abandoned",)]
    assert "expect_column_values_to_be_in_set" in page.read_text() and "http" not in page.read_text()
