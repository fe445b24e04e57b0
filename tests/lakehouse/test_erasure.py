import gzip
import json
import shutil

import pytest
from commands import as_json
from deltalake import DeltaTable
from playing import REPORT, SOLVE, bytes_of, logged, play, sql
from pyarrow import parquet
from serving import serving
from toy_environment import Toy
from traces import chat, import_records, otlp, span, spans

from tracelake.evaluation.annotations import Annotation, annotate
from tracelake.ingest import Recorder
from tracelake.ingest.lakes import open_lake
from tracelake.ingest.otel.receiver import JSON, receive
from tracelake.lakehouse.audit.tables import audit
from tracelake.lakehouse.materializer import erasure
from tracelake.lakehouse.upkeep import dead_letters
from tracelake.replay.corrections.purging import plan_purge, record_purge
from tracelake.sandbox.tools import call
from tracelake.stream.control_events import EpisodeRef, OpinionGiven

SECRET = "Jane-Example-1234"
MENTIONS = f"episode_id IN (SELECT episode_id FROM steps WHERE observation LIKE '%{SECRET}%') OR source = 'otlp'"


def places_of(home):
    """Every file that holds the secret, however it is packed."""
    found = set()
    for file in filter(lambda path: path.is_file(), home.path.rglob("*")):
        content = bytes_of(file)
        if file.suffix == ".gz":
            content = gzip.decompress(content)
        elif file.suffix == ".parquet":
            with file.open("rb") as opened:
                content += str(parquet.read_table(opened).to_pylist()).encode()
        if SECRET.encode() in content:
            found.add(file.relative_to(home.path).parts[0].partition(".")[0])
    return found


def plant(lake):
    own = play(lake, [call("look"), SOLVE, REPORT], Toy(planted=SECRET.encode()))
    play(lake)
    large = chat(listed=SECRET + "x" * 300_000, task_id=SECRET)
    large["messages"].insert(0, {"role": "system", "content": SECRET})
    import_records(lake, large, chat(), otlp(spans(note=SECRET)), dataset="theirs")
    judged = {"question": "explain", "judge": "j", "judge_version": "v", "grade": None}
    lake.home.record_decision(
        OpinionGiven(episode=EpisodeRef(episode_id=own.id, hash=own.last.hash), text=SECRET, **judged)
    )
    with lake.snapshot() as snapshot:
        annotate(lake.home, snapshot, Annotation(name="seen", value=SECRET, author="a", comment=SECRET), [own.id], None)
    telling = [each.value for each in logged(lake.home.log) if SECRET.encode() in each.value]
    lake.home.log.append(
        [("resent", telling[0]), ("damaged", next(each for each in telling if own.id.encode() in each)[:-1])]
    )
    lake.refresh()
    dead_letters.discard(lake, "cut short")
    lake.table("events").compact()
    return large


def purge(lake, condition=MENTIONS, named=()):
    record_purge(lake, plan_purge(lake, condition, list(named)), "personal data")


def test_purge_leaves_the_content_nowhere_and_the_audit_passing(any_lake):
    home, large = any_lake.home, plant(any_lake)
    assert places_of(home) == {"lake", "blobs"} | (set() if home.locations.kafka else {"log"})
    command = ["purge", "--where", MENTIONS, "--reason", "personal data"]
    assert as_json(home.path, *command)["recorded"] is False and "lake" in places_of(home)
    report = as_json(home.path, *command, "--yes")
    assert (report["episodes"], places_of(home)) == (3, set())
    assert any("Kafka" in limit for limit in report["beyond_reach"]) == bool(home.locations.kafka)
    assert audit(any_lake).faults == []
    assert sql(any_lake, "SELECT purged, withdrawn, count(*) FROM episodes GROUP BY ALL ORDER BY 1") == [
        (False, False, 2),
        (True, True, 3),
    ]
    assert sql(any_lake, "SELECT count(*) FROM steps") == [(4,)]
    assert import_records(any_lake, large, otlp(spans(note=SECRET))).episodes == 0
    if home.locations.kafka:
        shutil.rmtree(home.tables.path)
        any_lake.refresh()
    assert places_of(home) == set()


@pytest.mark.parametrize("step", ["_erase_in_log", "_set_mark", "vacuum"])
def test_the_next_command_finishes_a_purge_that_was_cut_short(lake, monkeypatch, step):
    def die(*_, **__):
        raise KeyboardInterrupt

    plant(lake)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(erasure, step, die)
        purge(lake)
    assert places_of(lake.home)
    lake.refresh()
    assert (places_of(lake.home), sql(lake, "SELECT count(*) FROM episodes")) == (set(), [(5,)])


def test_a_blob_that_another_episode_needs_stays(lake):
    first, _ = play(lake), play(lake)
    assert "1 blob stays" in " ".join(plan_purge(lake, None, [first.id]).beyond_reach)
    purge(lake, None, [first.id])
    assert audit(lake).faults == []


def test_an_episode_that_never_ended_and_a_span_that_comes_later_can_be_purged(lake):
    with Recorder(lake.home.path) as recorder:
        episode = recorder.episode(SECRET).__enter__()
        import_records(lake, otlp())
        purge(lake, "true", [episode.id])
    receive(lake.home, json.dumps(otlp([span(SECRET, 9)])).encode(), JSON, gzipped=False)
    assert {"purge it again" in fault["fault"] for fault in audit(lake).faults} == {True}
    purge(lake, "true", [episode.id])
    assert (places_of(lake.home), audit(lake).faults, sql(lake, "SELECT purged FROM episodes")) == (
        set(),
        [],
        [(True,)],
    )


def test_a_purged_trace_does_not_come_back_by_import_or_by_otlp(lake):
    request = otlp(spans(note=SECRET + "x" * 300_000)[:1] + spans(note=SECRET)[1:])
    import_records(lake, request)
    with serving(lake.home.path) as server:
        purge(lake)
        assert import_records(lake, request).already_there == 1
        assert b"was purged" in server.ask("/v1/traces", json.dumps(request).encode(), Content_Type=JSON).body
    assert places_of(lake.home) == set()


def test_a_trace_still_verifies_alone_once_another_that_shares_its_signature_is_purged(lake):
    other = [each | {"traceId": "cd" * 16} for each in spans()]
    receive(lake.home, json.dumps(otlp(spans(note=SECRET) + other)).encode(), JSON, gzipped=False)
    assert sql(lake, "SELECT count(DISTINCT signature) FROM events") == [(1,)]
    [gone] = lake.matching(f"episode_id <> '{(kept := 'tr-' + 'cd' * 16)}'")
    purge(lake, None, [gone])
    assert [*open_lake(lake.home).records([gone, kept])] == [kept]
    assert (places_of(lake.home), audit(lake).faults) == (set(), [])


def test_erasing_without_a_signed_purge_fails_the_audit(lake):
    play(lake)
    DeltaTable(lake.home.tables.path / "events").update({"payload": "NULL", "salt": "NULL"})
    assert "chains" in {fault["check"] for fault in audit(lake).faults}


def test_a_purge_rewrites_only_the_files_that_hold_its_episodes(lake):
    play(lake)
    untouched = {file for name in ("episodes", "steps") for file in lake.table(name).files()}
    purge(lake, None, [play(lake, [REPORT]).id, "it's not there"])
    assert untouched <= {file for name in ("episodes", "steps") for file in lake.table(name).files()}
    assert sql(lake, "SELECT count(*), (SELECT count(*) FROM steps) FROM episodes") == [(2, 2)]
    assert audit(lake).faults == []
