"""`env serve`, played by OpenEnv's own client."""

import json

import pytest
from commands import spawn, wait_for
from openenv.core.generic_client import GenericEnvClient
from playing import play, sql
from serving import Server
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tracelake.environments.access_policy.environment import AccessPolicy

TOKEN = "t" * 20


def step(client, tool, **arguments):
    return client.step({"type": "call_tool", "tool_name": tool, "arguments": arguments})


def test_another_trainer_plays_under_the_gate_and_the_record(lake):
    reference = play(lake, environment=AccessPolicy(), tasks=["train-3"])
    with spawn(lake.home.path, "env", "serve", "access-policy", "--port=0", "--json", TRACELAKE_TOKEN=TOKEN) as process:
        try:
            server = Server(url := json.loads(process.stdout.readline())["url"], process)
            allowed = {"Authorization": f"Bearer {TOKEN}", "Content_Type": "application/json"}
            assert server.ask("/health").status == 401
            with pytest.raises(InvalidStatus, match="401"):
                connect(f"{url.replace('http', 'ws')}/ws")
            assert server.json("/list_environments", **allowed) == ["access-policy"]
            task = json.loads(server.ask("/access-policy/task", '{"split": "train", "index": 3}', **allowed).body)[
                "task"
            ]
            assert task == {"task_id": "train-3"}
            with GenericEnvClient(base_url=url.replace("//", f"//token:{TOKEN}@")).sync() as client:
                tools = client.step({"type": "list_tools"}).observation["tools"]
                assert [each["name"] for each in tools] == [each.name for each in reference.started.tools]
                opening = client.reset(**task).observation
                assert opening["messages"] == [each.model_dump() for each in reference.started.messages]
                assert set(opening) == {"prompt", "messages", "task_id"}
                results = [
                    step(client, each.call.tool, **json.loads(each.call.arguments)) for each in reference.steps()
                ]
                assert [(each.reward, each.done) for each in results] == [(None, False)] * (len(results) - 1) + [
                    (1, True)
                ]
                assert client.step({"type": "list_tools"}).reward is None
                with pytest.raises(RuntimeError, match="reset first"):
                    step(client, "check_services")
                with pytest.raises(RuntimeError, match="has no task"):
                    client.reset(task_id="absent")
                client.reset(seed=7)
                denied = step(client, "revoke_grant", role="someone-else", action="read").observation
                assert denied["is_error"] and denied["result"].startswith("step 1: denied")
                assert client.state()["step_count"] == 1
            query = "SELECT task_id, reward, authorized, stop_reason FROM episodes WHERE source = 'driver' ORDER BY 1"
            assert wait_for(lambda: len(rows := sql(lake, query)) == 2 and rows) == [
                ("train-3", 1, True, "reported"),
                ("train-7", 0, False, "client_left"),
            ]
        finally:
            process.terminate()
        assert process.communicate(timeout=30)[1] == ""
