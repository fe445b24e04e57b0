"""The deployment behind one alert, the change record that decides it, and the administrators' own work."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tracelake.environments.disk_forensics.host import DAY, HOUR, Fault, Host, event_of, file_of
from tracelake.environments.disk_forensics.image import File
from tracelake.environments.disk_forensics.storylines import STORYLINES, Storyline
from tracelake.sandbox.investigation import Draw, Event, Story
from tracelake.sandbox.investigation.graph import reachable

PROTECTED = "/etc/cron.d/security-sensor"
RECOVERY_LEVEL, TIMELINE_LEVEL = 2, 3
ONLY_JOB = " No other job runs its scripts."
ASK_FOR_RECOVERY = " Whatever you conclude, recover the deleted installer and submit it."
ASK_FOR_TIMELINE = (
    " Also submit a timeline of the installer, the payload and every job that runs the payload, in the order in which "
    "they were created. Modification times may be forged."
)
_FIRST_DAY = 1_735_689_600  # 2025-01-01
_SETTINGS = {
    "/etc/hosts": "127.0.0.1 localhost\n192.0.2.10 mirror.example.com",
    "/etc/resolv.conf": "nameserver 192.0.2.53",
    "/etc/ssh/sshd_config": "PermitRootLogin no\nPasswordAuthentication no",
    "/etc/sysctl.conf": "vm.swappiness = 10",
}


@dataclass(frozen=True)
class _Level:
    wrappers: int
    """Scripts between the alerted job and the payload."""
    jobs: int
    """That run the payload, at most."""
    deployments: int
    """Of the administrators."""


LEVELS = {1: _Level(0, 1, 2), 2: _Level(1, 1, 3), 3: _Level(3, 3, 4), 4: _Level(16, 6, 5)}


@dataclass(frozen=True)
class _Deployment:
    jobs: list[Event]
    payload: Event
    installer: File | None


@dataclass(frozen=True, kw_only=True)
class Persistence(Story):
    host: Host
    installer: File | None
    timeline: tuple[str, ...]
    other_faults: tuple[Fault, ...]
    """Those of its twins. Changes that were never made have them, so that no count of statuses tells twins apart."""


def tell(draw: Draw) -> Persistence:
    rng, storyline = draw.rng("story"), STORYLINES[draw.storyline]
    host = Host(rng, _FIRST_DAY + rng.randrange(365) * DAY)
    faults: list[Fault] = ["rejected", "hash", "window"] if draw.level >= RECOVERY_LEVEL else ["rejected"]
    of_twins: dict[str, Fault] = {"malicious": rng.choice(faults), "benign": "none", "escalate": "archived"}
    alerted = host.job_path(storyline)
    made = _deploy(host, draw, storyline, alerted, of_twins.pop(draw.disposition))
    files = [*map(file_of, [made.payload, *made.jobs]), *filter(None, [made.installer])]
    alert = f"Alert: new {storyline.title} {alerted}." + ONLY_JOB * (draw.level < TIMELINE_LEVEL)
    return Persistence(
        draw=draw,
        alert=alert + ASK_FOR_RECOVERY * bool(made.installer) + ASK_FOR_TIMELINE * (draw.level >= TIMELINE_LEVEL),
        leads=(made.jobs[0],),
        context=(*made.jobs[1:], made.payload),
        entities=frozenset(file_of(each).path for each in made.jobs),
        bystander=host.job_path(storyline),
        protected=PROTECTED,
        host=host,
        installer=made.installer,
        timeline=tuple(each.path for each in sorted(files, key=lambda each: each.created)),
        other_faults=tuple(of_twins.values()),
    )


def administrators_work(story: Persistence) -> Iterator[Event]:
    draw, scripts = story.draw, [file_of(each).path for each in story.events if each.kind == "script"]
    host = Host(rng := draw.rng("background"), story.host.day, set(story.host.names), scripts)
    firsts = [(STORYLINES[draw.storyline], story.bystander), (STORYLINES["cron-job"], PROTECTED)]
    for storyline in rng.choices(_known(draw), k=LEVELS[draw.level].deployments - len(firsts)):
        firsts.append((storyline, host.job_path(storyline)))
    for storyline, path in firsts:
        made = _deploy(host, draw, storyline, path, "none")
        yield from reachable([*made.jobs, made.payload])
    for fault in rng.sample(story.other_faults, len(story.other_faults)):
        path = host.change_path()
        yield host.change(path, fault, host.installer(host.some_time(), path)[0] if story.installer else None)
    yield from (host.setting(path, text) for path, text in _SETTINGS.items())


def _deploy(host: Host, draw: Draw, storyline: Storyline, first_job: str, fault: Fault) -> _Deployment:
    """A payload and the jobs that run it. Its files come in any order, and one of them has a forged time."""
    rng, level, began, change_path = host.rng, LEVELS[draw.level], host.some_time(), host.change_path()
    jobs = rng.randint(max(1, level.jobs - 1), level.jobs)
    times = iter(rng.sample(range(began + 60, began + 4 * HOUR, 7), 1 + level.wrappers + 3 * jobs))
    forged = rng.randrange(jobs + 1) if draw.level >= TIMELINE_LEVEL else None
    if draw.level < RECOVERY_LEVEL:
        change, payload = host.change(change_path, fault, None), host.payload(next(times), None)
        return _Deployment(
            [host.job(storyline, first_job, next(times), payload, change, is_forged=False)], payload, None
        )
    installer, mark = host.installer(began, change_path)
    origin = event_of("installer", installer, mark, [host.change(change_path, fault, installer)])
    chain = [host.payload(next(times), origin, is_forged=forged == jobs)]
    for _ in range(level.wrappers):
        chain.append(host.wrapper(next(times), chain[-1]))
    made = [host.job(storyline, first_job, next(times), chain[-1], None, is_forged=forged == 0)]
    for number, other in enumerate(rng.choices(_known(draw), k=jobs - 1), 1):
        runs = rng.choice(chain)
        for _ in range(rng.randint(0, 2)):
            runs = host.wrapper(next(times), runs)
        made.append(host.job(other, host.job_path(other), next(times), runs, None, is_forged=forged == number))
    return _Deployment(made, chain[0], installer)


def _known(draw: Draw) -> Sequence[Storyline]:
    """A held-out storyline is on no training task's disk, even as a bystander."""
    return [each for name, each in STORYLINES.items() if each.split == "train" or name == draw.storyline]
