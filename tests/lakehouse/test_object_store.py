"""Against a real S3Proxy server, which honours If-None-Match."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest
from commands import as_json
from machines import take_over
from playing import logged, play, record, sql
from running import from_folder, quietly, run, weights
from traces import chat, import_records

from tracelake.core.errors import LeaseLost, TracelakeError
from tracelake.ingest.lakes import open_lake
from tracelake.lakehouse.audit.tables import audit
from tracelake.lakehouse.schemas import SCHEMAS
from tracelake.lakehouse.table import Superseded
from tracelake.lakehouse.upkeep.maintenance import maintain
from tracelake.lakehouse.upkeep.relocation import move_tables
from tracelake.replay.corrections.purging import plan_purge, record_purge
from tracelake.stream.home import Home, Locations
from tracelake.training.policies.names import named_policy
from tracelake.training.reproduction.comparison import reproduce


def test_a_home_moves_to_the_store_and_works_there(lake, bucket, tmp_path):
    home = lake.home
    play(lake)
    assert as_json(home.path, "sql", "SELECT count(*) AS n FROM steps", "--lake", f"{bucket}/moved") == [{"n": 2}]
    home.reload()
    for name in ("lake", "blobs"):
        shutil.rmtree(home.path / name)
    import_records(lake, chat(listed="x" * 300_000), chat())
    record(home, tasks=["train-1", "train-2"])
    with ThreadPoolExecutor(3) as pool:
        assert (
            len(
                set(
                    pool.map(
                        lambda each: sql(each, "SELECT count(*) FROM events")[0], [open_lake(home) for _ in range(3)]
                    )
                )
            )
            == 1
        )
    blobs = len(home.blobs.storage.sizes())
    record_purge(
        lake, plan_purge(lake, "episode_id IN (SELECT episode_id FROM steps WHERE len(observation) > 999)", []), "why"
    )
    assert len(home.blobs.storage.sizes()) == blobs - 2
    assert sum(name.startswith("part-") for name in home.tables.within("steps").sizes()) == len(
        lake.table("steps").files()
    )
    report = audit(lake)
    assert (report.faults, report.episodes) == ([], 4)
    assert not (home.path / "lake").exists() and not (home.path / "blobs").exists()
    move_tables(lake, str(tmp_path / "back"))
    assert (audit(lake).faults, sql(lake, "SELECT count(*) FROM steps")) == ([], [(8,)])


def test_of_commits_at_one_moment_the_store_takes_one(lake, bucket):
    def commit(table):
        with suppress(Superseded):
            table.commit(SCHEMAS["labels"].empty_table(), {"mark": 1})
            return True

    move_tables(lake, f"{bucket}/race")
    with ThreadPoolExecutor(8) as pool:
        for _ in range(4):
            assert list(pool.map(commit, [lake.table("labels")] * 8)).count(True) == 1


@pytest.mark.usefixtures("no_quality_suites")
def test_another_machine_needs_only_the_keys_to_load_and_reproduce_a_run(lake, bucket, toy_model, tmp_path):
    move_tables(lake, f"{bucket}/run")
    run(lake, *from_folder(toy_model), "lora=true", "rl.updates=3", "checkpoints.keep=1")
    kept = {name.split("/")[2] for name in lake.home.tables.within("_home/runs").sizes()}
    assert kept == {"000000-1", "000003-1"}
    (other := tmp_path / "other").mkdir()
    for name in ("key.pem", "identity.toml", "trust.toml", "locations.json"):
        shutil.copy(lake.home.path / name, other)
    with Home(other) as home:
        assert weights(open_lake(home)) == weights(lake)
        assert named_policy(open_lake(home), "toy", "cpu")[0].has_adapter
        assert {each.verdict for each in reproduce(open_lake(home), "toy", 0, None, quietly).steps} == {"identical"}


def test_a_store_that_cannot_be_used_is_an_error_and_nothing_moves(lake, bucket):
    play(lake)
    for uri in ("s3://", f"{bucket}/../other", "gs://bucket/x"):
        with pytest.raises(TracelakeError):
            move_tables(lake, uri)
    assert lake.home.locations.lake == "lake"


def test_tables_and_blobs_follow_a_profile_with_its_region_and_its_credential_process(
    lake, bucket, tmp_path, monkeypatch
):
    endpoint, key_id, secret = (
        os.environ[f"AWS_{each}"] for each in ("ENDPOINT_URL", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY")
    )
    for name in ("ENDPOINT_URL", "ACCESS_KEY_ID", "SECRET_ACCESS_KEY"):
        monkeypatch.delenv(f"AWS_{name}")
    with pytest.raises(TracelakeError, match="no credentials for S3"):
        move_tables(lake, bucket)
    (keys := tmp_path / "keys").write_text(json.dumps({"Version": 1, "AccessKeyId": key_id, "SecretAccessKey": secret}))
    profile = f"[profile team]\nregion = eu-north-1\nendpoint_url = {endpoint}\ncredential_process = cat {keys}\n"
    (tmp_path / "config").write_text(profile)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "team")
    lake.home.remember(Locations(lake=bucket))
    record(home := lake.home)
    assert (lake.rows("events", "SELECT count(*) AS n FROM events"), len(home.blobs.storage.sizes())) == ([{"n": 9}], 1)
    assert home.tables.delta_options()["aws_region"] == home.files.filesystem.region == "eu-north-1"
    monkeypatch.setenv("AWS_PROFILE", "nobody")
    with pytest.raises(TracelakeError, match="nobody"):
        home.blobs.put(b"more")


def test_import_purge_and_clean_up_heed_the_leases_of_another_machine(lake, bucket, tmp_path, monkeypatch):
    lake.home.remember(Locations(lake=bucket))
    home, other = lake.home, Home(shutil.copytree(lake.home.path, tmp_path / "other"))
    with other.leases.holding(other.run_lease("far")):
        assert home.is_run_alive("far") and not home.is_run_alive("near")
        for removing in (partial(maintain, lake, everything=True), partial(record_purge, lake, None, "why")):
            with pytest.raises(TracelakeError, match="run far may be reading"):
                removing()
    assert not home.is_run_alive("far") and home.live_runs() == []
    derive = home.derive
    monkeypatch.setattr(home, "derive", lambda each: take_over(other, "import.lock") or derive(each))
    with pytest.raises(LeaseLost):
        import_records(lake, chat())
    assert not logged(home.log)
