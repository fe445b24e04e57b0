"""In the system's Chromium. Every test also fails on any console error, and on a request to another server."""

import json
import re
import shutil
from pathlib import Path
from urllib.parse import quote

import pytest
from commands import TOY_EXPERIMENT, fork
from playing import REPORT, SOLVE, play, sql
from playwright.sync_api import expect, sync_playwright
from running import from_folder
from serving import serving
from toy_environment import Toy
from traces import chat, import_records

from tracelake.evaluation.report.writing import write_report
from tracelake.ingest import Recorder
from tracelake.ingest.lakes import open_lake
from tracelake.replay.corrections.withdrawal import plan_withdrawal, record_withdrawal
from tracelake.replay.sources import Sources
from tracelake.sandbox.tools import call
from tracelake.stream import control_events, episode_events
from tracelake.stream.event import Event
from tracelake.stream.heartbeats import Heart
from tracelake.stream.home import Home
from tracelake.stream.journal import Stream
from tracelake.stream.payloads import read_payload
from tracelake.training.bundle import open_bundle

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
SCRIPT = (
    """'"></textarea></title></pre><img src=x onerror=alert(1) class=planted><script>alert(2)</script>{{7*7}}\u202e"""
)
expect.set_options(timeout=40_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield (chromium := playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET))
        chromium.close()


@pytest.fixture
def server(lake):
    with serving(lake.home.path) as running:
        yield running


@pytest.fixture
def page(browser, server):
    context, complaints = browser.new_context(base_url=server.url), []
    context.on("console", lambda message: message.type == "error" and complaints.append(message.text))
    context.on("weberror", lambda error: complaints.append(str(error.error)))
    context.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
    context.on("request", lambda request: request.url.startswith(server.url) or complaints.append(request.url))
    (opened := context.new_page()).complaints = complaints
    yield opened
    context.close()
    assert complaints == []


def test_watch_a_live_run_open_an_episode_follow_its_lineage_and_query_it(lake, page, toy_model, tmp_path):
    (hold := tmp_path / "hold").touch()
    page.goto("/")
    expect(page.get_by_text("No run yet")).to_be_visible()
    settings = [*from_folder(toy_model), "environment=toy-slow", "rl.updates=2"]
    with fork(
        lake.home.path, "run", TOY_EXPERIMENT, *(f"--set={each}" for each in settings), TOY_HOLD=str(hold)
    ) as run:
        try:
            page.get_by_role("link", name="toy-").click(timeout=120_000)
            expect(page.locator("#heading .badge")).to_have_text("running")
            expect(page.get_by_role("status")).to_have_text("live")
            page.get_by_text("Settings").click()
            expect(page.locator("#latest")).to_have_count(0)
        finally:
            hold.unlink()
        expect(page.locator("#latest tbody tr")).to_have_count(10)
        expect(page.locator("#heading .badge")).to_have_text("completed")
        assert run.wait() == 0
    for title in (
        "Reward",
        "Success",
        "Violations",
        "Over-refusals",
        "Environment failures",
        "Policy lag",
        "Replay share",
    ):
        expect(page.get_by_role("img", name=re.compile(f"^{title} by step"))).to_be_visible()
    expect(page.locator("#settings")).to_have_attribute("open", "")

    page.locator("#heading").get_by_role("link", name="episodes").click()
    page.get_by_label("SQL condition").fill("episode_id IN (SELECT episode_id FROM samples)")
    page.get_by_label("Result").select_option("success")
    page.get_by_role("button", name="Filter").click()
    page.wait_for_url("**result=success**")
    page.keyboard.press("j")
    episode_id = page.locator(":focus").get_attribute("href").removeprefix("/episodes/")
    page.keyboard.press("Enter")
    expect(page.locator("#turn-1")).to_contain_text("allow")
    expect(page.locator("#diff .added")).to_contain_text("done")
    expect(page.locator("#facts")).to_contain_text("verifier")
    page.get_by_role("link", name="Compare its group").click()
    expect(page.locator("#attempts tbody tr")).to_have_count(4)
    page.go_back()
    page.locator("#lineage p", has_text="Trained into").first.get_by_role("link").click()
    expect(page.locator("#samples")).to_contain_text(episode_id)
    record_withdrawal(lake.home, plan_withdrawal(lake, f"episode_id = '{episode_id}'"), "a reason")
    expect(page.locator("#samples tbody tr").first).to_contain_text(f"{episode_id} withdrawn")
    expect(page.locator("a.node.spoiled[aria-current]")).to_be_visible()

    page.get_by_role("link", name="SQL").click()
    page.get_by_label("Query").fill(f"SELECT episode_id, tool FROM steps WHERE episode_id = '{episode_id}'")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#result")).to_contain_text("put")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download CSV").click()
    assert f"{episode_id},put" in download.value.path().read_text()


def test_a_running_episode_grows_as_one_watches_in_either_theme(lake, page):
    page.goto("/episodes")
    with Recorder(lake.home.path) as recorder, recorder.episode("Scan it.") as episode:
        page.locator("#running").get_by_role("link", name=episode.id).click()
        episode.turn("First.", [("scan", {"port": 22})])
        expect(page.locator("#turn-1")).to_contain_text("First.")
        page.keyboard.press("j")
        episode.result("open")
        episode.turn("Second.")
        expect(page.locator("#turn-2")).to_contain_text("Second.")
        expect(page.locator("#turn-1")).to_be_focused()
        expect(page.locator("#turn-1 .output")).to_have_text("open")
        episode.end(reward=1)
    expect(page.locator("#heading .badge")).to_have_text("success")
    page.keyboard.press("b")
    expect(page.locator("#annotations .label")).to_contain_text("review: bad")
    page.keyboard.press("a")
    page.keyboard.type("1,5\n")
    expect(page.locator("#annotate output")).to_contain_text("not a plain number")
    assert "400" in page.complaints.pop()
    page.get_by_label("Value").fill("0.5")
    page.get_by_label("Comment").press_sequentially("goes on a bit\n")
    expect(page.locator("#annotations .label")).to_contain_text(re.compile("review: 0.5.*goes on a bit", re.S))
    page.get_by_role("button", name="Take back").click()
    expect(page.locator("#annotations .label")).to_have_count(0)
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.locator("body").evaluate(background)
    page.get_by_role("button", name="Light / dark").click()
    page.reload()
    assert page.locator("body").evaluate(background) != light


def test_a_live_list_leaves_the_readers_choice_and_focus_alone(lake, page):
    import_records(lake, chat(), chat(), dataset="mmm")
    page.goto("/episodes")
    page.get_by_label("Dataset").select_option("mmm")
    (row := page.locator("#list a").last).focus()
    top, focused = row.bounding_box()["y"], row.inner_text()
    with Recorder(lake.home.path, dataset="aaa") as recorder, recorder.episode():
        expect(page.locator("#running")).to_contain_text("1 running")
    expect(page.locator("#heading")).to_contain_text("3 match")
    expect(page.get_by_label("Dataset").locator("option")).to_have_text(["any", "aaa", "mmm"])
    expect(page.get_by_label("Dataset")).to_have_value("mmm")
    assert (page.locator(":focus").inner_text(), page.locator(":focus").bounding_box()["y"]) == (focused, top)
    expect(page.get_by_role("status")).to_contain_text("paused")
    page.keyboard.press("Escape")
    expect(page.locator("#list tbody tr")).to_have_count(3)
    expect(page.get_by_role("status")).to_have_text("live")

    page.get_by_role("button", name="Filter").click()
    expect(page.locator("#list tbody tr")).to_have_count(2)
    page.go_back()
    expect(page.locator("#list tbody tr")).to_have_count(3)
    expect(page.get_by_label("Dataset")).to_have_value("")

    second, third = (page.locator("#list .name").nth(place).get_attribute("href") for place in (1, 2))
    page.goto("/episodes?size=1&annotation=(none)")
    page.locator("#list .name").first.click()
    page.wait_for_url("**/episodes/*")
    page.keyboard.type("gn")
    page.wait_for_url(f"**{second}")
    assert sql(lake, "SELECT name, text FROM annotations WHERE kind = 'user'") == [("review", "good")]
    page.keyboard.press("n")
    page.wait_for_url(f"**{third}")
    page.keyboard.press("n")
    expect(page.get_by_role("alert")).to_contain_text("the last episode")

    lake.home.record_decision(control_events.RunStarted(config={}, platform={}, kind="evaluation"), "ticked")
    page.goto("/runs")
    page.get_by_label("Compare ticked").check()
    lake.home.record_decision(control_events.RunEnded(attempt=1, status="completed"), "ticked")
    expect(page.locator("#row-ticked")).to_contain_text("completed")
    expect(page.get_by_label("Compare ticked")).to_be_checked()

    page.goto("/sql")
    page.get_by_label("Query").fill("SELECT length('a\nb') AS letters")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#result td")).to_have_text("3")
    expect(page.get_by_role("status")).to_contain_text("as of")


def test_the_header_says_when_a_page_is_no_longer_live(lake, browser):
    with browser.new_context() as context:
        page, token = context.new_page(), "a-token-of-enough-length"
        with serving(lake.home.path, TRACELAKE_TOKEN=token) as server:

            def sign_in():
                page.get_by_label("TRACELAKE_TOKEN").fill(token)
                page.keyboard.press("Enter")
                expect(page.get_by_role("status")).to_have_text("live")

            page.goto(f"{server.url}/episodes")
            sign_in()
            context.clear_cookies()
            import_records(lake, chat())
            page.get_by_role("link", name="signed out").click()
            sign_in()
            expect(page.locator("#list tbody tr")).to_have_count(1)
            page.get_by_role("button", name="Sign out").click()
            page.goto(f"{server.url}/runs")
            sign_in()
        expect(page.get_by_role("status")).to_contain_text("not updating")


def test_quarantined_content_takes_a_click(lake, page, server):
    play(lake)
    stream = lake.home.journal().new_stream("ep", None)
    stream.add(episode_events.EpisodeStarted(source="recorder", group_id="g"))
    stream.add(episode_events.ActionProposed(text="LEAK", calls=(call("look"),)))
    stream.add(episode_events.ObservationReturned(step=1, text="LEAK"))
    stream.record(
        episode_events.EpisodeEnded(status="truncated", stop_reason="boundary", contained=False, error="LEAK")
    )
    everything = quote("SELECT e::TEXT FROM (FROM events UNION ALL BY NAME FROM steps UNION ALL BY NAME FROM turns) e")
    queries = f"sql?q={everything}", "sql?q=FROM+episodes", "episodes?where=error+=+1"
    for path in ("episodes", f"episodes/{stream.id}", "groups?id=g", *queries):
        assert b"LEAK" not in server.ask(f"/{path}").body + server.ask(f"/api/{path}").body, path
    for path in (f"/episodes/{stream.id}?reveal=true", "/sql?q=SELECT+observation+FROM+steps&reveal=true"):
        page.goto(path)
        assert "LEAK" not in page.content()
        page.get_by_role("button", name="quarantined content").click()
        expect(page.locator("main")).to_contain_text("LEAK")


def texts_in(value, place=()):
    """Their places, but for those that join tables or are looked up."""
    joins = {"policy_version", "parent", "episode_id", "stage", "source", "arm", "assignment_id"}
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield from texts_in(value[key], (*place, key)) if key not in joins else ()
    elif isinstance(value, str):
        yield place


def with_script(payload):
    """After every text that its model lets hold one."""
    values = payload.model_dump(mode="json")
    for place in list(texts_in(values)):
        holder = values
        for key in place[:-1]:
            holder = holder[key]
        before, holder[place[-1]] = holder[place[-1]], holder[place[-1]] + SCRIPT
        try:
            type(payload).model_validate(values)
        except ValueError:
            holder[place[-1]] = before
    return type(payload).model_validate(values)


def test_script_planted_in_every_text_field_stays_inert(lake, page, tmp_path):
    with Home(tmp_path / "source") as source:
        open_bundle(
            (original := open_lake(source)).home,
            Path(__file__).parents[1] / "stored" / "bundle-format-1.zip",
            trust=True,
        )
        for digest in source.blobs.storage.sizes():
            lake.home.blobs.put(source.blobs.get(digest[3:-3]))
        journal, streams = lake.home.journal(), {}
        for event in map(Event.intact, original.query("FROM events ORDER BY position")):
            stream = streams.setdefault(event.stream_id, Stream(journal, event.stream_id, event.run_id, event.versions))
            stream.add(with_script(read_payload(event, source.blobs)))
        journal.commit()
    own = play(
        lake,
        [call("put", path=f"work/{SCRIPT}", text=SCRIPT), call(SCRIPT), call("look"), SOLVE, REPORT],
        Toy(SCRIPT.encode()),
    )
    theirs = json.loads(
        json.dumps(chat(answer=SCRIPT, listed=SCRIPT, task_id=SCRIPT, model=SCRIPT)).replace(
            '"bash"', json.dumps(SCRIPT)
        )
    )
    theirs["messages"] += [{"role": SCRIPT, "content": SCRIPT}, {"role": "assistant", "reasoning": SCRIPT}]
    import_records(lake, theirs, dataset=SCRIPT)
    about = control_events.EpisodeRef(episode_id=own.id, hash=own.last.hash)
    for payload in (
        control_events.OpinionGiven(
            episode=about, question="report", judge=SCRIPT, judge_version=SCRIPT, grade=3, text=SCRIPT
        ),
        control_events.IncidentOpened(incident_id=SCRIPT, episode_id=SCRIPT, environment=SCRIPT, reason=SCRIPT),
        report := control_events.WorkerReported(lane=SCRIPT, slots=1, playing=0, refusals={SCRIPT: SCRIPT}),
    ):
        lake.home.record_decision(payload)
    (heart := Heart(lake.home, "ctl-1")).send(heart.prepare(report))
    lake.refresh()
    runs = [run_id for (run_id,) in sql(lake, "SELECT run_id FROM runs")]
    write_report(lake, runs[0], Sources(lake))
    each_kind = "SELECT any_value(episode_id) FROM episodes GROUP BY source, rescored, withdrawn, run_id IS NULL"
    [(group, policy)] = sql(
        lake, "SELECT max(group_id), max(policy_version) FROM episodes JOIN samples USING (episode_id)"
    )
    paths = ["/runs", "/episodes", "/lineage", "/evaluations", "/releases", "/incidents", f"/runs/{runs[0]}/report"]
    paths += [
        f"/runs/{runs[0]}",
        f"/groups?id={quote(group)}",
        f"/policies/{policy}",
        "/compare?run=" + "&run=".join(runs),
    ]
    paths += [f"/episodes/{episode_id}" for (episode_id,) in sql(lake, each_kind)]
    paths += [f"/episodes?dataset={quote(SCRIPT)}&where={quote(SCRIPT)}", f"/sql?q={quote(SCRIPT)}"]
    paths += ["/sql?q=" + quote("""SELECT observation AS "<b class=planted>", tool AS episode_id FROM steps""")]
    for path in paths:
        page.goto(path)
        assert page.locator(".planted, main script").count() == 0, path
        text = page.locator("body").text_content()
        assert "<img src=x onerror=alert(1)" in text, path
        assert "\u202e" not in text, path
