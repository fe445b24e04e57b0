import io
import json
import resource
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import traces
from commands import as_json, environment, spawn, tracelake
from hypothesis import given
from hypothesis import strategies as st
from playing import sql
from traces import chat, import_records, imported, inspect_sample, write_eval, write_lines

from tracelake.core.errors import LogUnavailable
from tracelake.ingest import json_stream
from tracelake.ingest.json_stream import MAX_RECORD_BYTES, Cursor
from tracelake.lakehouse.audit.tables import audit

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=20,
)


@given(st.lists(JSON), st.integers(1, 90), st.sampled_from([None, 2]))
def test_a_list_reads_the_same_wherever_the_chunks_end(values, chunk, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_stream, "_CHUNK", chunk)
        cursor = Cursor(io.StringIO(text := json.dumps(values, indent=indent)))
        assert [cursor.value() for _ in cursor.items()] == values
        assert (cursor.peek(), cursor.line) == ("", text.count("\n") + 1)


def test_bad_records_are_named_and_the_good_ones_go_in(lake, tmp_path):
    good = [json.dumps(chat(answer=str(number))).encode() for number in range(5)]
    (folder := tmp_path / "traces" / "deep").mkdir(parents=True)
    lines = [good[0], b'{"messages": [', b'{"messages": 5}', b"\xff", b'{"other": 1}', good[1]]
    (folder / "a.jsonl").write_bytes(b"\n".join(lines))
    (folder / "b.json").write_bytes(b'[\n%s,\n{"messages": ["\xe9"]},\n%s,\n%s' % (good[2], good[3], good[4][:-9]))
    (folder / "c.eval").write_bytes(write_eval(tmp_path / "x", [inspect_sample()]).read_bytes()[:-30])
    (folder / "config.json").write_text('{"no": "trace"}')
    (folder / "notes.txt").write_text("not looked at")
    report = as_json(lake.home.path, "import", folder.parent, exits=2)
    assert (report["episodes"], report["skipped_files"]) == (4, 1)
    assert [error.removeprefix(f"{folder}/").split(": ")[:2] for error in report["errors"]] == [
        ["a.jsonl, line 2", "not JSON"],
        ["a.jsonl, line 3", "openai_chat"],
        ["a.jsonl, line 4", "not UTF-8 text"],
        ["a.jsonl, line 5", "not a trace in any format that is known"],
        ["b.json, record 2 (line 3)", "not UTF-8 text"],
        ["b.json, line 5", "not JSON"],
        ["c.eval", "not a whole ZIP file"],
    ]
    [(episode_id,)] = sql(lake, "SELECT episode_id FROM episodes WHERE source_file LIKE '%a.jsonl, line 6'")
    assert json.loads(tracelake(lake.home.path, "show", episode_id, "--source").stdout) == chat(answer="1")
    assert "step 2: bash" in tracelake(lake.home.path, "show", episode_id).stdout


def test_equal_lines_are_so_many_episodes_and_a_grown_file_adds_only_its_new_ones(lake):
    assert import_records(lake, chat(), chat()).episodes == 2
    report = import_records(lake, chat(), chat(), chat(), chat(answer="other"))
    assert (report.episodes, report.already_there) == (2, 2)


def test_labels_fill_what_is_missing_and_never_change(lake):
    records = chat(), traces.otlp()
    import_records(lake, *records)
    assert import_records(lake, *records, dataset="first", split="test").labelled == 2
    ends = lake.home.log.ends()
    assert import_records(lake, *records, dataset="second", split="train").kept_their_labels == 2
    assert sql(lake, "SELECT dataset, split FROM episodes") == [("first", "test")] * 2
    assert lake.home.log.ends() == ends


def test_an_import_that_died_inside_an_episode_is_simply_run_again(any_lake, monkeypatch):
    log, append = any_lake.home.log, any_lake.home.log.append

    def half_way(records):
        append(records[:10])
        raise LogUnavailable("gone")

    with monkeypatch.context() as patch, pytest.raises(LogUnavailable):
        patch.setattr(log, "append", half_way)
        import_records(any_lake, chat(), chat(answer="other"))
    assert import_records(any_lake, chat(), chat(answer="other")).episodes == 1
    report = audit(any_lake)
    assert (report.faults, report.episodes, report.unfinished_episodes) == ([], 2, 1)


def test_imports_at_one_time_store_each_record_once(lake, tmp_path):
    file = write_lines(tmp_path / "a.jsonl", *(chat(answer=str(number)) for number in range(50)))
    processes = [spawn(lake.home.path, "import", file, "--json") for _ in range(2)]
    assert sorted(json.loads(each.communicate()[0])["episodes"] for each in processes) == [0, 50]


def test_what_is_past_a_limit_is_refused_within_bounds_of_memory_and_time(lake, tmp_path):
    (folder := tmp_path / "traces").mkdir()
    with (folder / "1-long.jsonl").open("wb") as file:
        file.seek(MAX_RECORD_BYTES + 10)
        file.write(b"\n" + json.dumps(chat()).encode())
    (folder / "2-deep.json").write_text('{"messages": ' + "[" * 10**6)
    (folder / "3-deep.jsonl").write_text('{"messages": [], "x": ' + "[" * 300 + "]" * 300 + "}")
    (folder / "4-many.json").write_text('{"messages": [' + "[]," * 11_000_000 + "[]]}")
    with zipfile.ZipFile(folder / "5-bomb.eval", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("header.json", "{}")
        archive.writestr("samples/1_epoch_1.json", "{}")
        archive.getinfo("samples/1_epoch_1.json").file_size = 2**31 - 1
    sample = inspect_sample() | {"attachments": {"1f": "x" * 2**20}}
    sample["messages"] = [{"role": "user", "content": "attachment://1f"}] * 10_000
    write_eval(folder / "6-attachments.eval", [sample])

    def capped():
        resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    command = [Path(sys.executable).with_name("tracelake"), "import", folder, "--json"]
    done = subprocess.run(command, env=environment(lake.home.path), capture_output=True, preexec_fn=capped)
    assert done.returncode == 2, done.stderr
    report = json.loads(done.stdout)
    causes = "256 MiB", "256 deep", "256 deep", "brackets and commas", "2000 times", "attachments expand"
    assert [cause in error for cause, error in zip(causes, report["errors"], strict=True)] == [True] * 6, report
    assert report["episodes"] == 1


def test_an_archive_that_understates_a_size_is_not_expanded(lake, tmp_path):
    with zipfile.ZipFile(file := tmp_path / "log.eval", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("header.json", "{}")
        archive.writestr("samples/1_epoch_1.json", " " * 10**7)
        archive.getinfo("samples/1_epoch_1.json").file_size = 10
    assert "samples/1_epoch_1.json: damaged" in imported(lake, file).errors[0]
