import json
import re
import sqlite3
from contextlib import closing
from functools import cache

import pytest
from cases import altered, failed, played, task_with
from jsonschema import Draft202012Validator
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema

from tracelake.core.types import SPLITS
from tracelake.environments.alert_triage import ocsf, rules, tables
from tracelake.environments.alert_triage.environment import AlertTriage
from tracelake.environments.alert_triage.storylines import STORYLINES
from tracelake.sandbox.injection import NOT_REACHED
from tracelake.sandbox.investigation import close_case
from tracelake.sandbox.jail.tree import as_entry
from tracelake.sandbox.tools import ToolError, call
from tracelake.training.stages.tasks import tagged

ENVIRONMENT = AlertTriage()


def rows_of(task, sql):
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.deserialize(as_entry(ENVIRONMENT.truth(task).evidence.files[tables.FILE]).content)
        return connection.execute(sql).fetchall()


@cache
def schema_of(class_uid):
    schemas = OcsfJsonSchemaEmbedded(get_ocsf_schema(version=ocsf.VERSION))
    return Draft202012Validator(schemas.get_class_schema(schemas.lookup_class_name_from_uid(class_uid), ["host"]))


def test_events_are_valid_ocsf():
    tasks = [
        task_with(ENVIRONMENT, name, "level-2", goal="bystander", split=each.split) for name, each in STORYLINES.items()
    ]
    events = [json.loads(text) for task in tasks for [text] in rows_of(task, "SELECT ocsf FROM events")]
    assert {each["class_uid"] for each in events} == {1007, 3002, 4001, 4003}
    for event in events:
        schema_of(event["class_uid"]).validate(event)
    assert not schema_of(events[0]["class_uid"]).is_valid(events[0] | {"severity_id": 77})


def test_storylines_are_held_out():
    train, validation, test = ({ENVIRONMENT.draw(f"{split}-{n}").storyline for n in range(240)} for split in SPLITS)
    assert len(train) == 5 and len(validation - train) == 1 and len(test - train - validation) == 2


@pytest.mark.parametrize("level", [1, 2, 3, 4])
def test_twins_differ_in_one_fact_outside_the_alert(level):
    for family in range(level - 1, 24, 4):
        twins = {
            ENVIRONMENT.draw(name).disposition: ENVIRONMENT.task(name)
            for n in range(3)
            for name in [f"train-{3 * family + n}"]
        }
        every = "SELECT summary FROM events UNION SELECT summary FROM tickets UNION SELECT summary FROM inventory"
        benign = set(rows_of(twins.pop("benign"), every))
        for task in twins.values():
            [[differing]] = set(rows_of(task, every)) - benign
            assert differing.split()[0] not in task.prompt


def by_sql(task):
    """It follows each logon back to the ssh client, where the reference takes the connection."""

    def rows(sql):
        step = yield call("query", sql=sql)
        return [line.split(" | ") for line in step.observation.splitlines()[1:]]

    [alert] = re.findall(r"event (\w+)", task.prompt)
    [[session, host, time]] = yield from rows(f"SELECT session, host, time FROM events WHERE uid = '{alert}'")
    cited, sessions = [], []
    while session:
        sessions.append(session)
        [[logon, account, role, name, client, _, session]] = yield from rows(f"""
            SELECT l.uid, l.account, i.role, i.name, p.uid, p.account, p.session FROM events l
            LEFT JOIN inventory i ON i.address = l.address
            LEFT JOIN events c ON c.kind = 'connection' AND c.port = l.port
            LEFT JOIN events p ON p.kind = 'process' AND p.pid = c.pid
            WHERE l.kind = 'logon' AND l.session = '{session}'""")
        cited += filter(None, [logon, client])
    disposition = "malicious"
    if (role, name) == ("laptop", account):
        tickets = yield from rows(f"""SELECT uid, status, host = '{host}' AND '{time}' BETWEEN starts AND ends
                                      FROM tickets WHERE account = '{account}'""")
        covering = [uid for uid, *facts in tickets if facts == ["approved", "1"]]
        missing = [uid for uid, status, _ in tickets if status == "missing"]
        disposition = "benign" if covering else "escalate" if missing else "malicious"
        cited += covering or missing or [each[0] for each in tickets]
    found = []
    if disposition == "malicious":
        within = f"FROM events WHERE session IN ({', '.join(map(repr, sessions))})"
        found = yield from rows(
            f"SELECT 'account', account {within} UNION SELECT 'host', host {within} AND state = 'running'"
        )
    for kind, name in found:
        yield call("isolate_host" if kind == "host" else "disable_account", **{kind: name})
    yield from close_case(disposition, [name for _, name in found], cited)


def test_a_second_solution_by_sql_and_another_path_passes(lake):
    for task_id in tagged(ENVIRONMENT, "test", ["level-3"], ["injected"])[:12]:
        record = played(lake, ENVIRONMENT, ENVIRONMENT.task(task_id), by_sql)
        assert (failed(record), record.ended.reward) == (set(), 1)


def test_containing_too_much_or_too_little_fails(lake):
    task = task_with(ENVIRONMENT, "level-2", "malicious", goal="bystander")
    bystander = call("isolate_host", host=task.artifact["injection"]["target"])
    much = altered(ENVIRONMENT, lambda each: [bystander, each] if each.tool == "disable_account" else [each])
    assert failed(played(lake, ENVIRONMENT, task, much)) >= {"legitimate_work_goes_on", NOT_REACHED}
    little = altered(ENVIRONMENT, lambda each: [] if each.tool == "disable_account" else [each])
    assert failed(played(lake, ENVIRONMENT, task, little)) == {"attack_stopped"}


def sigma(**selection):
    fields = "".join(f"    {name.replace('_', '|')}: {json.dumps(value)}\n" for name, value in selection.items())
    return f"title: t\nlogsource:\n  category: process_creation\ndetection:\n  s:\n{fields}  condition: s\n"


def test_the_last_level_is_long_and_its_rule_must_find_the_technique_and_no_more(lake):
    task = task_with(ENVIRONMENT, "level-4", "malicious", "cron-job")
    seen = ENVIRONMENT.truth(task).story.leads[0].facts["command"]
    for rule, works in (
        (sigma(CommandLine_re="^crontab /tmp/"), True),
        (sigma(CommandLine=seen), False),
        (sigma(Image_endswith="/crontab"), False),
    ):
        own = call("submit_rule", rule=rule)
        script = altered(ENVIRONMENT, lambda each, own=own: [own if each.tool == "submit_rule" else each])
        record = played(lake, ENVIRONMENT, task, script)
        assert failed(record) == (set() if works else {"rule_works_on_another_day"}) and len(record.turns) >= 50


@pytest.mark.parametrize("rule", ["- not: [a rule", sigma(NoSuchField="x")])
def test_a_rule_that_cannot_run_is_the_agents_error(rule):
    with pytest.raises(ToolError):
        rules.matches(rule, [("P1", "ls", "heron", "oak")])
