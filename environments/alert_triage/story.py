"""The activity behind one alert, the one fact that decides it, and everyone else's day."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tracelake.environments.alert_triage.company import PROTECTED, Company
from tracelake.environments.alert_triage.storylines import ROUTINE, STORYLINES, Storyline
from tracelake.sandbox.investigation import Draw, Event, Story
from tracelake.sandbox.investigation.graph import reachable

RULE_LEVEL = 4
_HOUR = 3600
_ASK_FOR_RULE = " If it is malicious, also submit a Sigma rule that finds this technique, and no ordinary work, again."


@dataclass(frozen=True)
class _Level:
    logons: int
    size: int
    """Hosts, and accounts."""
    sessions: int
    """Of each account, at most."""
    faults: tuple[str, ...] = ("status", "host", "window", "origin")


_LEVELS = {1: _Level(0, 3, 2, ("status", "host")), 2: _Level(1, 6, 4), 3: _Level(4, 12, 6), 4: _Level(16, 30, 10)}


@dataclass(frozen=True, kw_only=True)
class Intrusion(Story):
    company: Company
    resources: frozenset[str]
    """The hosts on which the attacker's programs still run, and the accounts that it can use."""


def tell(draw: Draw) -> Intrusion:
    level, storyline, rng = _LEVELS[draw.level], STORYLINES[draw.storyline], draw.rng("story")
    company = Company.draw(rng, level.size, 4 if draw.level == 1 else 5)
    bystander, elsewhere, *route = rng.sample(company.servers, 2 + max(level.logons, 1))
    owner, *others = rng.sample(list(company.laptops), len(route))
    began, host = company.day + rng.randint(8 * _HOUR, 15 * _HOUR), route[-1]
    fault = rng.choice(level.faults)
    fault = {"malicious": fault, "benign": "none", "escalate": "missing"}[draw.disposition]
    tickets = _tickets(company, fault, owner, host, elsewhere, began)
    deciding = {"origin": [], "host": tickets}.get(fault, tickets[:1])
    outside = company.outside_address()
    if level.logons:
        address = outside if fault == "origin" else company.laptops[owner]
        logons = [company.logon(began, route[0], owner, address, company.port(), deciding)]
        for next_host, other in zip(route[1:], others, strict=True):
            logons.append(company.hop(logons[-1], next_host, rng.choice([other, logons[-1].facts["account"]])))
        alerting = company.run(logons[-1].time + 90, logons[-1], storyline.command)
        work = [company.run(each.time + 20, each, rng.choice(ROUTINE)) for each in logons]
        if storyline.preparation:
            work.append(company.run(alerting.time - 30, logons[-1], storyline.preparation, may_last=False))
    else:
        console = Event("console", began, {"host": host, "account": owner})
        alerting, work = replace(company.run(began, console, storyline.command), causes=tuple(deciding)), []
    work += [call for process in [alerting, *work] for call in company.call_out(process)]
    activity = [each for each in reachable([alerting, *work]) if each.kind != "ticket"]
    resources = {f"account/{each.facts['account']}" for each in activity}
    resources |= {f"host/{each.facts['host']}" for each in activity if each.facts.get("state") == "running"}
    alert = f"Alert {company.letters()}: {storyline.title} on {host}, event {alerting.facts['uid']}."
    return Intrusion(
        draw=draw,
        alert=alert + _ASK_FOR_RULE * (draw.level == RULE_LEVEL),
        leads=(alerting,),
        context=(*work, *tickets, *_inventory(company, route, [owner, *others])),
        entities=frozenset(each.partition("/")[2] for each in resources),
        bystander=bystander,
        protected=PROTECTED,
        company=company,
        resources=frozenset(resources),
    )


def _tickets(company: Company, fault: str, owner: str, host: str, elsewhere: str, began: float) -> list[Event]:
    """The one that would cover the work, and one for another host. Every twin draws the same numbers."""
    rng = company.rng
    refused, other_status = rng.choice(["rejected", "pending"]), rng.choice(["approved", "rejected", "pending"])
    shift, start = rng.choice([-4, 3]) * _HOUR, began - 600
    status = {"status": refused, "missing": "missing"}.get(fault, "approved")
    own = company.ticket(owner, elsewhere if fault == "host" else host, status, start + shift * (fault == "window"), 3)
    return [own, company.ticket(owner, elsewhere, other_status, start - rng.randrange(2) * 1800, 3)]


def _inventory(company: Company, hosts: list[str], accounts: list[str]) -> Iterator[Event]:
    for name in hosts:
        yield company.event("asset", company.day, name=name, role="server", address=company.hosts[name])
    for name in accounts:
        yield company.event("asset", company.day, name=name, role="laptop", address=company.laptops[name])


def everyone_else(story: Intrusion) -> Iterator[Event]:
    """An account's part in the story counts towards its sessions, so that no count gives it away."""
    company, level = story.company.going_on(story.draw.rng("background")), _LEVELS[story.draw.level]
    rng, events = company.rng, story.events
    listed = {each.facts["name"] for each in events if each.kind == "asset"}
    hosts, accounts = ([name for name in names if name not in listed] for names in (company.hosts, company.laptops))
    yield from _inventory(company, hosts, accounts)
    had = Counter(each.facts["account"] for each in events if each.kind == "logon")
    has_tickets = {each.facts["account"] for each in events if each.kind == "ticket"}
    for account in company.laptops:
        for _ in range(rng.randint(level.sessions // 2, level.sessions) - had[account]):
            yield from ordinary_session(company, account, STORYLINES[story.draw.storyline])
        for _ in range(2 * (account not in has_tickets)):
            status = rng.choice(["approved", "approved", "approved", "rejected", "pending", "missing"])
            yield company.ticket(account, rng.choice(company.servers), status, _some_time(company), 3)


def ordinary_session(company: Company, account: str, storyline: Storyline) -> list[Event]:
    rng, (host, next_host) = company.rng, company.rng.sample(company.servers, 2)
    address = company.outside_address() if rng.random() < 0.15 else company.laptops[account]
    logons = [company.logon(_some_time(company), host, account, address, company.port(), ())]
    if rng.random() < 0.4:
        logons.append(company.hop(logons[0], next_host, rng.choice([account, rng.choice(list(company.laptops))])))
    work = [
        company.run(logon.time + 20 * place, logon, rng.choice(rng.choice([ROUTINE, storyline.look_alikes])))
        for logon in logons
        for place in range(1, rng.randint(2, 3))
    ]
    return reachable([*work, *(call for process in work for call in company.call_out(process))])


def another_day(story: Intrusion) -> tuple[list[Event], list[Event]]:
    """The technique three times, with other hosts, accounts and names; and ordinary work with every look-alike."""
    company, storyline = Company.draw(story.draw.rng("another day"), 30, 5), STORYLINES[story.draw.storyline]
    ordinary = [event for account in company.laptops for event in ordinary_session(company, account, storyline)]
    logons = [each for each in ordinary if each.kind == "logon"]

    def runs(command: str) -> list[Event]:
        return [company.run(each.time + 5, each, command) for each in company.rng.sample(logons, 3)]

    seen, attacks = story.leads[0].facts["command"], runs(storyline.command)
    while any(each.facts["command"] == seen for each in attacks):
        attacks = runs(storyline.command)
    return attacks, [*ordinary, *(event for command in storyline.look_alikes for event in runs(command))]


def _some_time(company: Company) -> float:
    return company.day + company.rng.randint(5 * _HOUR, 19 * _HOUR)
