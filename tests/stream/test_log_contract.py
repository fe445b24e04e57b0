"""What both logs promise."""

import multiprocessing
import sqlite3
from contextlib import closing
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from playing import logged

from tracelake.core.errors import LogGap
from tracelake.stream.home import Home
from tracelake.stream.payloads import MAX_INLINE_BYTES


@pytest.fixture
def log(any_lake):
    return any_lake.home.log


def ends(log):
    return {partition: held.stop for partition, held in log.bounds().items()}


def test_a_new_log_is_empty(log):
    assert set(ends(log).values()) == {0}
    assert log.read(ends(log), 10).records == []


@settings(max_examples=15)
@given(st.lists(st.tuples(st.sampled_from("abcdef"), st.binary(max_size=20)), max_size=40), st.integers(1, 50))
def test_every_record_is_read_once_and_each_key_in_order(log, records, limit):
    numbers = count()
    sent = [(key, b"%s %d %s" % (key.encode(), next(numbers), value)) for key, value in records]
    start, read = ends(log), []
    log.append(sent)
    while (batch := log.read(start, limit)).records:
        read += [record.value for record in batch.records]
        start = batch.next_offsets
    assert start == ends(log)
    assert sorted(read, key=lambda value: value[:1]) == [value for _, value in sorted(sent, key=lambda each: each[0])]


def test_another_reader_sees_the_same_name_and_places(any_lake, log):
    log.append([(str(key), b"x%d" % key) for key in range(20)])
    with closing(any_lake.home.open_log(any_lake.home.locations.kafka)) as other:
        assert other.name == log.name
        assert set(logged(other)) == set(logged(log))
        assert len(set(logged(other))) == 20


def test_the_largest_inline_event_fits(log):
    log.append([("a", b"x" * (MAX_INLINE_BYTES + 4096))] * 8)
    assert [len(record.value) for record in logged(log)] == [MAX_INLINE_BYTES + 4096] * 8


def test_reading_past_the_end_is_an_error(log):
    with pytest.raises(LogGap):
        log.read(ends(log) | {0: 5}, 10)


def test_processes_that_start_together_share_the_log(any_lake):
    script = (
        "from pathlib import Path; from tracelake.stream.home import Home; home = Home(Path(path)); "
        "[home.log.append([(name, f'{name} {n}'.encode())]) for n in range(30)]; home.close()"
    )
    spawn = multiprocessing.get_context("spawn")
    path = any_lake.home.path
    writers = [spawn.Process(target=exec, args=(script, {"path": path, "name": name})) for name in "abc"]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0, 0, 0]
    with Home(path) as home:
        values = [record.value.decode() for record in logged(home.log)]
    assert sorted(values, key=lambda value: value[0]) == [f"{name} {n}" for name in "abc" for n in range(30)]


def test_a_trim_does_not_wait_for_a_reader(lake):
    log = lake.home.log
    log.append([("key", b"x" * 3000)] * 100)
    with closing(sqlite3.connect(lake.home.path / "log.sqlite")) as reader:
        (rows := reader.execute("SELECT * FROM records")).fetchone()
        log.trim(99)
        assert (log.bounds(), len(rows.fetchall())) == ({0: range(99, 100)}, 99)
