import json
import shutil
import zipfile

import pytest
from commands import as_json, tracelake
from playing import logged, sql
from running import from_folder, interrupt_at, quietly, resume, run

from tracelake.core.errors import BadInput, TracelakeError
from tracelake.ingest.lakes import open_lake
from tracelake.lakehouse.audit.tables import audit
from tracelake.replay.sources import Sources
from tracelake.stream.control_events import Fork, UpdateCommitted
from tracelake.stream.event import Event
from tracelake.stream.home import Home
from tracelake.stream.payloads import read_payload
from tracelake.training.bundle import open_bundle, write_bundle
from tracelake.training.reproduction import comparison as reproduction
from tracelake.training.runner import Runner

pytestmark = pytest.mark.usefixtures("no_quality_suites")


def verdicts(lake, run_id="toy", tolerance=0.05):
    result = reproduction.reproduce(lake, run_id, tolerance, None, quietly)
    return result.passed, [each.verdict for each in result.steps]


def remove_checkpoints(lake):
    for folder in lake.home.path.glob("runs/*/checkpoints"):
        shutil.rmtree(folder)


@pytest.fixture(scope="module")
def original(tmp_path_factory, no_quality_suites):
    """All stages from nothing, and interrupted once."""
    with Home(tmp_path_factory.mktemp("original")) as home:
        with pytest.raises(KeyboardInterrupt):
            run(open_lake(home), "sft.steps_per_update=8", "rl.updates=3", progress=interrupt_at(("rl", 2)))
        resume(open_lake(home))
        yield open_lake(home)


@pytest.fixture
def copy(original, tmp_path):
    with Home(shutil.copytree(original.home.path, tmp_path / "copy")) as home:
        yield open_lake(home)


def rewritten(original, folder, change):
    """The home again, with each event passed through `change`, which may drop it or give a payload to sign instead."""
    shutil.copytree(original.home.path, folder, ignore=shutil.ignore_patterns("log.*", "lake"))
    home = Home(folder)
    for event in (Event.decode(record.value) for record in logged(original.home.log)):
        payload = read_payload(event, home.blobs)
        if (changed := change(event, payload)) is payload:
            home.log.append([(event.stream_id, event.encode())])
        elif changed:
            home.journal().new_stream("ctl", event.run_id).record(changed)
    return open_lake(home)


def test_it_really_trains_and_puts_removed_checkpoints_back(copy):
    remove_checkpoints(copy)
    result = as_json(copy.home.path, "reproduce", "toy")
    assert {(each["verdict"], each["restored"]) for each in result["steps"]} == {("identical", True)}
    assert {each["stage"] for each in result["steps"]} == {"start", "sft", "rl", "sft_continued"}
    runner, origin = Runner(copy, quietly, Sources(copy)), Fork(run_id="toy", step=4)
    runner.fork("fork", runner.fork_config(origin, ["stages=rl", "rl.learning_rate=1e-2"]), origin)
    remove_checkpoints(copy)
    assert verdicts(copy, "fork") == (True, ["identical"])


def test_a_damaged_stored_checkpoint_fails_it_and_is_left_alone(copy):
    file = copy.home.path / "runs/toy/checkpoints/000001-1/model.safetensors"
    file.write_bytes(damaged := file.read_bytes()[:-4] + bytes(4))
    passed, found = verdicts(copy)
    assert (passed, found[:3], file.read_bytes()) == (False, ["identical", "damaged", "identical"], damaged)


def test_one_changed_input_fails_it_at_that_update(original, tmp_path):
    def change(_, payload):
        if not (isinstance(payload, UpdateCommitted) and payload.policy.step == 4):
            return payload
        first = next(use for use in payload.samples if use.advantage)
        changed = first.model_copy(update={"weight": 0.5})
        return payload.model_copy(
            update={"samples": tuple(changed if use is first else use for use in payload.samples)}
        )

    lake = rewritten(original, tmp_path / "changed", change)
    steps = as_json(lake.home.path, "reproduce", "toy", exits=1)["steps"]
    assert [(each["step"], each["distance"] > 0) for each in steps if each["verdict"] != "identical"] == [(4, True)]
    remove_checkpoints(lake)
    assert verdicts(lake)[1][3:6] == ["identical", "differs", "differs"]


def test_a_missing_episode_is_named(original, tmp_path):
    [(lost,)] = sql(original, "SELECT min(episode_id) FROM samples WHERE origin = 'fresh'")
    lake = rewritten(original, tmp_path / "cut", lambda event, payload: None if event.stream_id == lost else payload)
    with pytest.raises(TracelakeError, match=lost):
        verdicts(lake)


def test_elsewhere_it_names_what_differs_and_holds_the_distance_to_a_tolerance(original, tmp_path):
    def other_machine(_, payload):
        if payload.type == "run.started":
            sft = payload.config["sft"] | {"weight_decay": 1e-3}
            return payload.model_copy(
                update={"platform": payload.platform | {"torch": "1.0"}, "config": payload.config | {"sft": sft}}
            )
        return (
            payload.model_copy(update={"platform": payload.platform | {"torch": "1.0"}})
            if payload.type == "run.resumed"
            else payload
        )

    lake = rewritten(original, tmp_path / "elsewhere", other_machine)
    result = reproduction.reproduce(lake, "toy", 0.05, None, quietly)
    assert (result.passed, [*result.platform_differences], result.steps[1].verdict) == (True, ["torch"], "close")
    assert verdicts(lake, tolerance=result.steps[1].distance / 2)[0] is False
    remove_checkpoints(lake)
    assert verdicts(lake)[0] is False


def test_on_the_same_gpu_a_difference_within_the_tolerance_is_close(original, tmp_path, monkeypatch):
    device = "NVIDIA H100"

    def rounded(_, payload):
        if payload.type != "run.started":
            return payload
        config = payload.config | {"sft": payload.config["sft"] | {"weight_decay": 1e-3}}
        return payload.model_copy(update={"platform": payload.platform | {"device": device}, "config": config})

    real = reproduction.this_platform
    monkeypatch.setattr(reproduction, "this_platform", lambda each: real(each) | {"device": device})
    result = reproduction.reproduce(rewritten(original, tmp_path / "again", rounded), "toy", 0.05, None, quietly)
    assert result.steps[1].verdict == "close"


def test_an_asynchronous_run_with_lora_a_critic_a_teacher_and_a_reference(lake, toy_model):
    run(lake, *from_folder(toy_model), "rl.updates=1", run_id="teacher")
    more = ["rl.method=hybrid", "rl.critic.warmup_updates=1", 'rl.teachers=[{model="teacher"}]', "rl.kl_weight=0.1"]
    run(lake, "model=teacher:0", "stages=rl", "lora=true", "rl.staleness=2", "rl.replay.priority_exponent=0.5", *more)
    assert sql(lake, "SELECT max(lag) > 0 FROM samples WHERE origin = 'fresh'") == [(True,)]
    remove_checkpoints(lake)
    assert verdicts(lake) == (True, ["identical"] * 5)
    bundled = write_bundle(lake, "toy", lake.home.path / "toy.zip", all_checkpoints=False)
    with Home(lake.home.path / "colleague") as home:
        open_bundle((open_lake(home)).home, lake.home.path / "toy.zip", trust=True)
        assert (bundled.checkpoints, verdicts(open_lake(home))) == (2, (True, ["identical"] * 5))


def test_a_bundle_works_in_an_empty_home_but_only_once_its_signers_are_trusted(original, lake, tmp_path):
    file, home = tmp_path / "toy.zip", lake.home.path
    tracelake(original.home.path, "bundle", "toy", "--out", file)
    with zipfile.ZipFile(file) as archive:
        everything = b"".join(map(archive.read, archive.namelist()))
    assert original.home.key.pem().splitlines()[1] not in everything and b"PRIVATE KEY" not in everything
    assert not as_json(home, "bundle", "--open", file)["trusted"]
    assert sql(lake, "SELECT (SELECT count(*) FROM events) > 0, count(*) FROM episodes") == [(True, 0)]
    assert as_json(home, "bundle", "--open", file, "--trust")["trusted"]
    lake.home.reload()
    for table in ("episodes", "samples", "evaluations", "capabilities"):
        assert sql(lake, f"FROM {table} ORDER BY ALL") == sql(original, f"FROM {table} ORDER BY ALL") != []
    tracelake(home, "replay", "--where", "true")
    assert verdicts(lake)[0] and audit(lake).faults == []


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("../outside", b"", "no place in a bundle"),
        ("trust.toml", b"", "no place in a bundle"),
        ("runs/toy/checkpoints/000000-1/modeling.py", b"", "no place in a bundle"),
        ("events.jsonl", b"not an event\n", "line 1: not an event"),
        ("events.jsonl", b"x" * 2**24, "expand more than"),
        ("manifest.json", b'{"format": 2}', "format"),
    ],
    ids=["climbs", "trust", "code", "event", "bomb", "format"],
)
def test_a_bad_bundle_is_refused_and_leaves_nothing(lake, tmp_path, name, content, words):
    manifest = json.dumps({"format": 1, "run_id": "toy", "signers": []})
    with zipfile.ZipFile(tmp_path / "bad.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for each in ({"manifest.json": manifest, "events.jsonl": b""} | {name: content}).items():
            archive.writestr(*each)
    with pytest.raises(BadInput, match=words):
        open_bundle(lake.home, tmp_path / "bad.zip", trust=True)
    assert not (lake.home.path / "runs").exists() and not logged(lake.home.log)
