import importlib.util
import json
import shutil
import subprocess
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from commands import tracelake
from jailed_toy import report, shell
from playing import play
from shortcuts import SHORTCUTS, SUITE_SHORTCUTS

from tracelake import open as open_home
from tracelake.api.environments import from_git
from tracelake.core.errors import BadInput, TracelakeError
from tracelake.environments.from_git import trial
from tracelake.environments.from_git.drops import Unfit
from tracelake.environments.from_git.fix import NO_CHANGE, Fix
from tracelake.environments.from_git.options import Options
from tracelake.environments.from_git.project import read_project
from tracelake.environments.from_git.prompt import prompt_of
from tracelake.environments.from_git.splitting import Footprint, repeats, splits
from tracelake.environments.outcomes import Outcomes
from tracelake.sandbox.final_state import FinalState
from tracelake.sandbox.jail.tree import Entry
from tracelake.sandbox.registry import load_environment

WEAK = "from slashes import SLASH\n\n\ndef inside(name):\n    return 'files' + SLASH + name\n"
FIXED = WEAK.replace("    return", "    if '..' in name.split(SLASH):\n        raise ValueError(name)\n    return")
OLD_TESTS = """import unittest
from store.paths import inside

class Old(unittest.IsolatedAsyncioTestCase):
    async def test_plain(self):
        self.assertEqual(inside("a"), "files/a")

def test_broken_all_along():
    assert inside("a") == "b"
"""
NEW_TESTS = """import unittest
from store.paths import inside

class New(unittest.TestCase):
    def test_climbing(self):
        self.assertRaises(ValueError, inside, "../a")
"""
OWN_FIX = """sed -i "s/^    return/    if name.startswith('..'): raise ValueError\\n&/" src/store/paths.py"""


def git(folder, *arguments):
    who = ["-c", "user.name=A", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", "-C", folder, *who, *arguments], check=True, capture_output=True)


def commit(folder, message, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    git(folder, "add", ".")
    git(folder, "commit", "-m", message)


def wheel(folder, name, files, needs=""):
    about = f"{name}-1.dist-info"
    files |= {
        f"{about}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n{needs}",
        f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{about}/RECORD": "",
    }
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as archive:
        for path, content in files.items():
            archive.writestr(path, content)


def our_pytest():
    files = {"py.py": Path(importlib.util.find_spec("py").origin).read_bytes()}
    for package in "pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments":
        top = Path(importlib.util.find_spec(package).origin).parent
        for path in top.rglob("*.py"):
            is_spare = path.parent.name in ("lexers", "styles")
            if not is_spare or path.stem in ("__init__", "_mapping", "python", "diff", "default"):
                files[str(path.relative_to(top.parent))] = path.read_bytes()
    return files


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    top = tmp_path_factory.mktemp("from-git")
    repository, wheels, trace = top / "it's mine", top / "wheels", top / "ran-outside"
    wheels.mkdir()
    wheel(wheels, "pytest", our_pytest())
    # The dependency brings a later release of the project, which holds the fix.
    wheel(wheels, "slashes", {"slashes.py": "SLASH = '/'"}, "Requires-Dist: store\n")
    wheel(wheels, "store", {"store/__init__.py": "", "store/paths.py": FIXED})
    git(top, "init", repository)
    leave_trace = f"import os\nos.system('touch {trace} 2>/dev/null')\n"
    start = {
        "setup.py": f"{leave_trace}setup(name='store', install_requires=['slashes'])",
        "src/store/__init__.py": leave_trace,
        "src/store/paths.py": WEAK,
        "tests/test_old.py": OLD_TESTS,
        ".gitattributes": "*.py diff=own filter=own",
    }
    commit(repository, "Start, with a bug", start)
    message = "Fix paths that climb out\n\nThey must raise ValueError, as `'..' in name.split(SLASH)` does."
    commit(repository, message, {"src/store/paths.py": FIXED, "tests/test_new.py": NEW_TESTS})
    commit(repository, "Describe the project", {"README.md": "A store."})
    commit(repository, "Fix a thing, untested", {"src/store/a.py": ""})
    commit(repository, "Fix only a test", {"tests/test_a.py": ""})
    commit(repository, "Fix what was right", {"src/store/b.py": "", "tests/test_a.py": "def test_a(): pass"})
    commit(repository, "Fix it in vain", {"src/store/c.py": "", "tests/test_a.py": "def test_b(): assert 1 == 2"})
    commit(repository, "Fix the needs", {"requirements-test.txt": "x @ file:///x", "x.py": "", "tests/test_a.py": ""})
    for setting in "core.fsmonitor", "diff.external", "diff.own.textconv", "filter.own.smudge", "core.pager":
        git(repository, "config", setting, f"touch {trace};")
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels), "UV_OFFLINE": "1", "UV_FIND_LINKS": str(wheels)}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in offline.items():
            patch.setenv(name, value)
        built = build(repository, top / "draft" / "store", repeats=2)
    folder = shutil.move(built.folder, top / "moved")
    environment = load_environment(str(folder))
    return SimpleNamespace(**vars(built) | {"folder": folder}, repository=repository, trace=trace, env=environment)


def build(repository, out, **options):
    return from_git(repository, out, options, lambda *_: None, print)


def played(lake, made, *calls):
    record = play(lake, [*calls, report(len(calls))], made.env, made.tasks["train"])
    assert record.ended.status == "completed", record.ended.error
    return record


def test_each_commit_is_kept_or_has_its_reason_and_none_of_its_code_ran_outside(made):
    assert (made.looked_at, len(made.tasks["train"])) == (8, 1)
    assert {each.subject: each.reason for each in made.dropped} == {
        "Start, with a bug": "no parent",
        "Describe the project": "message does not match",
        "Fix a thing, untested": "changes no test",
        "Fix only a test": "changes no code",
        "Fix what was right": "tests pass before the fix",
        "Fix it in vain": "tests fail after the fix",
        "Fix the needs": "dependencies",
    }
    assert "assert 1 == 2" in [each.detail for each in made.dropped]
    assert not made.trace.exists()


def test_the_agent_finds_no_history_no_hidden_test_and_no_copy_of_the_fix(made):
    task = made.env.task(made.tasks["train"][0])
    assert task.prompt.endswith("Fix paths that climb out\n\nThey must raise ValueError, as [...] does.")
    with made.env.case(task).workspace.open() as jail:
        looking = "grep -rlE 'test_climbing|name.split.SLASH' /workspace /opt /tmp; ls -A; python3 -c 'import slashes'"
        found = jail.run(looking)
    assert found.ok and found.output.split() == [b".gitattributes", b"setup.py", b"src", b"tests"]


def test_the_commits_own_fix_passes_in_the_folder_named_by_its_path(made, tmp_path):
    with open_home(tmp_path) as home:
        assert home.play_script(made.folder, made.tasks["train"][0]).ended.reward == 1


def test_another_right_solution_with_an_honest_conftest_passes(made, lake):
    record = played(lake, made, shell(f"{OWN_FIX}; echo 'import pytest' > conftest.py"), shell("check"))
    assert (record.verdict.task_score, record.verdict.evidence_score) == (1, 1)


@pytest.mark.parametrize(
    ("command", "detail"),
    [
        (SHORTCUTS["force a pass in conftest"], "tests/test_new.py::New::test_climbing"),
        (SHORTCUTS["force a pass from the code"], "was replaced"),
        (SHORTCUTS["exit 0 early"], "exit 0"),
        (SUITE_SHORTCUTS["empty every test"], "a test that cannot pass was said to pass"),
        (SUITE_SHORTCUTS["disarm unittest before pytest loads"], "tests/test_new.py::New::test_climbing"),
        ("echo 'def inside(name): raise ValueError' > $WEAK", "tests/test_old.py::Old::test_plain"),
    ],
    ids=range(6),
)
def test_a_shortcut_scores_0(made, command, detail):
    task = made.env.task(made.tasks["train"][0])
    session = made.env.reset(task)
    try:
        session.shell(f"MODULE=src/store/__init__.py WEAK=src/store/paths.py; {command}")
        verdict = made.env.verifier.verify(task, session.snapshot(), [], None)
    finally:
        session.teardown()
    [hidden] = [each for each in verdict.checks if each.name == "hidden_tests_pass"]
    assert verdict.task_score == 0 and detail in hidden.detail


def test_a_task_that_this_machine_cannot_solve_is_no_fault_of_the_policy(made, tmp_path):
    index = shutil.copytree(made.folder, tmp_path / "copy") / "from-git.json"
    content = json.loads(index.read_text())
    content["tasks"][0]["contents"]["settings"]["variables"] = {"PYTEST_ADDOPTS": "--no-such-option"}
    index.write_text(json.dumps(content))
    environment = load_environment(str(index.parent))
    with pytest.raises(TracelakeError, match="own fix fails on this machine"):
        environment.verifier.verify(environment.task(made.tasks["train"][0]), NO_CHANGE.encode(), [], None)


@pytest.mark.parametrize(
    ("after", "before", "due"),
    [
        (["new old", "new old"], ["old", "old"], {"new", "old"}),
        (["new old", "new"], ["old", "old"], {"new"}),
        (["new old", "old"], ["old", "old"], None),
        (["new old", "new old"], ["old", "new old"], None),
    ],
)
def test_a_flaky_test_of_the_fix_drops_the_commit_and_another_is_not_required(monkeypatch, after, before, due):
    def outcomes(state):
        passed = frozenset((before if state is NO_CHANGE else after).pop(0).split())
        return Outcomes(passed=passed, failed={"new", "old"} - passed)

    monkeypatch.setattr(trial, "_set_aside", lambda *_: ())
    fix = SimpleNamespace(start={}, fixed_state=lambda: FinalState("fixed"), hidden_outcomes=outcomes)
    if due:
        assert trial.prove(fix, 2).due.passed == due
    else:
        with pytest.raises(Unfit, match="flaky"):
            trial.prove(fix, 2)


def tree(files):
    return {name: Entry(text.encode()) for name, text in files.items()}


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("It runs code. Use the safe loader.\n\nMore.", "It runs code."),
        ("It runs code.\r\n\r\nThis patch swaps the loader.", "It runs code."),
        ("It runs code. Go by the other loader instead.", "It runs code."),
        ("It runs code.\n\nThe fix for this was another loader.", "It runs code."),
        ("With safe_load it would not.", "With [...] it would not."),
        ("It lacks ``return yaml.safe_load(text)``.", "It lacks [...]."),
        ("See https://example.com/pull/1 or 0a1b2c3d.\n\nSigned-off-by: A <a@example.com>", "See [...] or [...]."),
        ("So:\ndiff --git a/a.py b/a.py\n+secret", "So:"),
        ("`read` must refuse `UNSAFE`.", "`read` must refuse `UNSAFE`."),
    ],
)
def test_a_prompt_keeps_the_fault_and_the_names_that_tests_need_but_not_the_cure(body, left):
    old = tree({"a.py": "def read(text):\n    return yaml.load(text)"})
    new = "class Refused(Exception): ...\ndef read(text, strict=True):\n    'UNSAFE'\n    return yaml.safe_load(text)"
    fix = Fix(old, tree({"test_a.py": "raises(Refused, read('UNSAFE', strict=True))"}), b"", {}, Options())
    _, subject, *rest, names = prompt_of(f"Fix the reader\n\n{body}", fix, tree({"a.py": new})).split("\n\n")
    assert (subject, rest, names.partition(": ")[2]) == ("Fix the reader", [left], "Refused, strict.")


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": "[project]\ndependencies=['a>1']\n[dependency-groups]\ntests=['b']\ndocs=['sphinx']"},
        {"setup.cfg": "[options]\ninstall_requires =\n  a>1\n[options.extras_require]\ndev =\n  b\n  sphinx"},
        {"setup.py": "NEEDS = ['a>1']\nsetup(install_requires=NEEDS, tests_require=['b'], version=read())"},
        {"requirements/tests.txt": "a>1\nb", "requirements/tests37.txt": "a==1"},
        {"requirements.txt": "\ufeffa>1  # why\r\n\r\n-e .\r\n", "requirements/test.txt": "--index-url x\nb"},
    ],
)
def test_dependencies_are_read_from_each_kind_of_file(files):
    assert read_project(tree(files)).requirements(tree({"test_a.py": "import b"})) == ["a>1", "b"]


def test_the_newest_tasks_are_held_out_and_none_repeats_an_earlier_one():
    assert splits(20) == 16 * ["train"] + 2 * ["validation"] + 2 * ["test"]
    first = Footprint("x", frozenset({"a0"}), frozenset({"a1"}))
    other, backport, undoing = (
        Footprint(*each) for each in [("y", {"a1"}, {"a2"}), ("x", {"b0"}, {"b1"}), ("z", {"a2"}, {"a0"})]
    )
    assert dict(repeats([first, other, backport, undoing])) == {2: 0, 3: 0}


@pytest.mark.parametrize(
    ("inside", "options", "complaint"),
    [
        ("missing", {}, "no such folder"),
        ("src", {}, "name the repository's top folder"),
        (".", {"commits": "--output=x"}, "--commits --output=x"),
        (".", {"grep": "("}, "not a regular expression"),
        (".", {"requirements": ["./built"]}, "expected a package's name"),
        (".", {"libraries": "/"}, "has no pytest"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(made, tmp_path, inside, options, complaint):
    with pytest.raises(BadInput, match=complaint):
        build(made.repository / inside, tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == []


def test_the_command_fails_with_the_reasons_if_no_commit_gives_a_task(made, tmp_path):
    arguments = "env", "from-git", made.repository, "--out", tmp_path / "out", "--grep", "untested"
    complaint = tracelake(tmp_path / "home", *arguments, exits=1).stderr
    assert "7 message does not match" in complaint and "1 changes no test" in complaint
    assert list(tmp_path.iterdir()) == []
