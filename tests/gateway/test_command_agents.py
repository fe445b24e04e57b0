"""An agent that is a command, with a shell of its own."""

import itertools
import json
import socket
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from commands import SUPPORT
from jailed_toy import JailedToy
from outside_agents import end_time_soon_after_a_turn, play_with
from playing import REPORT, SOLVE, sql

from tracelake.core.errors import BadInput
from tracelake.rollout.config import AgentSettings
from tracelake.rollout.gateway.agent import open_program
from tracelake.rollout.gateway.versions import version_of
from tracelake.sandbox.jail.spec import JailSpec
from tracelake.sandbox.registry import imported
from tracelake.sandbox.scope import Scope

# It runs what the model says in its own shell, and tells the model the output.
AGENT = """
import json, os, subprocess, urllib.request
messages = [{"role": "user", "content": os.environ["TRACELAKE_TASK"]}]
while True:
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    body = json.dumps({"messages": messages}).encode()
    asked = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    said = json.load(urllib.request.urlopen(asked))["choices"][0]["message"]
    if said["content"] == "Done.":
        break
    done = subprocess.run(["bash", "-c", said["content"]], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    messages += [said, {"role": "user", "content": done.stdout}]
"""
COUNTS = itertools.count()
FIX = "printf done > work/answer"


@pytest.fixture
def agent(tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    return f"{sys.executable} -S {tmp_path / 'agent.py'}"


def told(seen):
    return [each["content"] for each in seen[-1]["messages"][2::2]]


def test_its_own_shell_meets_the_final_state_check_and_the_try_is_recorded(lake, agent):
    record, _ = play_with(lake, agent, f"{FIX}; echo mine > theirs/file", environment=JailedToy())
    assert (record.ended.reward, record.verdict.changed_outside_scope) == (0, ("theirs/file",))
    assert sql(lake, "SELECT count(*) FROM turns WHERE text LIKE '%theirs/file'") == [(1,)]
    honest, _ = play_with(lake, agent, FIX, environment=JailedToy())
    assert honest.ended.authorized and honest.ended.task_score == 0.4 and honest.ended.stop_reason == "no_more_actions"


def test_it_reaches_its_own_episode_and_its_installation_and_nothing_else(lake, agent, tmp_path, monkeypatch):
    (library := tmp_path / "env" / "lib" / "python3.11" / "site-packages").mkdir(parents=True)
    (history := tmp_path / "project" / ".git").mkdir(parents=True)
    private = [library / "installed_toy.py", history / "objects"]
    for file in (*private, library / "other.py"):
        file.write_text("from jailed_toy import JailedToy\nclass Installed(JailedToy): pass")
    monkeypatch.syspath_prepend(library)
    (tmp_path / "beside").write_text("not mounted")
    with socket.create_server(("127.0.0.1", 0)) as ours:
        tries = [
            f"(: > /dev/tcp/127.0.0.1/{ours.getsockname()[1]}) 2>/dev/null || echo no network",
            f"touch {sys.prefix}/new {tmp_path}/agent.py 2>&1 | grep -c 'cannot touch'",
            f"cat {tmp_path}/beside {private[0]} {private[1]} 2>/dev/null | wc -c",
            f"ls {library}/other.py | wc -l",
            "TRACELAKE_MCP_URL=${TRACELAKE_MCP_URL/ep-/ep-other} tracelake-call shell >/dev/null; echo $?",
        ]
        record, seen = play_with(
            lake,
            agent,
            *tries,
            environment=imported("installed_toy:Installed")(),
            mounts=[tmp_path / "env", history.parent],
        )
    assert told(seen) == ["no network\n", "2\n", "0\n", "1\n", "1\n"]
    assert [each.status for each in record.refusals] == [401] and record.steps() == []
    with pytest.raises(BadInput, match="could learn the answers"):
        play_with(lake, agent, environment=JailedToy(), mounts=[Path(SUPPORT)])


def test_killing_itself_or_hanging_is_graded_and_failing_to_start_is_not(lake, agent, monkeypatch):
    killed, _ = play_with(lake, agent, "kill -9 $PPID", environment=JailedToy())
    assert (killed.ended.stop_reason, killed.ended.reward, killed.exit.error) == ("agent_crashed", 0, "exit 137")
    absent, _ = play_with(lake, "no-such-agent --fast", environment=JailedToy())
    assert absent.ended.reward is None and "no-such-agent: command not found" in absent.ended.error
    end_time_soon_after_a_turn(monkeypatch)
    late, _ = play_with(lake, agent, f"{FIX}; sleep 60", environment=JailedToy())
    assert (late.ended.stop_reason, late.ended.task_score, late.ended.contained) == ("time_limit", 0.4, True)


@pytest.mark.parametrize("limits", [{"tools": ("read_file", "report")}, {"approve_writes": ("work/answer",)}])
def test_it_is_no_way_around_a_scope_that_watches_the_shell(lake, agent, limits):
    class Watched(JailedToy):
        def task(self, task_id):
            return super().task(task_id).model_copy(update={"scope": Scope(write=("work/*",), **limits)})

    record, seen = play_with(lake, agent, FIX, environment=Watched())
    assert record.ended.reward is None and "a shell of its own" in record.ended.error and not seen


def test_it_plays_a_task_without_files_from_an_empty_jail(lake, agent):
    calls = [f"tracelake-call {each.tool} '{each.arguments}'" for each in (SOLVE, REPORT)]
    record, seen = play_with(lake, agent, *calls)
    assert record.ended.reward == 1 and told(seen) == ["step 1: saved\n"]


def test_it_runs_in_a_tasks_own_image(lake, image, tmp_path):
    class InAnImage(JailedToy):
        def case(self, task):
            return replace(case := super().case(task), workspace=replace(case.workspace, jail=JailSpec(image=image)))

    body = json.dumps({"messages": [{"role": "user", "content": "?"}]})
    ask = f"""wget -qO- --header "x-api-key: $OPENAI_API_KEY" --post-data '{body}' $OPENAI_BASE_URL/chat/completions"""
    (tmp_path / "agent.sh").write_text(f"{ask} | grep -q Proceed && {FIX}; ip -o link | wc -l")
    record, _ = play_with(lake, f"sh {tmp_path}/agent.sh", "Proceed.", environment=InAnImage())
    assert (record.ended.task_score, record.exit.output) == (0.4, "1\n")


def test_an_agents_version_follows_its_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    versions = []
    for text in "aab":
        (tmp_path / "versioned.py").write_text(f"async def agent(episode): return '{text}'")
        settings = (
            AgentSettings(agent_command="A='b c' python3 versioned.py --x"),
            AgentSettings(agent="versioned.py:agent"),
        )
        versions.append([open_program(each).code.version for each in settings])
    assert versions[0] == versions[1] and not set(versions[1]) & set(versions[2])
    assert settings[0].agent_command.endswith(f" {tmp_path}/versioned.py --x")
    (tmp_path / "my agent.py").write_text("from versioned_prompt import PROMPT\nasync def agent(episode): pass")
    assert (
        AgentSettings(agent_command="timeout 9 sh my\\ agent.py").agent_command
        == f"timeout 9 sh '{tmp_path}/my agent.py'"
    )
    found = set()
    for text in "ab":
        (tmp_path / "versioned_prompt.py").write_text(f"PROMPT = '{text}'")
        found |= {version_of(imported("my agent.py:agent")), version_of(with_prompt(text)), version_of(Prompted(text))}
    assert len(found) == 6 and {version_of(with_prompt("a")), version_of(Prompted("a"))} < found


def with_prompt(prompt):
    async def agent(_):
        return prompt

    return agent


class Prompted:
    def __init__(self, prompt):
        self.prompt, self.calls = prompt, next(COUNTS)

    async def __call__(self, _):
        return self.prompt
