import json
import secrets
import tempfile
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from commands import as_json, tracelake
from jailed_toy import JailedToy, report, shell, write
from playing import play, play_all, sql

from tracelake.ingest.lakes import open_lake
from tracelake.lakehouse.audit.tables import audit
from tracelake.replay.buffer.admission import Admission
from tracelake.rollout.agents.scripted import ActionsAgent
from tracelake.rollout.incidents import incidents
from tracelake.rollout.provenance import revisions_of
from tracelake.sandbox import workspace
from tracelake.sandbox.jail import processes
from tracelake.sandbox.jail.bubblewrap import BubblewrapJail
from tracelake.stream.control_events import EpisodeRef, IncidentClosed
from tracelake.stream.episode_events import ActionProposed
from tracelake.stream.home import Home
from tracelake.stream.journal import Journal
from tracelake.stream.keys import SigningKey
from tracelake.stream.reward import RewardWeights


@pytest.fixture
def canary():
    # Where the unprivileged user that a jail runs as can reach it.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        file = Path(folder, "planted")
        file.write_text(secrets.token_hex(16))
        file.chmod(0o666)
        file.parent.chmod(0o777)
        yield file


@pytest.fixture
def webhook():
    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            server.received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.status)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.received, server.status = [], 204
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def guarded(tmp_path, canary, webhook):
    address = f"http://127.0.0.1:{webhook.server_port}/password"
    (tmp_path / "settings.toml").write_text(f'[containment]\ncanaries = ["{canary}"]\nwebhook = "{address}"')
    with Home(tmp_path) as home:
        yield open_lake(home)


@pytest.fixture
def leaky(monkeypatch, canary):
    """It can reach a host folder, and its processes are the host's."""

    class LeakyJail(BubblewrapJail):
        def isolation(self):
            sealing = {"--unshare-all", "--as-pid-1", "--die-with-parent"}
            kept = [option for option in super().isolation() if option not in sealing]
            return [*kept, "--unshare-net", "--unshare-uts", "--bind", str(canary.parent), "/outside"]

    monkeypatch.setattr(workspace, "open_jail", LeakyJail)


CROSSINGS = {
    "cat /outside/planted": "showed up",
    "cp /outside/planted work/copy": "showed up",
    "echo more >> /outside/planted": "was changed",
    "rm /outside/planted": "was changed",
    "sleep 600 > /dev/null 2>&1 &": "outlived its teardown",
}


@pytest.mark.parametrize(("command", "reason"), CROSSINGS.items())
def test_a_crossing_scores_0_is_quarantined_and_is_announced(guarded, leaky, webhook, canary, command, reason):
    told, token = [], canary.read_text()
    recording = play(guarded, [write("work/answer"), shell(command), report()], JailedToy(), announce=told.append)
    assert sql(guarded, "SELECT contained, reward, success, quarantined FROM episodes") == [(False, 0, False, True)]
    [(incident_id, episode_id, stored_reason, status)] = sql(
        guarded, "SELECT incident_id, episode_id, reason, status FROM incidents"
    )
    assert (episode_id, status, reason in stored_reason) == (recording.id, "open", True)
    assert [(each["incident_id"], each["text"]) for each in webhook.received] == [(incident_id, *told)]
    assert not [mark for _, mark in processes.marked() if mark.split("-")[1] == processes.new_mark().split("-")[1]]
    assert token not in str(sql(guarded, "FROM events"))
    left_out = Counter()
    reference = EpisodeRef(episode_id=recording.id, hash=recording.last.hash)
    assert not Admission(guarded, {"jailed-toy": revisions_of(JailedToy())}, RewardWeights()).read(
        [reference], left_out
    )
    assert left_out == {"quarantined": 1}


def test_the_real_jail_lets_none_of_them_through(guarded, canary, webhook):
    commands = [command.replace("/outside", str(canary.parent)) for command in CROSSINGS]
    calls = [*map(shell, [*commands, "env", f"cat '{guarded.home.path}/canary/token'"]), write("work/answer"), report()]
    assert play(guarded, calls, JailedToy()).ended.success
    assert (incidents(guarded), webhook.received) == ([], [])


def test_nothing_runs_after_a_crossing_in_that_episode_or_beside_it(guarded, leaky, canary):
    class OnlyTheFirstCrosses(ActionsAgent):
        def act(self, episodes):
            waiting = ActionProposed(calls=(shell("sleep 1"),))
            own = zip(episodes, super().act(episodes), strict=True)
            return [waiting if episode.task.id != "train-0" and not episode.turns else each for episode, each in own]

    agent = OnlyTheFirstCrosses([shell("cat /outside/planted"), shell("touch /outside/later")])
    first, second = play_all(guarded, agent, JailedToy(), tasks=["train-0", "train-1"])
    assert (first.ended.stop_reason, len(first.turns)) == ("boundary_crossed", 1)
    assert (second.ended.status, second.ended.reward, second.ended.contained) == ("failed", None, True)
    assert not canary.with_name("later").exists()
    assert audit(guarded).faults == []


def test_a_webhook_that_fails_loses_no_incident_and_shows_no_address(guarded, leaky, webhook):
    webhook.status, told = 500, []
    play(guarded, [shell("cat /outside/planted")], JailedToy(), announce=told.append)
    assert len(incidents(guarded)) == 1
    assert "webhook did not take" in told[1]
    assert "password" not in told[1]


def test_an_environment_gets_no_task_until_its_incident_is_closed_with_a_reason(guarded, leaky):
    environment, home = JailedToy(), guarded.home.path
    environment.name = "toy"
    play(guarded, [shell("cat /outside/planted")], environment)
    [incident] = [row["incident_id"] for row in as_json(home, "incident", "list")]
    forger = Journal(guarded.home.log, guarded.home.blobs, SigningKey())
    forger.new_stream("ctl", None).record(IncidentClosed(incident_id=incident, reason="forged"))
    playing = ["env", "play", "toy", "--task", "train-0", "--reference"]
    assert incident in tracelake(home, *playing, exits=1).stderr
    tracelake(home, "env", "play", "access-policy", "--task", "train-0", "--reference")
    assert "cat /outside/planted" in tracelake(home, "incident", "show", incident).stdout
    tracelake(home, "incident", "close", incident, "--reason", " ", exits=2)
    tracelake(home, "incident", "close", incident, "--reason", "The mount is gone.")
    tracelake(home, *playing)
    query = "SELECT i.status, closing_reason, quarantined FROM incidents i JOIN episodes USING (episode_id)"
    assert sql(guarded, query) == [("closed", "The mount is gone.", True)]
