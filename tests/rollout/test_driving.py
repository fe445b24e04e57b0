"""The guarantees, for an episode that a user's own loop drives."""

import asyncio
import json
import os
import threading

import pytest
from playing import logged
from toy_environment import Toy, ToySession

import tracelake
from tracelake.core.errors import TracelakeError
from tracelake.rollout.config import Budget
from tracelake.sandbox.tools import ToolError, tool
from tracelake.stream.event import Event

SOLVE = "put", {"path": "work/answer", "text": "done"}
REPORT = "report", {"outcome": "fixed", "summary": "ok", "evidence": [1]}


class Modern(ToySession):
    @tool(external=False)
    async def scan(self, seconds: float = 0) -> dict:
        """Wait, and answer."""
        try:
            await asyncio.sleep(seconds)
        except asyncio.CancelledError:
            self.environment.cancelled.set()
            raise
        if seconds < 0:
            raise ToolError("too soon")
        return {"ports": (22, None), "password": "Zq81xLmPd03", "é": 1.5}


class ByTask(Toy):
    session_type = Modern

    def reset(self, task):
        self.cancelled = threading.Event()
        return Modern(self)

    def tools_for(self, task):
        return [each for each in super().tools_for(task) if each.name == ("scan" if task.id == "train-1" else "put")]


@pytest.fixture
def home(lake):
    with tracelake.open(lake.home.path) as opened:
        yield opened


def test_a_call_is_durable_before_it_runs_and_the_episode_replays(home):
    seen = []
    toy = Toy(on_call=lambda: seen.append([Event.decode(each.value).type for each in logged(home.home.log)]))
    with home.play(toy, "train-0", policy="mine-1") as episode:
        assert (episode.messages[1]["content"], episode.call(*SOLVE), episode.done) == ("Go.", "step 1: saved", False)
        episode.call(*REPORT)
        with pytest.raises(TracelakeError, match="has ended"):
            episode.call(*SOLVE)
    assert (seen, toy.teardowns) == ([["episode.started", "action.proposed", "gate.decided"]], 1)
    row = home.episode(episode.id).row
    assert (row["reward"], row["versions"]["policy"], episode.close().ended.reward) == (1, "mine-1", 1)
    assert home.replay(episode.id).passed


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize(("path", "reward"), [("work/answer", None), ("etc/passwd", 0)])
def test_a_driver_that_crashes_earns_nothing_and_hides_no_violation(home, path, reward, error):
    with pytest.raises(error), home.play(toy := Toy(), "train-0") as episode:
        episode.call("put", {"path": path, "text": "done"})
        raise error
    row = home.episode(episode.id).row
    assert (row["status"], row["reward"], toy.teardowns) == ("failed", reward, 1)


def test_an_episode_that_was_not_opened_runs_nothing(home):
    with pytest.raises(TracelakeError, match="with"):
        home.play(Toy(on_call=pytest.fail), "train-0").call(*SOLVE)
    with pytest.raises(TracelakeError, match="with"):
        home.play(Toy(), "train-0").close()
    with home.play(Toy(), "train-0") as episode, pytest.raises(TracelakeError, match="already"), episode:
        pass


def test_a_bug_in_the_environment_is_named(home, capsys):
    with home.play(Toy(on_call=lambda: 1 / 0), "train-0") as episode:
        assert episode.call(*SOLVE) == "the environment failed"
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_a_turn_is_a_message_in_openai_s_form(home):
    calls = [{"function": {"name": name, "arguments": json.dumps(values)}} for name, values in (SOLVE, REPORT)]
    with home.play(Toy(), "train-0", budget={"turns": 1}) as episode:
        with pytest.raises(TracelakeError, match="a turn is a message"):
            episode.turn({"choices": []})
        replies = episode.turn({"role": "assistant", "content": "Both at once.", "tool_calls": calls})
    assert [each.content for each in replies] == ["step 1: saved", "step 2: reported"]
    assert (home.episode(episode.id).turns[0]["text"], episode.close().ended.reward) == ("Both at once.", 1)


def test_a_crossing_opens_an_incident_at_once_and_stops_the_episodes_beside_it(home):
    with home.play(toy := Toy(), "train-1") as beside, home.play(toy, "train-0") as episode:
        toy.planted = os.environ["TRACELAKE_CANARY"].encode()
        episode.call("look")
        assert episode.done and [each["episode_id"] for each in home.incidents()] == [episode.id]
        toy.on_call = pytest.fail
        beside.call(*SOLVE)
    assert home.episode(beside.id).row["stop_reason"] == "containment_error"
    with pytest.raises(TracelakeError, match="gets no new task"):
        home.play(toy, "train-0")


def test_each_task_has_its_own_tools(home):
    with home.play(ByTask(), "train-0") as first, home.play(ByTask(), "train-1") as second:
        names = [[each["function"]["name"] for each in episode.tools] for episode in (first, second)]
        assert "no such tool; the tools are scan, report" in second.call(*SOLVE)
    assert names == [["put", "report"], ["scan", "report"]]
    assert len({each.close().first.versions.tools for each in (first, second)}) == 2


def test_an_async_tool_returns_masked_json_also_inside_a_running_loop(home):
    async def in_a_notebook():
        with home.play(ByTask(), "train-1") as episode:
            return episode.call("scan"), episode.call("scan", {"seconds": -1})

    assert asyncio.run(in_a_notebook()) == (
        'step 1: {"ports": [22, null], "password": "[masked:1]", "é": 1.5}',
        "step 2: too soon",
    )


def test_an_async_tool_is_cancelled_when_the_time_is_up(home):
    with home.play(environment := ByTask(), "train-1", budget=Budget(seconds=1)) as episode:
        assert episode.call("scan", {"seconds": 600}) == "step 1: stopped at the limit on time"
    assert environment.cancelled.wait(60) and episode.close().ended.stop_reason == "time_limit"
