import gc
import signal
import threading
from unittest.mock import Mock

import pytest
from playing import play, record, sql

from tracelake.api.reader import Reader
from tracelake.core.display import exactly
from tracelake.core.errors import BadInput
from tracelake.lakehouse.materializer.log_to_events import ingest_batch

CONTRACT = {
    "events": "stream_id seq type schema_version time run_id versions payload prev_hash hash signature "
    "partition offset",
    "episodes": "episode_id run_id environment task_id split source dataset group_id seed status stop_reason versions "
    "authorized contained task_score evidence_score reward success quarantined withdrawn",
    "turns": "episode_id turn text reasoning prompt_tokens completion_tokens",
    "steps": "episode_id turn step tool arguments decision reason observation",
    "trajectories": "token_ids action_mask logprobs tokenizer_hash policy_versions",
    "runs": "run_id config status",
    "policies": "policy_version parent run_id step weights_hash path",
    "updates": "run_id step loss reward entropy kl gradient_norm",
    "samples": "run_id step policy_version episode_id origin lag reward advantage weight",
    "evaluations": "run_id arm split policy_version episodes success_rate violation_rate over_refusal_rate "
    "environment_failure_rate",
    "incidents": "incident_id",
    "dead_letters": "record error",
}


def test_an_open_home_sees_new_episodes_and_outlasts_a_bad_query(lake):
    with Reader(lake.home.path) as home:
        counts = [home.sql(query := "SELECT count(*) AS found FROM episodes")["found"][0].as_py()]
        play(lake)
        for _ in range(2):
            counts += home.sql(query)["found"].to_pylist() + home.sql(query)["found"].to_pylist()
            with pytest.raises(BadInput, match="nothing"):
                home.sql("SELECT nothing FROM episodes")
    assert counts == [0, 1, 1, 1, 1]


def test_a_new_home_has_every_table_and_column(lake):
    with lake.snapshot() as snapshot:
        for table, columns in CONTRACT.items():
            assert set(columns.split()) <= set(snapshot.select(f"SELECT * FROM {table}")[0])


def test_sql_only_reads_the_tables(lake):
    play(lake)
    key, data = lake.home.path / "key.pem", lake.table("episodes").files()[0]
    for query in (
        "",
        "DROP VIEW episodes",
        "SELECT 1; SELECT 2",
        f"COPY (SELECT 1) TO '{data}'",
        f"EXPLAIN ANALYZE COPY (SELECT 1) TO '{data}'",
        f"SELECT * FROM query('COPY (SELECT 1) TO ''{data}''')",
        "SET enable_external_access = true",
        f"ATTACH '{lake.home.path}/new.db'",
        f"SELECT * FROM read_text('{key}')",
        f"SELECT * FROM glob('{lake.home.path.parent}/*')",
        "SELECT nothing FROM episodes",
    ):
        with pytest.raises(BadInput):
            sql(lake, query)
    assert sql(lake, "WITH e AS (FROM episodes) SELECT reward FROM e; -- a comment") == [(1.0,)]


def test_payloads_and_versions_can_be_queried(lake):
    play(lake)
    query = "SELECT payload->>'decision', versions.policy[:9] FROM events WHERE type = 'gate.decided'"
    assert sql(lake, query) == [("allow", "reference")] * 2


def test_columns_of_one_name_are_told_apart(lake):
    with lake.snapshot() as snapshot:
        assert len(set(snapshot.select("SELECT 1 AS a, 2 AS a, 3 AS a_1")[0])) == 3


def test_durations_and_other_rare_types_print_as_sql_spells_them(lake):
    printed = {
        "INTERVAL '0.731291 seconds'": "00:00:00.731291",
        "{'took': [-INTERVAL 90 SECONDS], 'n': 1}": '{"took": ["-00:01:30"], "n": 1}',
        "MAP {1: INTERVAL 1 DAY}": '[[1, "1 day"]]',
        "[TIMESTAMP_NS '2020-01-01 00:00:00.123456789']": '["2020-01-01 00:00:00.123456789"]',
        "TIMETZ '12:00:01+02'": "12:00:01+02",
        "'101'::BIT": "101",
        f"{2**128 - 1}::UHUGEINT": str(2**128 - 1),
        "12345678901234567890.12": "12345678901234567890.12",
    }
    rows = sql(lake, f"SELECT range, {', '.join(printed)} FROM range(3) ORDER BY 1 DESC")
    assert [row[0] for row in rows] == [2, 1, 0] and [*map(exactly, rows[0][1:])] == [*printed.values()]


def test_ctrl_c_during_a_query_stays_an_interrupt(lake, monkeypatch):
    """A real signal reaches DuckDB only at times, so this raises what DuckDB then does."""
    with lake.snapshot() as snapshot, pytest.raises(KeyboardInterrupt):
        monkeypatch.setattr(snapshot, "execute", Mock(side_effect=RuntimeError("Query interrupted")))
        snapshot.tuples("SELECT 1")


@pytest.mark.parametrize("read", [lambda s, query: s.select_table(query), lambda s, query: list(s.select(query)[1])])
@pytest.mark.parametrize("at_once", [0, 300_000])
def test_ctrl_c_stops_a_users_endless_query(lake, read, at_once):
    before, snapshot = signal.signal(signal.SIGUSR1, signal.default_int_handler), lake.snapshot()
    give_up = Mock(side_effect=snapshot.connection.interrupt)
    (last_resort := threading.Timer(30, give_up)).start()
    # Python drops an interrupt that lands in a finalizer, as of what an earlier test left.
    gc.disable()
    try:
        with pytest.raises(KeyboardInterrupt), snapshot:
            snapshot.select_table("SELECT 1")
            threading.Timer(0.3, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]).start()
            read(snapshot, f"FROM range(1e15::BIGINT) WHERE range < {at_once} OR hash(range) = 1")
    finally:
        gc.enable()
        last_resort.cancel()
        signal.signal(signal.SIGUSR1, before)
    give_up.assert_not_called()


def test_a_reader_whose_goal_others_have_passed_does_not_race_them_further(lake):
    play(lake)
    goal = lake.home.log.ends()
    play(lake)
    record(lake.home)
    length = lake.length
    assert ingest_batch(lake, lake.home.log, goal) and lake.length == length
