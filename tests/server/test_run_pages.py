"""The pages of runs, lineage and releases say what the commands say. One toy run goes through every state."""

import html
import json
import re
import shutil

import pytest
from commands import wait_for
from playing import sql
from playwright.sync_api import expect, sync_playwright
from running import run
from serving import serving

import tracelake
from tracelake.api.queries.releases import Releases
from tracelake.replay.corrections.rescoring import plan_rescoring, record_rescoring
from tracelake.replay.corrections.withdrawal import plan_withdrawal, record_withdrawal, resume_commands
from tracelake.replay.sources import Sources
from tracelake.server.rendering import _templates
from tracelake.stream import control_events as control

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.mark.usefixtures("no_quality_suites")
def test_pages_follow_a_run_from_its_verdict_to_a_void_release(lake):
    settings = "stages=sft,rl,evaluation", "rl.updates=3", "rl.temperature=1.5", "evaluation.tasks=16"
    run(lake, *settings, "checkpoints.keep=1")
    with serving(lake.home.path) as server, tracelake.open(lake.home.path) as home:
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
            page = browser.new_page(base_url=server.url, viewport={"width": 390, "height": 800})
            has_the_report_s_figures_and_values_under_the_pointer(lake, page)
            follows_release_check(lake, server, home)
            names_the_clean_checkpoint_that_withdraw_names(lake, server)
            fits_a_phone(page)
            asks_again_while_a_check_is_pending(page)
            browser.close()
        keeps_the_cause_of_a_void_release(lake, server, home)
        (lake.home.run_folder("toy") / "report.json").unlink()
        assert "Opening the report runs the checks" in text(server, "/runs/toy")
        assert "Withdrawn episodes have tainted RL." in text(server, "/runs/toy/report")


def text(server, path):
    reply = server.ask(path, accept="text/html")
    assert reply.status == 200, reply.body
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", reply.body.decode())).split())


def release(server, status):
    [found] = wait_for(lambda: [each for each in server.json("/api/releases") if each["is_checked"]])
    assert found["status"] == status
    on_the_run_s_page = text(server, "/runs/toy")
    assert re.findall(r"(\w+) Release of step 5", on_the_run_s_page) == [status]
    assert all(each in on_the_run_s_page for each in (*found["objections"], *found["causes"]))
    return found, text(server, "/releases")


def has_the_report_s_figures_and_values_under_the_pointer(lake, page):
    report = json.loads((lake.home.run_folder("toy") / "report.json").read_text())
    [paired] = [each for each in report["claim"]["comparisons"] if each["measure"] == "success"]
    played = "FROM episodes JOIN policies ON policy_version = versions.policy WHERE split = 'train'"
    success = dict(sql(lake, f"SELECT step, avg(success::INT) {played} GROUP BY step"))
    page.goto("/runs/toy?by=environment")
    figures = "{:+.1f} ({:+.1f} to {:+.1f})".format(*(100 * paired[each] for each in ("difference", "low", "high")))
    expect(page.locator("[data-measure=success]")).to_contain_text(figures.replace("-", "\u2212"))
    expect(page.locator("#checks")).to_contain_text("passed Reward hacking")
    assert page.locator("html").evaluate("root => root.scrollWidth") == 390
    page.locator("#chart-success > svg").hover(position={"x": 2, "y": 50})
    expect(page.locator(".chart-tip")).to_have_text(f"step 2{success[2]:.1%}")
    page.locator("#chart-success > svg").press("ArrowRight")
    expect(page.locator(".chart-tip")).to_contain_text(f"step 3{success[3]:.1%}")


def fits_a_phone(page):
    cut_off = "all => all.filter(each => each.getBoundingClientRect().right > 370).map(each => each.textContent)"
    for path in ("/runs", "/runs/toy", "/evaluations", "/lineage", "/releases", "/compare?run=toy"):
        page.goto(path)
        answers = page.locator(":is(#runs, #verdict, #list, #evaluations, .limits) td, .node")
        assert answers.count() and answers.evaluate_all(cut_off) == [], path
    assert page.locator("#evaluations").bounding_box()["y"] < page.locator(".charts").first.bounding_box()["y"]


def asks_again_while_a_check_is_pending(page):
    # The page and its first drawings are pending. The idle poll would come too late for the timeout.
    pending = '<script src="/static/live.js"></script><i id="theme"></i><i id="live"></i>'
    pending += '<main data-live="type=release.decided"><p data-pending></p></main>'
    page.route("**/releases", lambda route: route.fulfill(body=pending, content_type="text/html"), times=3)
    page.goto("/releases")
    expect(page.locator(".reasons")).to_contain_text("leaked", timeout=9000)


def keeps_the_cause_of_a_void_release(lake, server, home):
    assert not (refusal := home.release("toy")).released
    assert "refused Release of step 5 Figures and limits It may not ship." in (page := text(server, "/runs/toy"))
    assert page.count("Release of step") == 1 and refusal.reasons[0] in page
    page = text(server, "/releases")
    assert re.search("made that void. A later decision [^:]*: spoiled", page)


def follows_release_check(lake, server, home):
    evidence = home.release("toy", min_tasks=16, max_text_loss_increase=0.5).decision.episode_ids
    _, page = release(server, "released")
    assert "Test tasks 16 ≥ 16 met lifted" in page and "Violations 0.0% ≤ 1.0% met Rise" in page
    assert "2 limits lifted" in page and "32 test episodes, from toy" in page

    record_rescoring(lake, plan_rescoring(lake, f"episode_id = '{evidence[0]}'", Sources(lake), 0.7), "new weights")
    assert sql(lake, "SELECT status FROM releases") == [("rescored",)]
    lake.home.record_decision(control.IncidentOpened(incident_id="i", episode_id="e", environment="x", reason="r"))
    (found, page), checked = release(server, "held"), home.check_release("toy")
    assert found["objections"] == checked.reasons == ["incident: i in x is open"]
    with lake.snapshot() as snapshot, (unchecked := Releases(lake))._checking:
        assert unchecked.of(snapshot, patience=0)[0]["objections"] == checked.reasons
    cause = "A re-score applied a new verifier or reward to 1 episode of its evidence: new weights"
    assert found["causes"] == checked.causes == [cause]
    assert found["next_steps"] == checked.next_steps == ["tracelake incident close i --reason TEXT"]
    assert all(each in page for each in (*checked.reasons, *checked.causes, *checked.lifted, "TEXT --home "))
    lake.home.record_decision(control.IncidentClosed(incident_id="i", reason="mended"))
    lake.home.record_decision(control.EpisodesWithdrawn(episode_ids=evidence, reason="leaked"))


def names_the_clean_checkpoint_that_withdraw_names(lake, server):
    plan = plan_withdrawal(lake, "episode_id IN (SELECT episode_id FROM samples WHERE step = 5 AND origin = 'fresh')")
    record_withdrawal(lake.home, plan, "spoiled")
    [point] = plan.resume_from
    assert (point["clean"]["step"], point["later_but_removed"]["step"]) == (2, 4)
    with lake.snapshot() as snapshot, (unchecked := Releases(lake))._checking:
        [at_once] = unchecked.of(snapshot, patience=0)
    found, page = release(server, "void")
    assert not at_once["is_checked"] and all(at_once[each] == found[each] for each in ("causes", "next_steps"))
    cards = _templates(lake.home.path).get_template("release.html.jinja").module.release_cards
    assert "data-pending>It is being checked" in cards([at_once | {"measures": {}}]) and "being checked" not in page
    assert found["next_steps"] == ["tracelake resume toy --from-step 2"]
    assert "that it learned from: spoiled" in page and "32 episodes of its evidence: leaked" in page
    for path in ("/lineage", f"/policies/{plan.tainted[-1]['policy_version']}", "/runs/toy"):
        page = text(server, path)
        assert all(f"{each} --home " in page for each in resume_commands(point)), path
        assert path == "/runs/toy" or "Step 4, rl; its files were removed" in page
    assert "These figures rest on 32 withdrawn episodes." in page
    assert "completed tainted 16 withdrawn" in text(server, "/runs")
    marks = re.findall(r"toy:(\d) \w+ (tainted )?all withdrawn", text(server, "/evaluations"))
    assert {*re.findall(r"arm (\w+) · toy ·", text(server, "/episodes?split=test"))} == {"sft", "rl"}
    assert marks == [("5", "tainted "), ("2", "")]
    assert server.ask("/policies?run=toy&step=2").headers["location"].endswith(point["clean"]["policy_version"])
