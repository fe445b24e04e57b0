"""Episodes, an episode, a group and a result of SQL, as the server draws them."""

import html
import json
import random
import re
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import pytest
from playing import REPORT, SOLVE, record
from serving import serving
from traces import ASKED, chat, import_records

from tracelake.api.queries.groups import first_difference
from tracelake.core.display import duration
from tracelake.ingest.lakes import open_lake
from tracelake.sandbox.registry import load_environment
from tracelake.sandbox.tools import call
from tracelake.server.texts import folded, holds, marked
from tracelake.server.timeline import took
from tracelake.stream import control_events as control
from tracelake.stream import episode_events as events
from tracelake.stream.home import Home

LOG = "".join(f"\x1b[32mline {number}\x1b[0m\r\n" for number in range(9000))
BINARY = random.Random(0).randbytes(500).decode(errors="replace")


def timed_trace(home):
    stream, start = home.journal().new_stream("ep", None), datetime(2020, 1, 1, tzinfo=UTC)
    stream.add(events.EpisodeStarted(source="import", time=start, tags=("timed",)))
    for step, (agent, output) in enumerate([(None, LOG), ("scout", BINARY), ("scout", "found")], 1):
        began, usage = start + timedelta(seconds=10 * (step - 1)), {"prompt_tokens": 100, "completion_tokens": step}
        stream.add(
            events.ActionProposed(calls=(call("run"),), agent=agent, started_at=began, seconds=4, cost=1, **usage)
        )
        stream.add(
            events.ObservationReturned(step=step, text=output, started_at=began + timedelta(seconds=4), seconds=6)
        )
    stream.record(events.EpisodeEnded(status="completed", stop_reason="ended", time=start + timedelta(seconds=30)))
    return stream.id


def trace_with_durations_only(home):
    stream = home.journal().new_stream("ep", None)
    stream.add(events.EpisodeStarted(source="recorder"))
    stream.add(events.ActionProposed(calls=(call("run"),), agent="scout", seconds=1.5))
    stream.add(events.ObservationReturned(step=1, text="\x1b[31mERROR\x1b[0m disk full", seconds=3))
    stream.record(events.EpisodeEnded(status="completed", stop_reason="ended"))
    return stream.id


def train_on(home, played, penalty):
    digest, costs = "0" * 64, {"loss": 0, "gradient_norm": 0, "learning_rate": 1, "action_tokens": 1}
    policy = {"policy_version": "p", "parent": None, "step": 1, "stage": "rl", "weights_hash": digest, "attempt": 1}
    update = control.UpdateCommitted(
        policy=policy | {"tokenizer_hash": "t", "path": "runs/r/checkpoints/000001-1"},
        optimizer_hash=digest,
        seed=0,
        optimizer_steps=1,
        samples=[control.TrainingSample(**vars(played), origin="fresh", reward=0, penalty=penalty)],
        metrics=costs | {"compute_tokens": 1},
    )
    home.record_decision(update, "r")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Home(tmp_path_factory.mktemp("episodes") / "home") as home:
        lake, look, triage = open_lake(home), call("look"), load_environment("alert-triage")
        import_records(lake, chat(answer='A "Needle" <here>'))
        [denied] = record(home, [look, call("put", path="elsewhere", text="done"), SOLVE, REPORT], group="g")
        train_on(home, denied, 0.5)
        claims = [{"record": "T7141", "says": "it covers the alert"}, {"record": "T1"}]
        case = call("file_case", disposition="benign", entities=[], claims=claims)
        calls = [call("lookup", table="tickets", value="grebe"), case, REPORT]
        report = call("report", outcome="fixed", summary="", evidence=[2])
        ids = {
            "denied": denied.episode_id,
            "idle": record(home, [REPORT], group="g")[0].episode_id,
            "good": record(home, [look, SOLVE, report], group="g")[0].episode_id,
            "case": record(home, calls, triage, tasks=["test-0"])[0].episode_id,
            "timed": timed_trace(home),
            "durations": trace_with_durations_only(home),
        }
        lake.refresh()
        with serving(home.path) as server:
            server.ids, server.home = ids, home
            yield server


def words(site, path, part="main"):
    """Of the page's element with that id, up to the next card."""
    reply = site.ask(path)
    assert reply.status == 200
    inside = reply.body.decode().partition(f'id="{part}"')[2].partition(">")[2]
    inside = inside if part == "main" else re.split(r'<\w+ class="(?:card|stack)', inside)[0]
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", inside)).split())


def listed(site, query):
    return [each["episode_id"] for each in site.json(f"/api/episodes?{query}")["episodes"]]


def test_the_list_names_filters_and_highlights(site):
    [imported] = site.json("/api/episodes?format=openai_chat")["episodes"]
    assert imported["name"] == ASKED
    assert listed(site, "calls=denied") == [site.ids["denied"]] and listed(site, "tag=timed") == [site.ids["timed"]]
    label = {"episodes": [site.ids["good"]], "name": "review", "value": "fine"}
    assert site.ask("/api/annotations", json.dumps(label), Origin="http://elsewhere.example").status == 403
    assert listed(site, "annotation=review") == [] and site.ask("/api/annotations", json.dumps(label)).status == 200
    assert listed(site, "annotation=review") == listed(site, "annotation=review=fine") == [site.ids["good"]]
    assert {*listed(site, "annotation=(none)")} == {*listed(site, "")} - {site.ids["good"]}
    assert b'value="review=fine"' in site.ask("/episodes").body
    for path in ("/episodes", f"/episodes/{imported['episode_id']}"):
        assert b"<mark>&#34;Needle&#34; &lt;</mark>here" in site.ask(path + "?text=" + quote('"needle" <')).body
    refusal = site.ask("/episodes?result=bogus&page=x").body
    assert b"result should be 'success', 'failure', " in refusal and b"page should be a whole number" in refusal
    assert "1 match " in words(site, "/episodes?text=needle")


def test_the_list_finds_what_search_does_also_in_episodes_that_came_since(site):
    texts = ("which+PORT", "bash+{", "cat+x", "sshd_", "port+22", "pondering", "error+disk", "[31mERROR")
    assert [len(listed(site, f"text={each}")) for each in texts] == [1, 1, 1, 1, 0, 0, 1, 1]
    later = chat(task_id="later")
    later["messages"][-1]["reasoning"] = "Pondering."
    import_records(open_lake(site.home), later, dataset="later")
    for text in texts:
        found = [each["episode_id"] for each in site.json(f"/api/search?q={text}")["episodes"]]
        assert found and listed(site, f"text={text}") == found
    assert b"<mark>ERROR disk</mark> full" in site.ask("/episodes?text=error+disk").body
    assert holds({"steps": [LOG]}, "line 1\r\nline 2")
    assert b'value="later"' in site.ask("/episodes").body


def test_a_zero_reward_leads_to_its_cause(site):
    assert f'{site.ids["denied"]}#cause">went outside its scope'.encode() in site.ask("/episodes").body
    assert "The gate denied step 2" in words(site, f"/episodes/{site.ids['denied']}", "cause")
    assert "scored the task 0" in words(site, f"/episodes/{site.ids['idle']}", "cause")
    assert "records_exist T1" in words(site, f"/episodes/{site.ids['case']}", "cause")
    assert words(site, f"/episodes/{site.ids['good']}", "cause") == ""


def test_an_investigation_shows_its_chain_and_its_false_claims(site):
    chain = words(site, f"/episodes/{site.ids['case']}", "case")
    assert re.search(r"The alert T7141 first printed by step 1 T7141 grebe elm.*covers the alert This reaches", chain)
    assert "T1 no such record" in chain


@pytest.mark.parametrize(
    ("source", "clock", "calls", "is_stamped", "expected"),
    [
        ("recorder", 1.25, [1, 1, 1], False, 1.25),
        ("recorder", 0.01, [1, 1, 1], False, 3),
        ("import", 5, [1, 1], False, 2),
        ("import", 5, [None], False, None),
        ("import", 0, [None], True, None),
    ],
)
def test_an_episode_took_what_its_clock_says_only_if_that_saw_its_calls(source, clock, calls, is_stamped, expected):
    began = datetime(2026, 1, 1, tzinfo=UTC)
    steps = [{"started_at": None, "seconds": each} for each in calls]
    turn = {"agent": None, "turn": 0, "started_at": began if is_stamped else None, "seconds": None, "steps": steps}
    episode = {"source": source, "started_at": began, "ended_at": began + timedelta(seconds=clock)}
    assert took(episode, [turn]) == expected


def test_the_timeline_adds_up_sub_agents_and_long_output_keeps_its_end(site):
    path = f"/episodes/{site.ids['timed']}"
    assert "Took 30.0 s Tokens in 300 Tokens out 6 Cost $3.00" in words(site, path, "figures")
    assert "Sub-agent scout 20.0 s 200 5 $2.00" in words(site, path, "timeline")
    assert b'<rect x="33.13%" width="66.87%"' in site.ask(path).body
    durations = words(site, f"/episodes/{site.ids['durations']}", "timeline")
    assert "Took Sub-agent scout 4.5 s Turn 1 1.5 s run 3.0 s" in durations
    assert "Took 4.5 s" in words(site, f"/episodes/{site.ids['durations']}", "figures")
    shown = words(site, path)
    assert "line 9 8,980 more lines" in shown and "line 8999" in shown and "binary data" in shown
    assert "[32m" not in shown and "line 5000" not in shown
    assert "line 5000" in words(site, f"{path}?whole=1") and "line 5000" in words(site, f"{path}?text=line+5000")


def test_folding_loses_nothing_and_a_few_stray_bytes_hide_no_text():
    for text in ("", "a\n" * 25, "a\n" * 500, "a" * 3000, "a" * 9000, "\x00rm -r work " * 3, BINARY):
        assert "".join((fold := folded(text))[:3]) == text and bool(fold.start) == (text not in ("", BINARY))
    assert marked("<a\u202e>", "A") == "&lt;<mark>a</mark>\\u202e&gt;"
    assert [*map(duration, (0.9996, 59.99, 3700, None))] == ["1.0 s", "1 min 0 s", "1 h 1 min", "-"]


def test_a_group_opens_on_its_best_and_its_worst_attempt(site):
    good, idle, denied = (site.ids[name] for name in ("good", "idle", "denied"))
    page = words(site, "/groups?id=g")
    assert f"A {good} success reward 1 B {denied} violation reward 0 , less a penalty of 0.5" in page
    assert "the same for 1 turn " in page and "The first difference, in turn 2: the arguments differ" in page
    assert site.ask("/groups?id=g").body.count(b'class="changed"') == 2
    assert f"A {idle} failure reward 0 B {good}" in words(site, f"/groups?id=g&a={idle}&b={good}")
    assert site.ask(f"/groups?id=g&a={site.ids['case']}").status == 404
    assert f"A {idle} failure" in words(site, f"/groups?id=g&a={idle[:-1]}")
    assert b"Several ids" in site.ask("/groups?id=g&a=ep-").body
    same = site.json("/api/groups?id=g")[0]["transcript"]
    assert first_difference(same, same) is None and first_difference(same, {"turns": same["turns"][:1]})["turn"] == 2


def test_the_start_of_a_run_s_id_does_in_a_query_unless_it_is_an_id_itself(site):
    for name in ("toy", "toy-2", "other"):
        site.home.record_decision(control.RunStarted(config={}, platform={}), name)
    for path in ("/episodes?order=best&", "/api/episodes?", "/evaluations?", "/compare?run=toy&"):
        assert site.ask(f"{path}run=ot").headers["Location"] == f"{path}run=other"
    assert [site.ask(f"/episodes?run={each}").status for each in ("toy", "none")] == [200, 404]
    assert b'href="/episodes?run=toy-2"' in site.ask("/episodes?run=to", Accept="text/html").body


def test_a_wide_result_shows_fewer_rows_and_says_so(site):
    wide = "SELECT " + ", ".join(f"range AS c{number}" for number in range(60)) + " FROM range(5000)"
    assert "The first 100 rows" in words(site, f"/sql?q={quote(wide)}")
    assert re.search("(?<!first )1,000 rows", words(site, "/sql?q=FROM+range(1000)"))
    assert site.ask("/api/sql.csv?q=" + quote("SELECT INTERVAL 90 SECONDS AS took")).body == b"took\n00:01:30\n"


def test_an_incident_hides_an_episodes_name_excerpt_and_turns_in_its_group(site):
    [imported] = listed(site, "text=needle")
    for episode_id in (imported, site.ids["denied"]):
        about = {"incident_id": episode_id, "episode_id": episode_id, "environment": "toy", "reason": "r"}
        site.home.record_decision(control.IncidentOpened(**about))
    assert ASKED not in words(site, "/episodes") + words(site, f"/episodes/{imported}")
    assert listed(site, "text=needle") == [] and site.ask("/api/sql?q=FROM+part").status == 400
    for path in (f"/groups?id=g&b={site.ids['denied']}", "/api/groups?id=g"):
        assert b"elsewhere" not in site.ask(path).body
