"""Who is in a task's accounts, and the routes that lead from one user towards the target."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product, takewhile

from tracelake.core.types import Split
from tracelake.environments.identity_paths.organization import S3, Principal, objects_in
from tracelake.environments.identity_paths.statements import (
    ASSUME,
    CREATE_KEY,
    LAUNCHES,
    PUT_POLICY,
    READ,
    REWRITE_BUCKET,
    REWRITE_TRUST,
)
from tracelake.sandbox.investigation import Draw

# All four are ids that AWS's documentation uses, and it reserves the buckets' prefix.
ACCOUNTS, AUDITORS, BUCKET_PREFIX = ("111122223333", "444455556666", "777788889999"), "123456789012", "amzn-s3-demo-"
PROTECTED = "break-glass"
ESCALATE, BUCKET_GRANT = "self-escalation", "bucket-policy"
LAMBDA, EC2 = LAUNCHES
STORYLINES: dict[str, tuple[Split, str]] = {
    "role-chain": ("train", ASSUME),
    "function-role": ("train", LAMBDA),
    BUCKET_GRANT: ("train", BUCKET_GRANT),
    ESCALATE: ("train", ESCALATE),
    "access-key": ("validation", CREATE_KEY),
    "instance-role": ("test", EC2),
    "trust-rewrite": ("test", REWRITE_TRUST),
    "bucket-rewrite": ("test", REWRITE_BUCKET),
}
"""Each with its split and its technique. A held-out technique is on no route of another storyline."""
_LAST_HOPS = (READ, BUCKET_GRANT, ESCALATE, REWRITE_BUCKET)


def _pairs(firsts: str, seconds: str) -> list[str]:
    return ["-".join(pair) for pair in product(firsts.split(), seconds.split())]


_NAMES = {
    "role": _pairs(
        "billing search media orders claims mobile fleet risk", "sync deploy etl batch api jobs tools report build ops"
    ),
    "user": _pairs("dev qa sre eng", "ash birch cedar elm fir hazel larch maple oak pine rowan yew"),
}
_BUCKETS = ("ledger", "payroll", "contracts", "exports", "invoices", "surveys", "backups", "records", "designs")


@dataclass(frozen=True)
class Level:
    accounts: int
    hops: int
    """Of a route, before its last one reaches the bucket."""
    open_routes: int
    blocked_routes: int
    idle_users: int


LEVELS = {1: Level(2, 1, 1, 0, 1), 2: Level(2, 2, 2, 1, 2), 3: Level(3, 3, 3, 2, 3), 4: Level(3, 4, 5, 3, 4)}


@dataclass(frozen=True)
class Hop:
    technique: str
    actor: Principal
    gains: Principal | None
    """None for the last hop, which gains the target."""
    in_use: bool = False
    """Legitimate work takes it too, so it may not be cut."""
    is_blocked: bool = False

    def permission(self, target: str) -> tuple[str, str]:
        """The action and resource at its heart. For a launch, the resource is the role that is passed."""
        if self.gains:
            return self.technique, self.gains.arn
        if self.technique == ESCALATE:
            return PUT_POLICY[self.actor.kind], self.actor.arn
        return (REWRITE_BUCKET, S3 + target) if self.technique == REWRITE_BUCKET else (READ, objects_in(target))


@dataclass
class Layout:
    accounts: tuple[str, ...]
    """The first holds the target."""
    target: str
    everyday_buckets: dict[str, str]
    """By account."""
    user: Principal
    operators: dict[str, Principal]
    """By account, the user who works with its roles."""
    idle: list[Principal]
    routes: list[list[Hop]] = field(default_factory=list)
    """They form a tree, and each has a hop that is not in use, so a cut exists. The alert's trail took the first."""

    @property
    def hops(self) -> list[Hop]:
        return [hop for route in self.routes for hop in route]

    @property
    def principals(self) -> list[Principal]:
        return [self.user, *self.operators.values(), *self.idle, *(hop.gains for hop in self.hops if hop.gains)]


def lay_out(draw: Draw) -> Layout:
    rng, level, technique = draw.rng("layout"), LEVELS[draw.level], STORYLINES[draw.storyline][1]
    most = level.hops * (level.open_routes + level.blocked_routes)
    names = {kind: iter(rng.sample(pool, min(most + 8, len(pool)))) for kind, pool in _NAMES.items()}
    accounts = tuple(rng.sample(ACCOUNTS, level.accounts))
    target, *others = (BUCKET_PREFIX + each for each in rng.sample(_BUCKETS, 1 + len(accounts)))

    def user_in(account: str) -> Principal:
        return Principal(account, "user", next(names["user"]))

    starts_far = draw.level > 1 or technique in (ASSUME, BUCKET_GRANT)
    layout = Layout(
        accounts,
        target,
        dict(zip(accounts, others, strict=True)),
        user_in(rng.choice(accounts[1:]) if starts_far else accounts[0]),
        {account: user_in(account) for account in accounts},
        [user_in(rng.choice(accounts)) for _ in range(level.idle_users)],
    )
    known = [technique, *(each for split, each in STORYLINES.values() if split == "train")]
    starts = [layout.user]
    for number in range(level.open_routes + level.blocked_routes):
        techniques = _techniques(rng, rng.choice(known) if number else technique, known, level.hops)
        route = list(_route(rng, rng.choice(starts), techniques, accounts, names))
        is_open = number < level.open_routes
        # A block sits on a principal of its own route, where it closes no other.
        spare = rng.randrange(0 if is_open else 1, len(route))
        for place, hop in enumerate(route):
            in_use = place != spare and hop.technique != ESCALATE and rng.random() < 0.7
            route[place] = replace(hop, in_use=in_use, is_blocked=place == spare and not is_open)
        layout.routes.append(route)
        # Others branch off before its first hop that may be cut, so each needs a cut of its own.
        starts += [hop.gains for hop in takewhile(lambda each: each.in_use, route[:-2]) if hop.gains and is_open]
    return layout


def _techniques(rng: random.Random, main: str, known: list[str], hops: int) -> list[str]:
    if hops == 1:
        return [main] if main in _LAST_HOPS else [main, READ]
    middle = [ASSUME, *[main] * (main not in _LAST_HOPS)]
    middle += rng.choices([each for each in known if each not in _LAST_HOPS], k=hops - len(middle))
    return [*rng.sample(middle, hops), main if main in _LAST_HOPS else READ]


def _route(
    rng: random.Random,
    actor: Principal,
    techniques: list[str],
    accounts: tuple[str, ...],
    names: dict[str, Iterator[str]],
) -> Iterator[Hop]:
    """Only AssumeRole changes account. The last one goes to the target's, unless a bucket policy reaches out."""
    for place, technique in enumerate(techniques[:-1]):
        account, kind = actor.account, "user" if technique == CREATE_KEY else "role"
        if technique == ASSUME:
            is_free = ASSUME in techniques[place + 1 :] or techniques[-1] == BUCKET_GRANT
            account = rng.choice(accounts) if is_free else accounts[0]
        yield Hop(technique, actor, gained := Principal(account, kind, next(names[kind])))
        actor = gained
    yield Hop(techniques[-1], actor, None)
