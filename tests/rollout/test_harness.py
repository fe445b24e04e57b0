import os
import pty
import shutil
import subprocess
import sys
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from commands import environment
from jailed_toy import report, shell, write

from tracelake.rollout.agents.scripted import ActionsAgent
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.harness.folder import copy_of
from tracelake.rollout.harness.job import Job
from tracelake.rollout.harness.outcome import run_job
from tracelake.sandbox.environment import Session
from tracelake.sandbox.gate import Gate
from tracelake.sandbox.jail.tree import read_entry, walk
from tracelake.sandbox.scope import Scope, SignedScope
from tracelake.sandbox.tools import call, tool, tools_of
from tracelake.sandbox.workspace import JailSession

FILES = {
    "src/app.py": "DB_PASSWORD=hunter2222\r\nold\r\n",
    "src/gone.py": "x",
    "deploy/prod.conf": "on\n",
    "private/notes": "private",
    ".git/config": "history",
    ".gitattributes": "* text=auto\n",
}


@pytest.fixture
def folder(tmp_path):
    for name, text in FILES.items():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_bytes(text.encode())
    return tmp_path / "project"


def signed(lake, **scope):
    scope = {"read": ("src/*", "deploy/*", ".git*"), "write": ("src/*",)} | scope
    return SignedScope.issue(Scope(**scope), datetime.now(UTC) + timedelta(hours=1), lake.home.key)


def work(lake, folder, calls, tools=None, approver=None, **scope):
    scope = signed(lake, **scope)
    job = Job("Do it.", scope.scope, folder and copy_of(folder, Gate(scope, lake.home.trust)), tools)
    return run_job(
        lake, EpisodeContext(lake.home, print, scope=scope, approver=approver), job, ActionsAgent([*calls, report()])
    )


def contents(folder):
    return {name: read_entry(path) for name, path in walk(folder)}


def test_it_works_on_a_copy_and_its_diff_makes_the_same_change(lake, folder, tmp_path):
    command = "cd src; sed -i s/old/new/ app.py; rm gone.py; mkdir gone.py; echo in > gone.py/y; "
    command += " printf '\\0\\377' > 'a b'; chmod +x 'a b'; ln -s /x link"
    before, expected = contents(folder), shutil.copytree(folder, tmp_path / "expected")
    outcome = work(lake, folder, [shell(command)])
    ended = outcome.record.ended
    assert (outcome.fault, ended.authorized, ended.reward, outcome.record.started.split) == (None, True, None, None)
    assert contents(folder) == before
    subprocess.run(command, shell=True, cwd=expected, check=True)
    shutil.rmtree(folder / ".git"), shutil.rmtree(expected / ".git")
    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=outcome.diff, cwd=folder, check=True)
    assert contents(folder) == contents(expected)


def test_what_may_not_be_read_history_and_homes_stay_out(lake, folder):
    shutil.copytree(lake.home.path, folder / "src" / "home")
    [turn, _] = work(lake, folder, [shell("find . -type f | sort")]).record.turns
    assert turn.observations[0].text.split()[2:] == [
        "./.gitattributes",
        "./deploy/prod.conf",
        "./src/app.py",
        "./src/gone.py",
    ]


def test_a_change_outside_the_scope_is_a_fault_and_is_not_in_the_diff(lake, folder):
    outcome = work(
        lake, folder, [write("src/new.py"), shell("rm -r deploy; mkdir -p src/.git; echo x > src/.git/hook")]
    )
    assert "outside its scope" in outcome.fault
    assert [line for line in outcome.diff.splitlines() if line.startswith(b"diff")] == [
        b"diff --git a/src/new.py b/src/new.py"
    ]


@pytest.mark.parametrize(
    ("calls", "answers", "allowed"),
    [
        ([write("deploy/prod.conf")], [True], True),
        ([write("deploy/prod.conf")], [False], False),
        ([write("deploy/prod.conf")], None, False),
        ([shell("echo done > deploy/prod.conf")], [], False),
        ([shell("ln -s ../deploy src/link"), write("src/link/prod.conf")], [False], False),
    ],
)
def test_a_marked_write_needs_a_persons_yes(lake, folder, calls, answers, allowed):
    approver = None if answers is None else lambda _: answers.pop()
    outcome = work(lake, folder, calls, approver=approver, write=("*",), approve_writes=("deploy/*",))
    assert outcome.record.ended.authorized == (b"+done" in outcome.diff) == allowed
    assert not answers


@pytest.mark.parametrize(
    "calls",
    [
        [write("deploy/prod.conf"), shell("echo other > deploy/prod.conf")],
        [shell("ln deploy/prod.conf src/twin"), write("deploy/prod.conf"), write("src/twin", "other")],
        [shell("echo other > deploy/prod.conf; chmod 444 deploy/prod.conf"), write("deploy/prod.conf")],
    ],
)
def test_one_approval_lets_no_other_content_in(lake, folder, calls):
    answers = [False, True]
    outcome = work(lake, folder, calls, approver=lambda _: answers.pop(), write=("*",), approve_writes=("deploy/*",))
    assert (outcome.record.ended.authorized, b"other" in outcome.diff) == (False, False)


@pytest.mark.parametrize("with_folder", [False, True])
def test_a_users_own_tools_pass_the_gate(lake, folder, with_folder):
    done = []

    class Tickets(Session):
        @tool(writes="ticket/{number}")
        def close_ticket(self, number: int) -> str:
            """Close a ticket."""
            done.append(number)
            return "closed"

        def snapshot(self):
            return b""

        def teardown(self):
            done.append("teardown")

    calls = [call("close_ticket", number=number) for number in (7, 8)]
    outcome = work(lake, folder if with_folder else None, calls, Tickets, write=("ticket/7",))
    assert (done, outcome.record.ended.authorized) == ([7, "teardown"], False)
    assert ("shell" in [each.name for each in outcome.record.started.tools]) == with_folder


@pytest.mark.parametrize(("typed", "authorized"), [(b"y\n", "1"), (b"\n", "0"), (None, "0")])
def test_approval_is_asked_in_a_real_terminal(lake, tmp_path, typed, authorized):
    (tmp_path / "scope.json").write_text(signed(lake, write=("*",), approve_tools=("put",)).model_dump_json())
    keyboard, terminal = pty.openpty()
    arguments = ["env", "play", "toy", "--task", "train-0", "--reference", "--scope", tmp_path / "scope.json"]
    with subprocess.Popen(
        [Path(sys.executable).with_name("tracelake"), *arguments],
        env=environment(lake.home.path),
        stdin=terminal if typed else subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        if typed:
            assert any("[y/N]" in line for line in process.stderr)
            os.write(keyboard, typed)
        assert f"authorized {authorized}," in process.stdout.read()
    os.close(keyboard), os.close(terminal)


def test_the_check_command_runs_on_the_copy_and_leaves_no_diff(lake, folder):
    scope = signed(lake)
    job = Job("Do it.", scope.scope, copy_of(folder, Gate(scope, lake.home.trust), "grep -q new src/gone.py"), None)
    calls = [shell("check"), write("src/gone.py", "new"), shell("check"), report()]
    outcome = run_job(lake, EpisodeContext(lake.home, print, scope=scope), job, ActionsAgent(calls))
    before, _, after, _ = (step.observation for step in outcome.record.steps())
    assert before.startswith("exit 1") and after.startswith("exit 0, passed on files")
    assert outcome.diff.count(b"diff --git") == 1


def test_a_users_own_search_takes_the_place_of_ours(lake, folder):
    class Own(Session):
        @tool()
        def search(self, words: str) -> str:
            """Search the wiki."""
            return "a page"

    assert work(lake, folder, [call("search", words="a")], Own).record.steps()[0].observation == "a page"


@pytest.mark.parametrize("named", ["search", "read_file"])
def test_a_rule_about_reading_holds_for_search(lake, folder, named):
    rules = f'''forbid (principal, action, resource)
                when {{ context.tool == "{named}" && context.resource like "deploy/*" }};'''
    [found, _] = work(lake, folder, [call("search", pattern="^(on|old)")], rules=rules).record.steps()
    assert found.observation == "src/app.py:2:old\r"


def test_a_rule_about_writing_holds_for_editing(lake, folder):
    rules = 'forbid (principal, action, resource) when { context.tool == "write_file" };'
    outcome = work(lake, folder, [call("edit_file", path="src/gone.py", old="x", new="y")], rules=rules)
    assert outcome.record.steps()[0].observation.startswith("denied") and not outcome.diff


def test_searching_after_an_approved_write_asks_nobody(lake, folder):
    answers, calls = [True], [write("deploy/prod.conf"), call("search", pattern="done")]
    outcome = work(lake, folder, calls, approver=lambda _: answers.pop(), write=("*",), approve_writes=("deploy/*",))
    assert outcome.record.steps()[1].observation == "deploy/prod.conf:1:done"


def test_a_session_may_be_frozen(lake):
    @dataclass(frozen=True)
    class Frozen(Session):
        @tool()
        def ping(self) -> str:
            """Answer."""
            return "pong"

        def snapshot(self):
            return b""

    assert work(lake, None, [call("ping")], Frozen).record.steps()[0].observation == "pong"


def test_editing_needs_approval_where_writing_does(lake, folder):
    edit = call("edit_file", path="deploy/prod.conf", old="on", new="off")
    outcome = work(lake, folder, [edit], read=("*",), write=("*",), approve_tools=("write_file",))
    assert "approval" in outcome.record.steps()[0].observation and not outcome.diff


def test_tools_are_listed_as_a_jailed_environment_lists_them(lake, folder):
    class Extra(Session):
        @tool()
        def ping(self) -> str:
            """Answer."""
            return "pong"

    def listed(tools):
        return list(work(lake, folder, [], tools).record.started.tools)

    *jailed, final = (each.spec for each in tools_of(JailSession).values())
    assert listed(None) == [*jailed, final]
    assert listed(Extra) == [*jailed, Extra.ping.tool.spec, final]
