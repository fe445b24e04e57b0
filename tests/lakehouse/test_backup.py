import threading

import pytest
from commands import as_json, tracelake
from playing import play, sql
from running import from_folder, interrupt_at, resume, run, weights

from tracelake.core.errors import BadInput
from tracelake.ingest.lakes import open_lake
from tracelake.lakehouse.audit.tables import audit
from tracelake.lakehouse.upkeep import maintenance as upkeep
from tracelake.lakehouse.upkeep.backup import back_up, restore
from tracelake.stream.control_events import EpisodesWithdrawn
from tracelake.stream.home import Home

pytestmark = pytest.mark.usefixtures("no_quality_suites")
EPISODES = "FROM episodes ORDER BY ALL"


def test_a_restored_home_has_the_same_tables_and_takes_new_events(any_lake, tmp_path):
    for _ in range(12):
        play(any_lake)
    upkeep.maintain(any_lake, everything=True)
    play(any_lake)
    file, home = tmp_path / "home.zip", tmp_path / "restored"
    assert as_json(any_lake.home.path, "backup", "--out", file)["events"] > 13
    assert as_json(home, "restore", file)["episodes"] == 13
    assert [path.stat().st_mode & 0o077 for path in (file, home / "key.pem")] == [0, 0]
    with Home(home) as restored:
        lake = open_lake(restored)
        assert sql(lake, EPISODES) == sql(any_lake, EPISODES)
        play(lake)
        assert (audit(lake).faults, audit(lake).episodes) == ([], 14)


def test_an_interrupted_run_resumes_in_the_restored_home(lake, toy_model, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(lake, *from_folder(toy_model), "rl.updates=2", progress=interrupt_at(("rl", 1)))
    back_up(lake, tmp_path / "home.zip")
    restore(tmp_path / "home.zip", tmp_path / "restored")
    with Home(tmp_path / "restored") as home:
        for each in (lake, restored := open_lake(home)):
            resume(each)
        assert weights(restored) == weights(lake) and len(weights(lake)) == 3


def test_beside_a_writer_it_holds_all_that_was_acknowledged_before(lake, tmp_path):
    played, stopping = [play(lake).id], threading.Event()

    def keep_playing():
        with Home(lake.home.path) as home:
            while not stopping.is_set():
                played.append(play(open_lake(home)).id)

    (writer := threading.Thread(target=keep_playing)).start()
    try:
        before = [(list(played), back_up(lake, tmp_path / f"{number}.zip"))[0] for number in range(3)]
    finally:
        stopping.set()
        writer.join()
    for number, acknowledged in enumerate(before):
        restore(tmp_path / f"{number}.zip", tmp_path / f"restored-{number}")
        with Home(tmp_path / f"restored-{number}") as home:
            assert audit(restored := open_lake(home)).faults == []
            assert set(acknowledged) <= set(restored.matching("true"))


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-99], lambda data: data.replace(b"PRIVATE", b"PRIVATF"), bytes.hex]
)
def test_a_damaged_backup_leaves_no_home(lake, tmp_path, damage):
    play(lake)
    back_up(lake, file := tmp_path / "home.zip")
    damaged = damage(file.read_bytes())
    file.write_bytes(damaged if isinstance(damaged, bytes) else damaged.encode())
    with pytest.raises(BadInput, match=r"home\.zip: not a whole backup"):
        restore(file, tmp_path / "restored")
    assert not (tmp_path / "restored").exists()


def test_a_home_that_has_lost_blobs_is_backed_up_and_said_not_to_be_whole(lake, tmp_path):
    play(lake)
    lake.home.record_decision(
        EpisodesWithdrawn(episode_ids=("ep-" + "0" * 32,) * 10_000, reason="Gamed.", condition="true")
    )
    lake.home.blobs.storage.clear()
    assert "lost 2 blobs" in tracelake(lake.home.path, "backup", "--out", tmp_path / "home.zip", exits=1).stderr
    assert (tmp_path / "home.zip").exists()


def test_nothing_is_overwritten(lake, tmp_path):
    back_up(lake, file := tmp_path / "home.zip")
    with pytest.raises(BadInput, match="exists already"):
        back_up(lake, file)
    with pytest.raises(BadInput, match="not an empty folder"):
        restore(file, lake.home.path)


def test_a_reader_says_when_events_are_left_out_as_untrusted(lake):
    play(lake)
    assert "trust.toml" not in tracelake(lake.home.path, "sql", "SELECT 1").stderr
    trust = lake.home.path / "trust.toml"
    trust.write_text(trust.read_text().replace('"worker", ', ""))
    assert "trust.toml does not trust" in tracelake(lake.home.path, "sql", "SELECT count(*) FROM episodes").stderr
