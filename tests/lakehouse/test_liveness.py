import shutil
import subprocess
import sys

import pytest
from commands import PIPES, as_json, tracelake
from playing import sql
from serving import serving

import tracelake as library
from tracelake.api.queries import episodes
from tracelake.core.errors import TracelakeError
from tracelake.ingest import Recorder
from tracelake.lakehouse.lake import OfflineLake
from tracelake.replay.sources import Sources
from tracelake.stream.control_events import RunEnded, RunResumed, RunStarted
from tracelake.stream.episode_events import EpisodeStarted
from tracelake.stream.home import Home, Locations

STATUS = "SELECT status FROM runs"
_HOLDER = """
import sys
from tracelake.ingest import Recorder
from tracelake.stream.control_events import RunStarted

home = (recorder := Recorder(sys.argv[1])).home
with home.leases.holding(home.run_lease("r")), recorder.episode("Scan it.") as episode:
    home.record_decision(RunStarted(config={}, platform={}), "r")
    print(episode.id, flush=True)
    sys.stdin.read()
"""


def start(home):
    home.record_decision(RunStarted(config={}, platform={}), "r")


def test_a_killed_run_and_recorder_are_lost_to_every_reader(lake):
    path = lake.home.path
    with (
        subprocess.Popen([sys.executable, "-c", _HOLDER, path], stdin=subprocess.PIPE, **PIPES) as holder,
        library.open(path) as home,
        serving(path) as server,
    ):
        recorded = holder.stdout.readline().strip()
        played = lake.home.journal().new_stream("ep", "r")
        played.record(EpisodeStarted(source="model"))

        def states():
            return {
                home.sql(STATUS)["status"][0].as_py(),
                server.json("/api/runs")[0]["status"],
                *(server.json(f"/api/episodes/{each}")["episode"]["status"] for each in (recorded, played.id)),
            }

        assert (states(), len(server.json("/api/episodes")["running"])) == ({"running"}, 2)
        with pytest.raises(TracelakeError, match="is running"):
            home.episode(recorded)
        holder.kill()
        holder.wait()
        assert (states(), server.json("/api/episodes")["running"]) == ({"lost"}, [])
        assert b'tracelake_runs{status="lost"} 1' in server.ask("/metrics").body
        assert b"tracelake resume r --home " in server.ask("/runs/r").body
        assert b'id="lost"' in server.ask(f"/episodes/{recorded}").body
        listed = server.ask("/episodes").body.decode()
        assert ">2 lost<" in listed and f'href="/episodes/{recorded}"' in listed
        assert [each["episode_id"] for each in server.json("/api/episodes?run=r")["lost"]] == [played.id]
        with pytest.raises(TracelakeError, match=r"is lost\. It never ended"):
            home.episode(recorded)
    assert as_json(path, "sql", STATUS) == [{"status": "lost"}]
    assert "tracelake resume r --home " in tracelake(path, "status").stdout
    assert lake.rows("runs", STATUS) == [{"status": "running"}]
    assert OfflineLake(lake.home, lake.reader.assemble).query(STATUS) == [{"status": "lost"}]


@pytest.mark.parametrize("is_taken_in", [False, True])
def test_a_run_that_ends_under_a_reader_is_not_lost(lake, is_taken_in):
    with lake.home.leases.holding(lake.home.run_lease("r")):
        start(lake.home)
        snapshot = lake.snapshot()
        lake.home.record_decision(RunEnded(attempt=1, status="completed"), "r")
    if is_taken_in:
        lake.refresh()
    with snapshot:
        assert snapshot.tuples(STATUS) == [("running",)]
    assert sql(lake, STATUS) == [("completed",)]


def test_a_run_on_a_bucket_lives_while_another_machine_holds_it(lake, bucket, tmp_path):
    lake.home.remember(Locations(lake=bucket))
    with Home(shutil.copytree(lake.home.path, tmp_path / "other", ignore=shutil.ignore_patterns("log.*"))) as other:
        with other.leases.holding(other.run_lease("r")):
            start(lake.home)
            assert sql(lake, STATUS) == [("running",)]
        assert sql(lake, STATUS) == [("lost",)]
        with other.leases.holding(other.run_lease("r")):
            lake.home.record_decision(RunResumed(attempt=2, platform={}), "r")
            assert sql(lake, STATUS) == [("running",)]


def test_a_recorder_whose_lock_is_elsewhere_is_not_given_up(lake):
    with Recorder(lake.home.path) as recorder, recorder.episode() as episode:
        shutil.rmtree(lake.home.path / "recorders")
        with lake.snapshot() as snapshot:
            found = episodes.episode(lake.reader, Sources(lake), snapshot, episode.id, reveal=False)
    assert found["episode"]["status"] == "running"
    Recorder(lake.home.path).close()
    assert not [*(lake.home.path / "recorders").iterdir()]
