import gc
import importlib

import numpy as np
import pytest
import torch
from commands import TOY_EXPERIMENT, as_json
from commands import tracelake as command
from playing import record
from running import quietly
from toy_environment import Toy, ToySession
from traces import ASKED, chat, write_lines

import tracelake
from tracelake.api.progress import ProgressBars
from tracelake.core.errors import BadInput, TracelakeError
from tracelake.sandbox.registry import environment_version


class Unlisted(Toy):
    name = "unlisted"


@pytest.fixture
def home(tmp_path):
    with tracelake.open(tmp_path / "home", progress=quietly) as opened:
        yield opened


def test_a_query_gives_arrow_with_what_others_have_recorded_since(home):
    query = "SELECT task_id, reward, reward FROM episodes WHERE task_id <> ?"
    assert home.sql(query, "").num_rows == 0
    record(home.home, tasks=["train-0", "train-1"])
    assert home.sql(query, "train-1").to_pylist() == [{"task_id": "train-0", "reward": 1, "reward_1": 1}]
    with pytest.raises(BadInput, match="only reads"):
        home.sql("DROP VIEW episodes")


def test_one_path_or_several_are_imported_and_read_back(home, tmp_path):
    file = write_lines(tmp_path / "chat.jsonl", chat())
    assert (home.import_traces(str(file), dataset="mine").episodes, home.import_traces([file]).already_there) == (1, 1)
    episode = home.episode("ep-")
    assert (episode.row["dataset"], episode.messages[0]["content"], len(episode.steps)) == ("mine", ASKED, 2)
    assert home.status().lag.unread_records == 0
    with pytest.raises(BadInput, match="split"):
        home.import_traces(file, split="dev")


@pytest.mark.usefixtures("no_quality_suites")
def test_an_object_is_trained_on_and_the_process_keeps_its_settings(home, toy_model):
    before = torch.get_num_threads(), gc.get_threshold()
    overrides = {
        "model": toy_model,
        "stages": ["rl", "evaluation"],
        "rl": {"updates": 1},
        "evaluation.tasks": np.int64(3),
    }
    result = home.run(TOY_EXPERIMENT, environment=Unlisted(), threads=2, **overrides)
    assert [(each.environment, each.episodes) for each in result.evaluations] == [("unlisted", 3)] * 2
    assert (torch.get_num_threads(), gc.get_threshold()) == before
    assert result.disclosures["checks"]["contamination"]["status"] == "passed" and result.report.is_file()
    assert home.evaluate(result.run_id, tasks=2).evaluations[0].episodes == 2
    assert home.withdraw("split = 'train'", reason="Gamed.", dry_run=True).tainted
    assert home.sql("FROM withdrawals").num_rows == 0
    with tracelake.open(home.path) as later:
        assert "unlisted is not installed" in later.replay(where="true").differences[0].diff
        assert "cannot be checked, as environment unlisted" in later.release(result.run_id).reasons[-1]
    with tracelake.open(home.path, environments=[Unlisted()]) as later:
        assert later.replay(where="true").passed
        assert "cannot be checked" not in str(later.release(result.run_id).reasons)


@pytest.mark.usefixtures("no_quality_suites")
def test_workers_get_a_copy_of_an_object(home, toy_model, tmp_path, monkeypatch):
    (tmp_path / "sized.py").write_text("from toy_environment import Toy\nclass Sized(Toy):\n    pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    (environment := importlib.import_module("sized").Sized(on_call=int)).name = "sized"
    overrides = {"model": toy_model, "stages": ["rl"], "rl": {"updates": 1, "staleness": 1}}
    home.run(TOY_EXPERIMENT, environment=environment, **overrides)
    assert home.sql("SELECT DISTINCT environment FROM episodes WHERE worker IS NOT NULL").to_pylist() == [
        {"environment": "sized"}
    ]
    with pytest.raises(BadInput, match="needs unlisted in another process"):
        home.run(TOY_EXPERIMENT, environment=Unlisted(), **overrides)


def test_a_command_takes_a_class_in_a_file_and_finds_it_again_by_itself(tmp_path, toy_model):
    (file := tmp_path / "mine.py").write_text("from toy_environment import Toy\nclass Mine(Toy):\n    name = 'mine'\n")
    home = tmp_path / "home"
    assert as_json(home, "eval", toy_model, "--env", f"{file}:Mine", "--tasks=2")["results"][0]["environment"] == "mine"
    assert as_json(home, "replay", "--where", "true")["same"] == 2
    for name, words in ((f"{file}:Absent", "could not be imported"), ("json:loads", "a subclass of Environment")):
        assert words in command(home, "env", "tasks", name, exits=2).stderr


@pytest.mark.parametrize(
    ("overrides", "words"),
    [({"rl": {"update": 1}}, "rl.update: unknown key"), ({"environment": Toy}, "is no environment")],
)
def test_a_bad_override_is_named(home, overrides, words):
    with pytest.raises(BadInput, match=words):
        home.run("quickstart", **overrides)


def test_the_default_progress_is_a_bar_for_each_activity(tmp_path, capsys):
    progress = ProgressBars()
    progress("run \x1b[2J", 0, 0)
    for done in range(1, 101):
        progress("rl", done, 100, "reward 0.50")
    shown = capsys.readouterr().err
    assert shown.count("\n") == 2 and "100/100" in shown and "reward 0.50" in shown and "\x1b" not in shown


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda home: home.play(Toy(), 0), "task_id"),
        (lambda home: home.play(Toy(), "train-0", budget={"turn": 2}), "budget: turn: unknown key"),
        (lambda home: home.evaluate(None), "named by text"),
        (lambda home: home.release(object()), "named by text"),
        (lambda home: home.run("quickstart", Toy()), "with a keyword"),
        (lambda home: home.replay(["ep-"]), "by its id"),
        (lambda home: home.add_environment(f"/no/such/{home.add_environment(Unlisted()).name}"), "no environment"),
    ],
)
def test_a_likely_mistake_is_named(home, mistake, words):
    with pytest.raises(BadInput, match=words):
        mistake(home)


def test_a_path_may_start_at_the_user_s_folder_and_a_closed_home_stays_closed(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    tracelake.open("~/mine", environments=Unlisted()).close()
    assert (tmp_path / "mine" / "key.pem").exists()
    (home := tracelake.open("~/mine")).close()
    with pytest.raises(TracelakeError, match="closed"):
        home.sql("SELECT 1")


def test_an_edited_file_is_read_again(home, tmp_path, monkeypatch):
    text = "from toy_environment import Toy\nclass Mine(Toy):\n    name, instructions = 'edited', '{}'\n"
    (tmp_path / "edited.py").write_text(text.format("Imported."))
    monkeypatch.syspath_prepend(tmp_path)
    earlier, started = importlib.import_module("edited"), []
    for words in ("Old.", "New."):
        (file := tmp_path / "edited.py").write_text(text.format(words))
        with home.play(f"{file}:Mine", "train-0") as episode:
            started.append((episode.messages[0]["content"], episode.close().first.versions.environment))
    assert [words for words, _ in started] == ["Old.", "New."] and started[0][1] != started[1][1]
    assert earlier.Mine.instructions == "Imported."


def test_a_notebook_s_classes_get_another_version_with_any_change_of_their_code():
    cell = """class Mine(ToySession):
    @staticmethod
    def look(steps): return all(each {} "x" for each in steps)
class Environment(Toy):
    session_type = Mine"""

    def version(source):
        exec(source, names := {"__name__": "a_notebook", "Toy": Toy, "ToySession": ToySession})
        return environment_version(names["Environment"]())

    assert version(cell.format("==")) == version("\n\n" + cell.format("==")) != version(cell.format("!="))
