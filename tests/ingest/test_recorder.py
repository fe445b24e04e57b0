import asyncio
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import Enum

import pytest
from commands import environment, wait_for
from playing import logged, sql
from pydantic import BaseModel, Field
from traces import FAILED, LISTED, chat

from tracelake.core.errors import LogUnavailable, TracelakeError
from tracelake.ingest import Call, Recorder
from tracelake.lakehouse.audit.tables import audit

OWN_RESULTS = """SELECT count(*), count(DISTINCT episode_id) FROM steps JOIN episodes USING (episode_id)
                 WHERE observation = task_id"""


def test_threads_and_tasks_record_side_by_side(any_lake):
    def in_a_thread(name):
        with recorder.episode("Go.", task_id=name) as episode:
            for _ in range(3):
                episode.turn("Looking.", [("look", {"at": name})])
                episode.result(name)
            episode.end(reward=1)

    async def in_a_task(name):
        async with recorder.episode("Go.", task_id=name) as episode:
            for _ in range(3):
                await episode.step("look", {"at": name}, name)

    async def tasks():
        await asyncio.gather(*(in_a_task(f"task-{number}") for number in range(16)))

    with Recorder(any_lake.home.path, dataset="mine") as recorder, ThreadPoolExecutor(18) as pool:
        work = [pool.submit(asyncio.run, tasks()), *(pool.submit(in_a_thread, f"thread-{n}") for n in range(16))]
        assert [each.result() for each in work] == [None] * 17
    assert audit(any_lake).faults == []
    assert sql(any_lake, OWN_RESULTS) == [(96, 32)]
    assert sql(any_lake, "SELECT dataset, count(*), count(reward) FROM episodes GROUP BY 1") == [("mine", 32, 16)]


def test_an_event_is_in_the_log_when_its_call_returns(any_lake):
    with Recorder(any_lake.home.path) as recorder, recorder.episode() as episode:
        for count, message in enumerate(chat()["messages"], 2):
            episode.add(message)
            assert len(logged(any_lake.home.log)) == count
    any_lake.refresh()
    assert sql(any_lake, "SELECT observation, is_error FROM steps ORDER BY step") == [(LISTED, False), (FAILED, True)]


def test_any_value_can_be_recorded_and_secrets_are_masked(lake):
    failing = pytest.raises(KeyError)
    with failing, Recorder(lake.home.path) as recorder, recorder.episode(metadata={"at": lake}) as episode:
        episode.turn("\ud800", [Call("login", {"password": "hunter-two", "raw": b"\xff", "odd": "\ud800"}, id="x")])
        episode.result({"rate": float("nan"), "rest": (unread := iter("ab"))}, "x")
        assert next(unread) == "a"
        raise KeyError("Bearer " + "t0ken" * 5)
    lake.refresh()
    assert sql(lake, "SELECT status, error FROM episodes") == [("failed", "KeyError: 'Bearer [masked]'")]
    assert sql(lake, "SELECT arguments->>'password' FROM steps") == [("[masked]",)]
    with pytest.raises(TracelakeError, match="has ended"):
        episode.turn("late")


def test_while_the_log_is_away_a_call_waits_and_then_says_so(lake, monkeypatch):
    with Recorder(lake.home.path, timeout=0.6) as recorder, recorder.episode() as episode:
        append, is_away, tries = recorder.home.log.append, threading.Event(), []

        def unreliable(records):
            if is_away.is_set():
                tries.append(records)
                raise LogUnavailable("away")
            append(records)

        monkeypatch.setattr(recorder.home.log, "append", unreliable)
        is_away.set()
        with pytest.raises(LogUnavailable):
            episode.turn("one")
        tries.clear()
        (waiting := threading.Thread(target=episode.turn, args=["two"])).start()
        assert wait_for(lambda: tries) and waiting.is_alive()
        is_away.clear()
        waiting.join()
    lake.refresh()
    assert sql(lake, "SELECT text FROM turns ORDER BY turn") == [("one",), ("two",)]


def test_a_buffer_pushes_back_when_it_is_full_and_is_emptied_by_an_episodes_end(lake, monkeypatch):
    def agent():
        with recorder.episode() as episode:
            for number in range(20):
                episode.turn(str(number))
                returned.append(number)
        returned.append(len(logged(lake.home.log)))

    with Recorder(lake.home.path, buffer=5) as recorder:
        append, may_write, returned = recorder.home.log.append, threading.Event(), []
        monkeypatch.setattr(recorder.home.log, "append", lambda records: may_write.wait() and append(records))
        (running := threading.Thread(target=agent)).start()
        wait_for(lambda: len(returned) >= 4)
        running.join(0.2)
        held_at = list(returned)
        may_write.set()
        running.join()
    assert (held_at, returned[-1]) == ([0, 1, 2, 3], 22)


def run_script(lake, ending, buffer=0):
    script = f"""import os
from tracelake.ingest import Recorder
from tracelake.core.errors import LogUnavailable
recorder = Recorder(timeout=0.1, buffer={buffer})
episode = recorder.episode("Go.").__enter__()
episode.step("look", {{}}, "seen")
{ending}"""
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment(lake.home.path), capture_output=True, text=True
    )
    lake.refresh()
    return done.stderr


def test_exit_ends_what_is_open_and_a_kill_loses_nothing(any_lake):
    assert run_script(any_lake, "import sys; assert 'torch' not in sys.modules", buffer=99) == ""
    assert sql(any_lake, "SELECT status, stop_reason, steps FROM episodes") == [("truncated", "recorder_closed", 1)]
    run_script(any_lake, "os.kill(os.getpid(), 9)")
    assert sql(any_lake, "SELECT count(*) FROM events WHERE payload->>'text' = 'seen'") == [(2,)]


def test_exit_is_loud_about_what_it_could_not_record(lake):
    away = "def away(_): raise LogUnavailable('away')\nrecorder.home.log.append = away"
    assert "1 event was not recorded" in run_script(lake, away)
    assert "does not survive a fork" in run_script(lake, "os.wait() if os.fork() else episode.turn('child')")


def test_objects_are_recorded_as_their_values_less_what_they_exclude(lake):
    class Target(BaseModel):
        host: str
        private: str = Field(exclude=True)

    @dataclass(slots=True)
    class Scan:
        target: Target
        depth: Enum

    with Recorder(lake.home.path) as recorder, recorder.episode("Go.") as episode:
        episode.step("scan", Scan(Target(host="h", private="ours"), Enum("Depth", {"ALL": "all"}).ALL), "done")
    lake.refresh()
    [(arguments,)] = sql(lake, "SELECT arguments FROM steps")
    assert json.loads(arguments) == {"target": {"host": "h"}, "depth": "all"}
