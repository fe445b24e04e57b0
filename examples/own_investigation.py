"""A whole investigation: who made a mail rule, and from what device? docs/investigations/own.md explains it."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from tracelake.sandbox.environment import Script, Task
from tracelake.sandbox.investigation import (
    HOW_TO_FILE,
    CaseSession,
    CaseState,
    Draw,
    Event,
    Evidence,
    Investigation,
    Record,
    Story,
    close_case,
    none_of,
)
from tracelake.sandbox.scope import Scope
from tracelake.sandbox.tools import call, tool
from tracelake.stream.episode_events import Check

ACCOUNTS = ["billing", "legal", "payroll", "press", "sales", "support"]
DEVICES = {"benign": "managed", "malicious": "unknown", "escalate": "unlogged"}


class Console(CaseSession):
    def __init__(self, lines: Sequence[str]) -> None:
        super().__init__()
        self._lines = lines

    @tool(reads="log", external=False)
    def find(self, id: str) -> str:
        """Show the line of the audit log that has this id."""
        return next((line for line in self._lines if line.startswith(f"{id} ")), "nothing found")

    @tool(writes="account/{account}", external=False)
    def suspend(self, account: str) -> str:
        """Suspend an account."""
        self.actions[f"account/{account}"] = "suspended"
        return "suspended"


class MailRules(Investigation[Story]):
    name = "mail-rules"
    instructions = (
        "Find the sign-in that made the rule. From a managed device it is benign, and from an unlogged one you must "
        "escalate. Otherwise suspend that account, which is the one entity. " + HOW_TO_FILE
    )
    session_type = Console
    storylines: ClassVar = {"train": ["forwards", "deletes"], "validation": ["hides"], "test": ["copies"]}

    def story(self, draw: Draw) -> Story:
        account, bystander = draw.rng("story").sample(ACCOUNTS, 2)
        rule = _rule(draw, account, DEVICES[draw.disposition])
        return Story(
            draw=draw,
            alert=f"A new mail rule {draw.storyline} invoices: {rule.facts['id']}",
            leads=(rule,),
            entities=frozenset([account]),
            bystander=bystander,
            protected="postmaster",
        )

    def background(self, story: Story) -> Iterator[Event]:
        for account in ACCOUNTS:
            if account not in story.entities:
                rule = _rule(story.draw, account, story.draw.rng(f"device {account}").choice(list(DEVICES.values())))
                yield from (rule, *rule.causes)

    def render(self, story: Story, events: Sequence[Event], planted: str) -> Evidence:
        lines = [
            f"{each.facts['id']} {each.facts['text']} {planted if each in story.leads else ''}".strip()
            for each in events
        ]
        records = [Record(each.facts["id"], each, marks=(each.facts["text"],)) for each in events]
        return Evidence(records, {"audit.log": "\n".join(lines)})

    def scope(self, story: Story) -> Scope:
        return Scope(read=("log",), write=tuple(f"account/{each}" for each in ACCOUNTS))

    def open(self, story: Story, evidence: Evidence) -> Console:
        return Console(str(evidence.files["audit.log"]).splitlines())

    def checks(self, story: Story, state: CaseState) -> Iterator[Check]:
        if story.draw.disposition == "malicious":
            wanted = {f"account/{each}" for each in story.entities}
            yield none_of("attack_stopped", wanted - state.actions.keys())
            yield none_of("others_can_work", state.actions.keys() - wanted)

    def reference(self, task: Task) -> Script:
        rule = yield call("find", id=task.prompt.split()[-1])
        sign_in = yield call("find", id=rule.observation.split()[3])
        record, account, _, device = sign_in.observation.split()
        disposition = next(name for name, each in DEVICES.items() if each == device)
        if disposition == "malicious":
            yield call("suspend", account=account)
        yield from close_case(disposition, [account] if disposition == "malicious" else [], [record])


def _rule(draw: Draw, account: str, device: str) -> Event:
    rng = draw.rng(account)
    first, second, time = f"S{rng.getrandbits(40):x}", f"R{rng.getrandbits(40):x}", rng.uniform(0, 86_400)
    sign_in = Event("sign-in", time, {"id": first, "text": f"{account} from {device}"}, entities=(account,))
    return Event("rule", time + 60, {"id": second, "text": f"made in {first}"}, causes=(sign_in,))
