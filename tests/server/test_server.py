import json
import re
from urllib.parse import quote

import jsonschema
import pytest
from commands import tracelake
from serving import serving
from traces import chat, import_records, otlp

from tracelake.api.queries.console import EXAMPLES
from tracelake.ingest.lakes import open_lake
from tracelake.stream.home import Home

TOKEN = "a-token-of-enough-length"
PAGES = "/runs", "/episodes", "/lineage", "/evaluations", "/releases", "/incidents"
SPANS = {"body": json.dumps(otlp()).encode(), "Content_Type": "application/json"}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with Home(tmp_path_factory.mktemp("served") / "home") as opened:
        import_records(
            open_lake(opened), *(chat(answer=f"=cmd|{n}", score=n % 2, task_id=f"t{n:03}") for n in range(120))
        )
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
