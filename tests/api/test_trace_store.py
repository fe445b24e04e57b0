"""Messages, search, annotations and costs, on one home."""

from datetime import UTC, datetime

import pytest
from genai_prices import Usage, calc_price
from genai_prices.data import providers
from traces import ANSWER, ASKED, FAILED, LISTED, chat, import_records, inspect_log, inspect_sample

from tracelake.api.client import Client
from tracelake.core.errors import BadInput
from tracelake.ingest.lakes import open_lake
from tracelake.lakehouse.materializer.list_prices import list_cost
from tracelake.stream.episode_events import ActionProposed, EpisodeEnded, EpisodeStarted, ObservationReturned, ToolCall

TOKENS = {"prompt_tokens": 1000, "cached_tokens": 400, "completion_tokens": 100}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with Client(tmp_path_factory.mktemp("store") / "home") as opened:
        prompted = chat(task_id="chat", score=1)
        prompted["messages"].insert(0, {"role": "system", "content": "Never scan 100%_of (production)."})
        prompted["messages"].append({"role": "user", "content": "Thanks."})
        import_records(open_lake(opened.home), prompted, inspect_log(inspect_sample(1, "C"), inspect_sample(2, "I")))
        stream = opened.home.journal().new_stream("ep", None)
        write = ToolCall(tool="write", arguments=r'{"text": "Z\u00fcrich \"Nord\""}')
        for payload in (
            EpisodeStarted(source="recorder", task_id="priced", model="gpt-4o-2024-08-06"),
            ActionProposed(reasoning="Hm.", text="Writing.", calls=(write,), agent="scribe", cost=0.5, **TOKENS),
            ObservationReturned(step=1, text="written"),
            ActionProposed(**TOKENS),
            ActionProposed(model="my-own", **TOKENS),
            ActionProposed(),
            EpisodeEnded(status="completed", stop_reason="ended"),
        ):
            stream.record(payload)
        yield opened


def rows(home, query):
    return [tuple(row.values()) for row in home.sql(query).to_pylist()]


def test_messages_hold_all_that_was_said_in_order(home):
    query = """SELECT task_id, position, role, m.agent, text FROM messages m JOIN episodes USING (episode_id)
               WHERE task_id IN ('chat', 'priced') ORDER BY 1, 2"""
    assert [row[1:] for row in rows(home, query)] == [
        (1, "system", None, "Never scan 100%_of (production)."),
        (2, "user", None, ASKED),
        (3, "call", None, 'bash {"command": "ls"}'),
        (4, "call", None, 'bash {"command": "cat x"}'),
        (5, "tool", None, FAILED),
        (6, "tool", None, LISTED),
        (7, "assistant", None, ANSWER),
        (8, "user", None, "Thanks."),
        (1, "reasoning", "scribe", "Hm."),
        (2, "assistant", "scribe", "Writing."),
        (3, "call", "scribe", r'write {"text": "Z\u00fcrich \"Nord\""}'),
        (4, "tool", "scribe", "written"),
    ]


def test_search_takes_its_text_literally_in_any_case_and_inside_json(home):
    [found] = home.search("100%_OF (PROD")
    assert (found["role"], found["excerpt"]) == ("system", "Never scan 100%_of (production).")
    assert [len(home.search(each)) for each in ("1.0%", "22. É", 'ZÜRICH "nord"', "'\0\ud800")] == [0, 3, 1, 0]
    assert [each["matches"] for each in home.search("port", where="task_id = 'chat'")] == [2]


def test_annotations_are_masked_replaced_taken_back_and_change_no_score(home):
    before = rows(home, "FROM episodes ORDER BY episode_id")
    secret = "DB_PASSWORD=made-up-value-1"
    assert home.annotate(where="true", name="reward", value=0) == 4
    home.annotate(where="task_id = 'chat'", name="reward", value="poor", comment=secret)
    home.annotate(where="task_id <> 'chat'", name="reward", value=None)
    assert rows(home, "SELECT value, text, kind FROM annotations WHERE name = 'reward'") == [(None, "poor", "user")]
    assert len(home.search("port", where="episode_id IN (SELECT episode_id FROM annotations WHERE text = 'poor')")) == 1
    assert rows(home, "FROM events WHERE payload LIKE '%made-up-value%'") == []
    assert rows(home, "FROM episodes ORDER BY episode_id") == before
    assert rows(home, "SELECT value, kind FROM annotations WHERE name = 'match' ORDER BY 1") == [
        (0, "source"),
        (1, "source"),
    ]


def test_a_file_of_annotations_is_taken_whole_or_not_at_all(home, tmp_path):
    [(one,), (other,)] = rows(home, "SELECT episode_id FROM episodes LIMIT 2")
    file = tmp_path / "labels.csv"
    for content, cause in {
        f"episode,value\n{one},1": "line 1: the first row",
        f"episode_id;value\n{one};0,5": "line 2: value: '0,5' is not a plain number",
        f'episode_id,value\n{one},1\n{other},"0,5"': "line 3: value: '0,5' is not a plain number",
        f"episode_id,value\n{one},1\n{other},0,5": "line 3: its cells",
        f"episode_id,value\n{one},1\n{one},2": "line 3: an earlier row",
        f"episode_id,value\n{one},1\nnone,2": "no ended episode",
    }.items():
        file.write_text(content)
        with pytest.raises(BadInput, match=cause):
            home.annotate_from(file, name="refused")
    file.write_bytes(f"\ufeffepisode_id,value\r\n\r\n{one}, TRUE\r\n{other},2.5\r\n,\r\n".encode())
    assert home.annotate_from(file, name="read") == 2
    query = "SELECT name, value, text FROM annotations WHERE name IN ('read', 'refused') ORDER BY 2"
    assert rows(home, query) == [("read", 1, "true"), ("read", 2.5, None)]


def test_a_cost_is_the_sources_else_ones_own_else_the_lists_else_unknown(home):
    query = """SELECT round(cost, 9), cost_basis FROM turns JOIN episodes USING (episode_id)
               WHERE task_id = 'priced' ORDER BY turn"""
    assert rows(home, query) == [(0.5, "source"), (0.003, "list"), (None, None), (None, None)]
    columns = home.sql("FROM turns LIMIT 0").schema
    assert home.set_price("my-own", input=1, output=10) == 1
    assert home.set_price("gpt-4o-2024-08-06", input=2, output=0, cached=1) == 1
    assert rows(home, query) == [(0.5, "source"), (0.0016, "own"), (0.002, "own"), (None, None)]
    assert home.sql("FROM turns LIMIT 0").schema == columns


def test_list_costs_equal_the_price_librarys_own():
    time, compared = datetime(2026, 6, 1, tzinfo=UTC), 0
    for provider in (each for each in providers if each.id in ("openai", "anthropic", "google", "deepseek")):
        for model, prompt in ((model, prompt) for model in provider.models for prompt in (1000, 300_000)):
            action = ActionProposed(prompt_tokens=prompt, cached_tokens=400, completion_tokens=100)
            if (ours := list_cost(f"{provider.id}/{model.id}", action, time)) is not None:
                usage = Usage(input_tokens=prompt, cache_read_tokens=400, output_tokens=100)
                theirs = calc_price(usage, model.id, provider_id=provider.id, genai_request_timestamp=time)
                assert ours == pytest.approx(float(theirs.total_price)), model.id
                compared += 1
    assert compared > 100 and list_cost("my-server/gpt-4o", action, time) is None
