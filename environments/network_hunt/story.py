"""The traffic behind one alert, the one fact that decides it, everyone else's day, and the next day."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tracelake.environments.network_hunt.events import Approval, Flow
from tracelake.environments.network_hunt.site import PROTECTED, RESOLVER, Activity, Service, Site
from tracelake.environments.network_hunt.storylines import STORYLINES
from tracelake.sandbox.investigation import Draw, Event, Story
from tracelake.sandbox.investigation.graph import reachable


@dataclass(frozen=True)
class _Level:
    relays: int
    """The SSH connections on the trail."""
    hosts: int
    look_alikes: int
    faults: tuple[str, ...] = ("status", "network", "domain", "started_from", "max_connections")


LEVELS = {1: _Level(0, 5, 1, ("status", "network")), 2: _Level(1, 9, 3), 3: _Level(5, 18, 5), 4: _Level(24, 40, 6)}


@dataclass(frozen=True, kw_only=True)
class Hunt(Story):
    site: Site
    route: Sequence[str]
    """From the host where the trail begins to the one in the alert."""
    service: Service
    look_alike: Service
    """The same kind of traffic on the same port, to the next network or another domain."""
    peer: str | None
    """A host that has a right to use `service`."""


def tell(draw: Draw) -> Hunt:
    level, storyline, rng = LEVELS[draw.level], STORYLINES[draw.storyline], draw.rng("story")
    site = Site.draw(rng, level.hosts)
    bystander, other, *route = rng.sample(site.workstations, 3 + level.relays)
    service, count = site.service(storyline), rng.randint(*storyline.connections)
    approval = _approval(draw, site, route, service, count)
    activity = Activity.draw(site, route, service, count, approval)
    peer = other if storyline.is_shared and level.relays else None
    return Hunt(
        draw=draw,
        alert=f"Alert: {storyline.title} from {route[-1]}." + " Trace its SSH trail." * bool(level.relays),
        leads=(activity.notice,),
        context=(*activity.lookups, *(_approved(site, [peer], service) if peer else ())),
        entities=frozenset(route),
        bystander=bystander,
        protected=PROTECTED,
        site=site,
        route=route,
        service=service,
        look_alike=site.service(storyline, beside=service),
        peer=peer,
    )


def _approval(draw: Draw, site: Site, route: Sequence[str], service: Service, count: int) -> Approval:
    """All that differs between twins, which draw the same numbers."""
    rng, goes_to = site.rng, service.storyline.goes_to
    right = _for_level(draw, site.approval(route[-1], service, route[0], count + rng.randint(1, 6)))
    wrong = {
        "status": replace(right, status=rng.choice(["revoked", "pending"])),
        "network": replace(right, network=f"{site.prefix(goes_to == 'subnet')}.0/24"),
        "domain": replace(right, domain=site.domain()),
        "started_from": replace(right, started_from=rng.choice([e for e in site.workstations if e not in route])),
        "max_connections": replace(right, max_connections=rng.randint(count // 2, count - 1)),
    }
    impossible = {"subnet": "domain", "resolver": "network"}.get(goes_to)
    fault = rng.choice([each for each in LEVELS[draw.level].faults if each != impossible])
    return {"benign": right, "malicious": wrong[fault], "escalate": _lost(right)}[draw.disposition]


def _for_level(draw: Draw, approval: Approval) -> Approval:
    """At the first level, the notice and the entry are all there is to compare."""
    return approval if draw.level > 1 else replace(approval, domain="", started_from="", max_connections=None)


def _lost(approval: Approval) -> Approval:
    return replace(approval, status="missing", network="", domain="", started_from="", max_connections=None)


def _approved(site: Site, route: Sequence[str], service: Service, draw: Draw | None = None) -> list[Event]:
    count = site.rng.randint(*service.storyline.connections)
    approval = site.approval(route[-1], service, route[0], count + site.rng.randint(1, 6))
    activity = Activity.draw(site, route, service, count, _for_level(draw, approval) if draw else approval)
    return reachable([activity.notice, *activity.lookups])


def everyone_else(story: Hunt) -> Iterator[Event]:
    draw, level, site = story.draw, LEVELS[story.draw.level], story.site.going_on(story.draw.rng("background"))
    rng, hosts = site.rng, site.workstations
    seen = [each for each in STORYLINES.values() if each.split in ("train", draw.split)]
    services = [story.look_alike, *map(site.service, rng.choices(seen, k=level.look_alikes - 1))]
    senders = rng.sample([each for each in hosts if each not in (story.route[-1], story.peer)], len(services))
    for host, service in zip(senders, services, strict=True):
        relays = rng.sample([each for each in hosts if each != host], rng.randint(0, min(level.relays, 5)))
        yield from _approved(site, [*relays, host], service, draw)
    # Entries that nobody used today, so that a status or a host alone tells nothing.
    listed = {(story.route[-1], story.service.label), (story.peer, story.service.label)}
    listed |= {(host, service.label) for host, service in zip(senders, services, strict=True)}
    for host in [*[story.route[-1]] * bool(level.relays), *rng.sample(hosts, level.hosts // 2 + 2)]:
        entry = site.approval(host, site.service(rng.choice(seen)), rng.choice(hosts), rng.randint(2, 24))
        status = rng.choice(["approved", "revoked", "pending", "missing"])
        if (host, entry.service) not in listed:
            listed.add((host, entry.service))
            yield _lost(entry) if status == "missing" else replace(_for_level(draw, entry), status=status)
    yield from _ordinary(site, story)


def _ordinary(site: Site, story: Hunt) -> Iterator[Flow]:
    """Administrators' SSH, and browsing: to a CDN with long names, and to a site in the alert's own network."""
    rng, hosts, level = site.rng, site.workstations, LEVELS[story.draw.level]
    sessions = 3 * level.hosts // 2 if level.relays else 0
    while sessions > 0:
        route = rng.sample(hosts, rng.randint(2, level.relays + 2))
        sessions -= len(route) - 1
        if start := site.reserve(route):
            yield from site.trail(route, start)
    cdn, *sites = [(site.domain(), *site.addresses(site.prefix(), 1)) for _ in range(5)]
    for host in (each for each in site.hosts if each != RESOLVER):
        name, server = (f"{site.label()}.{cdn[0]}", cdn[1]) if rng.random() < 0.3 else rng.choice(sites)
        yield from site.visit(host, name, server, rng.choice([80, 443]))
    yield from site.visit(rng.choice(hosts), site.domain(), site.addresses(story.service.prefix, 1)[0], 80)


def next_day(story: Hunt) -> tuple[list[Flow], list[Flow]]:
    """The attack, from more hosts and to new addresses; and legitimate traffic, with each look-alike."""
    site, service = story.site.going_on(story.draw.rng("next day"), days=1), story.service
    if service.storyline.goes_to != "resolver":
        unseen = [each for each in site.addresses(service.prefix, 60) if each not in service.addresses]
        service = replace(service, addresses=tuple(unseen))
    others = [each for each in site.workstations if each not in (story.route[-1], story.peer, story.bystander)]
    attack: list[Flow] = []
    for number, host in enumerate([story.route[-1], *site.rng.sample(others, 3)]):
        moved = replace(service, addresses=service.addresses[3 * number :] or service.addresses)
        attack += site.traffic(host, moved, site.reserve([host]) or site.day, 3)
    honest = [(site.rng.choice(others), story.look_alike), *([(story.peer, service)] if story.peer else [])]
    events = [event for host, used in honest for event in _approved(site, [host], used)]
    return attack, [*(each for each in events if isinstance(each, Flow)), *_ordinary(site, story)]
