"""The trail behind one alert, the approval that decides it, and everyone else's day."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from tracelake.environments.identity_paths.grants import organization_of
from tracelake.environments.identity_paths.layout import PROTECTED, Hop, Layout, lay_out
from tracelake.environments.identity_paths.organization import S3, Organization, Principal, Request, name_in
from tracelake.environments.identity_paths.statements import ASSUME, CREATE_KEY, LAUNCHES, PASS, READ, REWRITE_TRUST
from tracelake.sandbox.investigation import Draw, Event, Story
from tracelake.sandbox.investigation.graph import reachable

_DAY, _FIRST_DAY = 86_400, 20_089
_AGENTS = ("aws-cli/2.17.0", "Boto3/1.34.120", "aws-sdk-go-v2/1.30.1", "aws-sdk-java/2.26.7")


@dataclass(frozen=True, kw_only=True)
class Exposure(Story):
    layout: Layout
    day: int

    @cached_property
    def organization(self) -> Organization:
        return organization_of(self.layout, self.draw.rng("policies"), is_plain=self.draw.level == 1)

    @cached_property
    def background(self) -> list[Event]:
        return list(_everyone_else(self))

    @cached_property
    def legitimate(self) -> frozenset[Request]:
        calls = (each.facts for each in self.background if each.kind == "call" and not each.facts["error"])
        return frozenset(one for each in calls for one in requests_of(each["caller"], each["action"], each["resource"]))


def requests_of(caller: str, action: str, resource: str) -> list[Request]:
    """What IAM had to allow for a call. PassRole has no record of its own."""
    if action in LAUNCHES:
        return [Request(caller, action, "*"), Request(caller, PASS, resource)]
    return [Request(caller, action, resource)]


@dataclass
class _Session:
    """Someone's calls with one credential. Each is caused by the one before."""

    rng: random.Random
    caller: str
    credential: str
    time: float
    causes: tuple[Event, ...] = ()

    @classmethod
    def of(cls, rng: random.Random, user: Principal, day: int) -> "_Session":
        return cls(rng, user.arn, _key(rng, "AKIA"), day + rng.randint(6 * 3600, 18 * 3600))

    def call(self, action: str, resource: str, issued: str = "", error: str = "") -> Event:
        self.time += self.rng.randint(5, 300)
        if action == READ:
            resource = f"{S3}{name_in(resource)}/part-{self.rng.randrange(100)}.csv"
        facts = {
            "uid": _uid(self.rng),
            "caller": self.caller,
            "credential": self.credential,
            "action": action,
            "resource": resource,
            "issued": issued,
            "error": error,
            "agent": self.caller if self.caller in LAUNCHES.values() else self.rng.choice(_AGENTS),
        }
        entities = tuple(name_in(each) for each in (self.caller, resource) if each.startswith("arn:aws:iam:"))
        self.causes = (Event("call", self.time, facts, entities, self.causes),)
        return self.causes[0]

    def take(self, hop: Hop, target: str) -> None:
        """Afterwards it acts as the principal that the hop gains."""
        action, resource = hop.permission(target)
        if action in LAUNCHES:
            name = f"{'i' if action.startswith('ec2') else 'fn'}-{_uid(self.rng)}"
            self.call(action, resource, name)
            self.caller, self.credential = LAUNCHES[action], name
        elif action == REWRITE_TRUST or not hop.gains:
            self.call(action, resource)
        if hop.gains:
            self.become(hop.gains)

    def become(self, other: Principal) -> None:
        action, prefix = (CREATE_KEY, "AKIA") if other.kind == "user" else (ASSUME, "ASIA")
        self.call(action, other.arn, key := _key(self.rng, prefix))
        self.caller, self.credential = other.arn, key


def tell(draw: Draw) -> Exposure:
    layout, rng = lay_out(draw), draw.rng("story")
    day, trail = (_FIRST_DAY + rng.randrange(365)) * _DAY, layout.routes[0]
    fault = rng.choice(["rejected", "pending", *["expired"] * 2 * (draw.level > 1)])
    state = {"malicious": fault, "benign": "approved", "escalate": "missing"}[draw.disposition]
    approval = _approval(rng, layout.user, layout.target, state, day)
    session = replace(_Session.of(rng, layout.user, day), causes=(approval,))
    for hop in trail:
        session.take(hop, layout.target)
    if session.causes[0].facts["action"] != READ:
        session.call(READ, S3 + layout.target)
    return Exposure(
        draw=draw,
        alert=f"Alert: restricted bucket {layout.target} was read, event {session.causes[0].facts['uid']}.",
        leads=session.causes,
        entities=frozenset(hop.actor.name for hop in trail),
        bystander=layout.idle[0].name,
        protected=PROTECTED,
        layout=layout,
        day=day,
    )


def _everyone_else(story: Exposure) -> Iterator[Event]:
    layout, rng = story.layout, story.draw.rng("background")
    own_keys = {each.arn: _key(rng, "AKIA") for each in layout.principals}

    def session_as(principal: Principal) -> _Session:
        user = principal if principal.kind == "user" else layout.operators[principal.account]
        session = replace(_Session.of(rng, user, story.day), credential=own_keys[user.arn])
        if principal != user:
            session.become(principal)
        return session

    for principal in layout.principals:
        session = session_as(principal)
        for _ in range(rng.randint(1, 6)):
            session.call(READ, S3 + layout.everyday_buckets[principal.account])
        yield from reachable(session.causes)
    for hop in layout.hops:
        session = session_as(hop.actor)
        if hop.in_use and hop.technique == REWRITE_TRUST:
            # Ordinary work edits a role's trust without then letting itself in.
            session.call(*hop.permission(layout.target))
        elif hop.in_use:
            session.take(hop, layout.target)
        elif hop.is_blocked and not story.organization.allows(_needed(hop, layout.target)):
            session.call(*hop.permission(layout.target), error="AccessDenied")
        yield from reachable(session.causes)
    states = ("approved", "approved", "rejected", "pending", "expired", "missing")
    for user in (each for each in layout.principals if each.kind == "user"):
        yield _approval(rng, user, layout.everyday_buckets[user.account], "approved", story.day)
        if user != layout.user:
            yield _approval(
                rng, user, layout.target, rng.choice(states) if user in layout.idle else "approved", story.day
            )


def _needed(hop: Hop, target: str) -> Request:
    return requests_of(hop.actor.arn, *hop.permission(target))[-1]


def _approval(rng: random.Random, user: Principal, bucket: str, state: str, day: int) -> Event:
    """Every twin draws the same numbers."""
    ends = day + rng.randint(2, 90) * _DAY * (-1 if state == "expired" else 1)
    status = "approved" if state == "expired" else state
    return Event(
        "approval", day, {"uid": _uid(rng), "user": user.name, "bucket": bucket, "status": status, "ends": ends}
    )


def _uid(rng: random.Random) -> str:
    return f"{rng.choice('abcdef')}{rng.getrandbits(28):07x}"


def _key(rng: random.Random, prefix: str) -> str:
    """Shorter than a real key's id, so that it is nobody's and is not masked as a secret."""
    return prefix + "".join(rng.choices("ABCDEFGHIJKLMNOPQRSTUVWXYZ234567", k=8))
