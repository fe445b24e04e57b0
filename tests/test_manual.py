"""The manual, run as it is written."""

import re
import shlex
from pathlib import Path
from typing import get_args

import pytest
import typer
from commands import environment, shell, tracelake
from playing import REPORT, SOLVE, play, record, sql
from serving import serving
from traces import imported

from tracelake.cli.main import app
from tracelake.core.types import Settings
from tracelake.environments.access_policy.environment import AccessPolicy
from tracelake.evaluation.release import Thresholds
from tracelake.lakehouse.schemas import SCHEMAS
from tracelake.lakehouse.views import VIEWS
from tracelake.sandbox.registry import environment_names
from tracelake.sandbox.scope import Scope
from tracelake.sandbox.tools import call
from tracelake.stream.config import HomeSettings
from tracelake.stream.home import Locations
from tracelake.stream.payloads import PAYLOAD_TYPES
from tracelake.training.bundle import open_bundle
from tracelake.training.config import ExperimentConfig

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
CLI = typer.main.get_command(app)


def text_of(page):
    return (ROOT / "docs" / f"{page}.md").read_text()


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", text_of(page), re.DOTALL)


def follow(lake, program, script, **more):
    variables = environment(lake.home.path, CHECKOUT=str(ROOT), **more)
    command = script if program == "sh" else shlex.join(["forked", "-c", script])
    done = shell(command, lake.home.path.parent, variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def commands(group=CLI, words=()):
    for name, command in group.commands.items():
        yield from commands(command, (*words, name)) if hasattr(command, "commands") else [((*words, name), command)]


def keys(model):
    for name, field in model.model_fields.items():
        yield name
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Settings):
                yield from keys(kind)


def test_from_nothing_to_failing_calls_a_fine_tuned_model_and_a_purge(lake):
    output = follow(lake, "sh", "".join(blocks("traces", "sh")))
    assert blocks("traces", "text")[0] in output
    assert re.findall(r"^([a-z-]+) +\d +\{", output, re.MULTILINE) == ["failed-logins", "folder-listing", "open-ports"]
    used = sql(lake, "SELECT DISTINCT task_id FROM samples JOIN episodes USING (episode_id) ORDER BY 1")
    assert used == [("key-mode",), ("open-ports",), ("root-login",)]
    [(first,), (last,)] = sql(lake, "SELECT loss FROM updates ORDER BY step")
    assert last < first and (lake.home.path.parent / "tuned" / "model.safetensors").exists()
    assert follow(lake, "sh", "".join(blocks("operations", "sh"))).count("The audit passed") == 3
    assert sql(lake, "SELECT count(*) FROM episodes WHERE purged") == [(1,)]


def test_the_recorder_the_exporter_and_both_feeds(lake, broker):
    lake.home.remember(Locations(kafka=broker.address))
    with serving(lake.home.path) as server:
        for script in blocks("traces", "python"):
            follow(lake, "python", script, OTEL_EXPORTER_OTLP_ENDPOINT=server.url)
        where = {"TRACELAKE_URL": server.url, "TOPIC": server.json("/api/status")["topic"], "BROKER": broker.address}
        from_stream, from_topic = (follow(lake, "python", each, **where) for each in blocks("dashboard", "python"))
    assert sql(lake, "SELECT source, count(*), sum(steps)::INT FROM episodes GROUP BY 1 ORDER BY 1") == [
        ("otlp", 1, 1),
        ("recorder", 3, 3),
    ]
    assert from_stream.startswith("ep-") and re.fullmatch(r"[a-z.]+ [0-9a-f]{64}\n", from_topic)


def test_from_an_environment_in_a_script_to_a_trained_policy_and_a_dataframe(lake):
    """Under `python -c` the classes have no file, as in a notebook."""
    output = follow(lake, "python", "".join(blocks("python", "python")))
    assert all(each in output for each in blocks("python", "text"))
    assert re.search(r"^True \[\]\n\d+ False$", output, re.MULTILINE)


def test_the_contributing_page_names_files_that_exist():
    named = re.findall(r"`(\w+/[\w/.]*)`", text_of("contributing"))
    assert len(named) > 30 and [each for each in named if not (ROOT / each).exists()] == []


def test_the_training_guide_and_the_tutorials_queries(lake):
    output = follow(lake, "sh", "".join(blocks("training", "sh")))
    assert blocks("training", "text")[0] in output and "32 episodes replayed the same" in output
    queries = re.findall(r'tracelake sql "([^"]*)"', text_of("tutorial"))
    assert queries and all(sql(lake, each.replace("'test", "'validation")) for each in queries)


def test_every_query_of_the_cookbook_finds_something(lake):
    open_bundle(lake.home, ROOT / "tests" / "stored" / "bundle-format-1.zip", trust=True)
    imported(lake, ROOT / "examples" / "traces")
    play(lake, [SOLVE, SOLVE, call("put", path="elsewhere", text=""), REPORT])
    record(lake.home, environment=AccessPolicy())
    lake.refresh()
    for query in blocks("cookbook", "sql"):
        assert sql(lake, query.replace("'RUN'", "'toy'")), query


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_line_parses_and_every_link_leads_somewhere(page):
    text, known = page.read_text(), dict(commands())
    for script in re.findall(r"```sh\n(.*?)```", text, re.DOTALL):
        for line in re.findall(r"""(?:^|\$\(|do )tracelake ((?:"[^"]*"|\\\n|[^\n|)&>#"])*)""", script, re.MULTILINE):
            words = shlex.split(line.replace("\\\n", "").replace('"$CLEAN"', "1"))
            name = next(each for each in known if tuple(words[: len(each)]) == each)
            known[name].make_context(" ".join(name), words[len(name) :])
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
        file = page.parent / target if target else page
        assert file.is_file(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}, anchor


def test_the_references_name_every_command_table_and_event():
    for page, names in {
        "commands": [" ".join(words) for words, _ in commands()],
        "tables": [*SCHEMAS, *VIEWS],
        "events": [name for name, _ in PAYLOAD_TYPES],
    }.items():
        assert [name for name in names if not re.search(rf"`{name}[` ]", text_of(page))] == []


@pytest.mark.parametrize(
    ("model", "pages"),
    [
        (ExperimentConfig, ["config", "methods", "cluster"]),
        (HomeSettings, ["config", "kafka", "cluster", "operations", "jail"]),
        (Thresholds, ["evaluation"]),
        (Scope, ["environments"]),
    ],
)
def test_the_references_name_every_setting(model, pages):
    text = "".join(map(text_of, pages))
    assert [key for key in keys(model) if not re.search(rf"(^|[`.\[]){key}([`.\]]| =)", text, re.MULTILINE)] == []


def test_no_page_is_an_orphan_and_every_environment_is_described():
    links = ((page, target) for page in PAGES for target in re.findall(r"\]\(([^)#]+)", page.read_text()))
    assert set(PAGES) - {(page.parent / target).resolve() for page, target in links} == {ROOT / "README.md"}
    described = text_of("environments") + text_of("investigations/README")
    shipped = [name for name in environment_names() if (ROOT / "environments" / name.replace("-", "_")).is_dir()]
    assert shipped and [name for name in shipped if name not in described] == []


def test_every_command_and_parameter_has_help_and_the_shell_completes_them(tmp_path):
    unexplained = [
        (words, each.name) for words, command in commands() for each in (command, *command.params) if not each.help
    ]
    assert unexplained == []
    for typed, offered in {
        "im": "import",
        "env pl": "play",
        "export --format at": "atif",
        "purge --rea": "--reason",
    }.items():
        asked = {"_TRACELAKE_COMPLETE": "complete_bash", "COMP_WORDS": f"tracelake {typed}"}
        assert tracelake(tmp_path, **asked, COMP_CWORD=str(len(typed.split()))).stdout.split() == [offered]
