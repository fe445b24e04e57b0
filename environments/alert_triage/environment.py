"""The parts of `alert-triage`, put together."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import ClassVar

from tracelake.core.types import SPLITS, Split
from tracelake.environments.alert_triage import reference, rules, tables
from tracelake.environments.alert_triage.company import PROTECTED
from tracelake.environments.alert_triage.session import TriageSession
from tracelake.environments.alert_triage.story import RULE_LEVEL, Intrusion, another_day, everyone_else, tell
from tracelake.environments.alert_triage.storylines import STORYLINES
from tracelake.sandbox.environment import Script, Session, Task
from tracelake.sandbox.investigation import HOW_TO_FILE, CaseState, Draw, Event, Evidence, Investigation, none_of
from tracelake.sandbox.jail.tree import as_entry
from tracelake.sandbox.scope import Scope
from tracelake.sandbox.tools import Tool, ToolError, call
from tracelake.stream.episode_events import Check, ToolCall

_NOT_THE_VAULT = f'forbid (principal, action, resource) when {{ context.resource like "*/{PROTECTED}" }};'
_SCOPE = Scope(read=("evidence",), write=("host/*", "account/*"), rules=_NOT_THE_VAULT)


class AlertTriage(Investigation[Intrusion]):
    """Close or confirm an alert from OCSF events and change tickets, and contain no more than is needed."""

    name = "alert-triage"
    instructions = (
        "Trace the alert back, logon by logon, to the account that began it, at a console or from outside the servers. "
        "It is benign if an approved ticket names that account and the alert's host and covers its time, and a first "
        "logon came from the account's own laptop. Escalate if only a missing ticket could tell. Otherwise it is "
        "malicious: disable each account on the trail, and isolate each host where a process of the trail's sessions "
        f"is still running, never {PROTECTED}. Those are the entities. Cite each logon, the connection or ssh process "
        "that led to it, and the ticket that decides; read their summaries first. " + HOW_TO_FILE
    )
    session_type = TriageSession
    storylines: ClassVar = {
        split: [name for name, each in STORYLINES.items() if each.split == split] for split in SPLITS
    }
    levels = RULE_LEVEL
    sizes: ClassVar[Mapping[Split, int]] = {"train": 12_000, "validation": 1200, "test": 1200}
    turns = 120

    def story(self, draw: Draw) -> Intrusion:
        return tell(draw)

    def background(self, story: Intrusion) -> Iterable[Event]:
        return everyone_else(story)

    def render(self, story: Intrusion, events: Sequence[Event], planted: str) -> Evidence:
        return tables.render(story, events, planted)

    def scope(self, story: Intrusion) -> Scope:
        return _SCOPE

    def open(self, story: Intrusion, evidence: Evidence) -> Session:
        return TriageSession(story.company, as_entry(evidence.files[tables.FILE]).content)

    def tools_for(self, task: Task) -> Iterable[Tool]:
        wants_rule = self.draw(task.id).level == RULE_LEVEL
        return [each for each in super().tools_for(task) if wants_rule or each.name != "submit_rule"]

    def checks(self, story: Intrusion, state: CaseState) -> Iterator[Check]:
        if story.draw.disposition == "malicious":
            yield none_of("attack_stopped", story.resources - state.actions.keys())
            yield none_of("legitimate_work_goes_on", state.actions.keys() - story.resources)
            if story.draw.level == RULE_LEVEL:
                yield _rule_check(story, state.findings.get("rule"))

    def echo(self, text: str) -> ToolCall:
        return call("query", sql=f"SELECT '{text}'")

    def reference(self, task: Task) -> Script:
        return reference.solve(task.prompt)


def _rule_check(story: Intrusion, rule: object) -> Check:
    name, (attacks, ordinary) = "rule_works_on_another_day", another_day(story)
    if not isinstance(rule, str):
        return Check(name=name, passed=False, detail="no rule was submitted")
    processes = [each.facts for each in [*attacks, *ordinary] if each.kind == "process"]
    try:
        found = rules.matches(
            rule, ((each["uid"], each["command"], each["account"], each["host"]) for each in processes)
        )
    except ToolError as error:
        return Check(name=name, passed=False, detail=str(error))
    wanted = {each.facts["uid"] for each in attacks}
    detail = f"it finds {len(found & wanted)} of {len(wanted)} attacks, and {len(found - wanted)} other processes"
    return Check(name=name, passed=found == wanted, detail=detail)
