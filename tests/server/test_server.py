import json
import re
import signal
import subprocess
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import quote

import jsonschema
import psutil
import pytest
from commands import spawn, tracelake, wait_for
from serving import Server, serving
from traces import chat, import_records, otlp

from tracelake.api.queries.console import EXAMPLES
from tracelake.ingest.lakes import open_lake
from tracelake.server import rendering
from tracelake.stream.control_events import IncidentOpened
from tracelake.stream.home import Home

TOKEN = "a-token-of-enough-length"
PAGES = "/runs", "/episodes", "/lineage", "/evaluations", "/releases", "/incidents"
STATIC = Path(rendering.__file__).with_name("static")
SPANS = {"body": json.dumps(otlp()).encode(), "Content_Type": "application/json"}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with Home(tmp_path_factory.mktemp("served") / "home") as opened:
        chats = (chat(answer=f"=cmd|{n}", score=n % 2, task_id=f"t{n:03}", model=f'm"\n{n}') for n in range(120))
        import_records(open_lake(opened), *chats)
        yield opened


@pytest.fixture(scope="module")
def server(home):
    with serving(home.path, "--query-seconds=2") as running:
        yield running


def test_without_a_token_only_this_machines_own_pages_may_ask(server):
    for path in ("/", "/api/runs", "/api/events/stream", "/static/live.js"):
        for headers in (
            {"Host": "rebound.example"},
            {"Host": "127.0.0.1.example"},
            {"Origin": "http://elsewhere.example"},
            {"Origin": "http://127.0.0.1:1"},
            {"Origin": "null"},
            {"Sec_Fetch_Site": "cross-site", "Sec_Fetch_Dest": "script"},
        ):
            assert server.ask(path, **headers).status == 403, (path, headers)
    assert server.ask("/v1/traces", **SPANS, Origin="http://elsewhere.example").status == 403
    reply = server.ask("/", Host="localhost:9", Sec_Fetch_Site="cross-site", Sec_Fetch_Dest="document")
    assert reply.status == 200 and "default-src 'none'; script-src 'self';" in reply.headers["Content-Security-Policy"]


def test_another_address_needs_a_token_which_then_guards_everything(lake):
    assert "needs a token" in tracelake(lake.home.path, "serve", "--host=0.0.0.0", exits=2).stderr
    assert "too short" in tracelake(lake.home.path, "serve", exits=2, TRACELAKE_TOKEN="short").stderr
    with serving(lake.home.path, TRACELAKE_TOKEN=TOKEN) as server:
        for headers in ({}, {"Authorization": "Bearer wrong é"}, {"Cookie": f"tracelake={TOKEN}"}):
            paths = "/api/runs", "/api/events/stream", "/openapi.json", "/sql", "/static/../api/runs"
            assert {server.ask(path, **headers).status for path in paths} <= {401, 404}
            assert server.ask("/v1/traces", **SPANS, **headers).status == 401
        assert server.ask("/runs", Accept="text/html").headers["Location"] == "/login?then=%2Fruns"
        for then, goes_to in {"/runs": "/runs", "//elsewhere.example": "/", "/%5Celsewhere.example": "/"}.items():
            assert server.ask(f"/login?then={then}", f"token={TOKEN}".encode()).headers["Location"] == goes_to
        assert server.ask("/login", b"token=wrong").status == 401
        cookie = server.ask("/login", f"token={TOKEN}".encode()).headers["Set-Cookie"]
        assert "HttpOnly" in cookie and "SameSite" in cookie and TOKEN not in cookie
        for path in PAGES:
            page = server.ask(path, Cookie=cookie.partition(";")[0]).body.decode()
            assert 'class="card empty"' in page and ("tracelake " in page or "nothing to do" in page)
            commands = "\n".join(re.findall(r'"command">([^<]*)', page)).splitlines()
            assert all(" --home " in each for each in commands)
        assert server.ask("/v1/traces", **SPANS, Authorization=f"Bearer {TOKEN}", Host="traces.example").status == 200


def test_episodes_are_filtered_and_paged_without_overlap(server):
    pages = [server.json(f"/api/episodes?result=success&size=25&page={page}") for page in (1, 2, 3, 4)]
    assert [len(each["episodes"]) for each in pages] == [25, 25, 10, 0]
    assert len({row["episode_id"] for each in pages for row in each["episodes"]}) == pages[0]["total"] == 60
    assert server.json("/api/episodes?where=" + quote("task_id < 't010'") + "&source=import")["total"] == 10
    assert server.json("/api/episodes?dataset=" + quote("' OR true --"))["total"] == 0
    for path in ("episodes?page=0", "episodes?result=x", "episodes?where=" + quote("true); SELECT (1"), "sql"):
        assert server.ask(f"/api/{path}").status == 400
    for path in ("/episodes/x", "/runs/x", "/policies/x", "/groups?id=x", "/runs/../report", "/runs/%00/report", "/x"):
        assert server.ask(path, Accept="text/html").status == 404, path


def test_an_address_that_is_not_quite_right_leads_on_or_says_why(server):
    [first] = server.json("/api/episodes?size=1")["episodes"]
    for path in (f"/episodes/{first['episode_id']}", f"/api/episodes/{first['episode_id']}"):
        assert server.ask(path[:-2] + "?reveal=no").headers["Location"] == path + "?reveal=no"
    several = server.ask("/episodes/ep-", Accept="text/html")
    assert several.status == 404 and several.body.count(b'href="/episodes/ep-') == 10
    assert server.ask("/episodes?source=import&page=9").headers["Location"] == "/episodes?source=import&page=3"
    assert server.ask(f"/episodes/{first['episode_id']}?page=2").headers["Location"].endswith("?page=1")
    for path in PAGES:
        page, answer = server.ask(f"{path}?rnu=x"), server.ask(f"/api{path}?rnu=x")
        assert (page.status, answer.status) == (200, 400) and b"Ignored rnu: " in page.body and b"rnu" in answer.body


def test_sql_reads_only_the_tables_and_only_for_so_long(server, home):
    for query in EXAMPLES.values():
        assert isinstance(server.json(f"/api/sql?q={quote(query)}"), list)
    for query, cause in {
        f"FROM read_text('{home.path}/key.pem')": "Permission",
        f"FROM glob('{home.path}/*')": "Permission",
        f"COPY (SELECT 1) TO '{home.path}/out'": "only reads",
        "SELECT sum(hash(a.range * b.range)) FROM range(1000000) a, range(1000000) b": "time limit",
    }.items():
        reply = server.ask(f"/api/sql?q={quote(query)}")
        assert (reply.status, cause in reply.body.decode()) == (400, True), reply.body
    assert b"time limit" in server.ask("/api/sql.csv?q=" + quote("FROM range(100000000000)")).body
    endless = quote("(SELECT sum(hash(range)) FROM range(1e15::BIGINT)) > 0")
    assert b"time limit" in server.ask(f"/episodes?where={endless}", accept="text/html").body
    csv = server.ask("/api/sql.csv?q=" + quote("SELECT text FROM turns WHERE text <> '' ORDER BY 1")).body.decode()
    assert csv.splitlines()[:2] == ["text", "'=cmd|0"] and len(csv.splitlines()) == 121


def test_the_openapi_description_covers_routes_that_answer(server):
    paths = server.json("/openapi.json")["paths"]
    assert {"/api/events/stream", "/v1/traces"} <= paths.keys()
    for path, methods in paths.items():
        [operation] = methods.values()
        assert operation["description"]
        if (
            "get" in methods
            and "stream" not in path
            and not any(each["required"] for each in operation.get("parameters", ()))
        ):
            jsonschema.validate(
                server.json(path), operation["responses"]["200"]["content"]["application/json"]["schema"]
            )
    for path in (*PAGES, "/sql"):
        assert not re.search(r'(src|href|action)="(https?:)?//', server.ask(path).body.decode())


def test_search_and_annotations_keep_a_quarantined_episode_hidden(server, home):
    [found] = server.json("/api/search?q=" + quote("=CMD|119"))["episodes"]
    episode_id, theirs = found["episode_id"], f"episode_id = '{found['episode_id']}'"
    assert server.json("/api/search?q=cmd&limit=119")["more"] and server.json("/api/episodes?text=d|119")["total"] == 1
    label = {"episodes": [episode_id], "name": "tone", "value": "<b>rude</b>"}
    for bad in (b"{", json.dumps(label | {"value": [1]}), json.dumps(label | {"where": "nonsense"})):
        assert server.ask("/api/annotations", bad).status == 400
    assert server.ask("/api/annotations", json.dumps(label)).body == b'{"annotations": 1}'
    assert b"&lt;b&gt;rude" in server.ask(f"/episodes/{episode_id}").body
    home.record_decision(IncidentOpened(incident_id="i", episode_id=episode_id, environment="e", reason="r"))
    rows = f"""SELECT text FROM messages WHERE {theirs} UNION ALL SELECT text FROM annotations
               UNION ALL SELECT payload FROM events WHERE payload LIKE '%rude%'"""
    assert [len(server.json(f"/api/sql?reveal={each}&q={quote(rows)}")) for each in (False, True)] == [0, 8]
    assert server.json("/api/search?q=d|119")["episodes"] == []
    with server.listen("start=beginning&type=annotation.given") as events:
        assert next(events)[1]["concealed"]


def test_a_real_prometheus_scrapes_it_and_runs_every_rule_and_panel(server, tmp_path):
    text = server.ask("/metrics").body
    subprocess.run(["promtool", "check", "metrics"], input=text, check=True)
    job = {"job_name": "tracelake", "static_configs": [{"targets": [target := server.url.removeprefix("http://")]}]}
    config = {"global": {"scrape_interval": "2s"}, "scrape_configs": [job], "rule_files": [str(STATIC / "alerts.yml")]}
    (tmp_path / "config.yml").write_text(json.dumps(config))
    options = "--config.file=config.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"
    with subprocess.Popen(["prometheus", *options], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            ports = (re.search(r'"Listening on".* address=(\S+)', line) for line in process.stderr)
            prometheus = Server(f"http://{next(filter(None, ports))[1]}", process)

            def values(query):
                found = prometheus.json(f"/api/v1/query?query={quote(query)}")["data"]["result"]
                return [float(each["value"][1]) for each in found]

            wait_for(lambda: prometheus.ask("/-/ready").status == 200 and values("tracelake_events"), 60)
            assert values('tracelake_episode_results{result="success"}') == [60]
            assert values("count(tracelake_turns)") == [51] and values("sum(tracelake_turns)") == [240]
            for panel in server.json("/static/grafana.json")["panels"]:
                values(panel["targets"][0]["expr"].replace("$instance", target).replace("$window", "15m"))
        finally:
            process.terminate()
    used = set(
        re.findall(r"tracelake_\w+", (STATIC / "alerts.yml").read_text() + (STATIC / "grafana.json").read_text())
    )
    assert used <= set(re.findall(r"# TYPE (\w+)", text.decode()))


def test_a_server_that_is_stopped_ends_its_queries(tmp_path):
    with (
        serving(tmp_path, "--query-seconds=3600") as server,
        closing(HTTPConnection(server.url.removeprefix("http://"), timeout=30)) as connection,
    ):
        connection.request("GET", "/api/sql?q=" + quote("SELECT sum(hash(range)) FROM range(1e15::BIGINT)"))
        # By the time that this is answered, the server has read the earlier request.
        server.json("/api/status")
        server.process.terminate()
        reply = connection.getresponse()
        assert (reply.status, json.load(reply)) == (503, {"error": "the server is stopping"})


def test_the_materializer_outlasts_a_signal_to_the_server_s_group(tmp_path):
    with serving(tmp_path, by=spawn) as server:
        children = psutil.Process(server.pid).children
        # As early as can be, while it is still importing.
        [child] = wait_for(lambda: [each for each in children() if "spawn_main" in str(each.cmdline())])
        child.terminate()
        wait_for(lambda: any(tmp_path.rglob("_delta_log")))
        server.json("/api/status")
        assert child.status() != psutil.STATUS_ZOMBIE
    assert not child.is_running()


def test_a_server_can_be_stopped_as_soon_as_it_gives_its_address(tmp_path):
    with spawn(tmp_path, "serve", "--port=0", "--json") as process:
        process.stdout.readline()
        process.terminate()
        assert (process.communicate(timeout=30)[1], process.returncode) == ("", 0)


def test_a_second_ctrl_c_ends_a_server_that_waits_for_a_request(tmp_path):
    with serving(tmp_path, by=spawn) as server, closing(HTTPConnection(server.url[len("http://") :])) as connection:
        connection.request("POST", "/v1/traces", headers={"Content-Type": "application/json", "Content-Length": "9"})
        server.json("/api/status")
        wait_for(lambda: server.process.send_signal(signal.SIGINT) or server.process.poll() is not None)
        assert server.process.returncode == -signal.SIGINT


def test_the_alerts_fire_when_they_should(tmp_path):
    series = {
        'tracelake_incidents{status="open"}': "0x9 1x20",
        'tracelake_tool_calls{environment="a",decision="allow"}': "500+4x30",
        'tracelake_tool_calls{environment="a",decision="deny"}': "90x15 91+2x15",
        'tracelake_episodes{environment="a",status="failed"}': "0x15 1+1x15",
        'tracelake_cost_dollars{model="m"}': "100x15 200x15",
        'tracelake_run_updated_timestamp_seconds{run="r"}': "-3000x30",
        'tracelake_run_running{run="r"}': "1x30",
        'tracelake_run_lost{run="r"}': "0x9 1x20",
    }
    firing = "IncidentOpen", "CallsDenied", "EpisodesFailing", "CostHigh", "RunStalled", "RunLost"
    checks = [
        {
            "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
            "eval_time": time,
            "exp_samples": [{"labels": f'{{alertname="Tracelake{name}"}}', "value": 1} for name in names],
        }
        for time, names in (("9m", ()), ("25m", firing))
    ]
    given = [{"series": name, "values": values} for name, values in series.items()]
    tests = [{"interval": "1m", "input_series": given, "promql_expr_test": checks}]
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(STATIC / "alerts.yml")], "tests": tests}))
    subprocess.run(["promtool", "test", "rules", tmp_path / "test.yml"], check=True)
