"""The ways from a principal to a bucket's objects."""

from collections.abc import Collection, Iterator
from functools import partial

from tracelake.environments.identity_paths.comparison import values_in
from tracelake.environments.identity_paths.organization import S3, Organization, Principal, Request, objects_in
from tracelake.environments.identity_paths.statements import (
    ASSUME,
    CREATE_KEY,
    LAUNCHES,
    PASS,
    PUT_POLICY,
    READ,
    REWRITE_BUCKET,
    REWRITE_TRUST,
)

Path = tuple[Request, ...]


def find_path(
    organization: Organization,
    start: str,
    bucket: str,
    *,
    without: Collection[Request] = (),
    restored: Collection[Request] = (),
) -> Path | None:
    """The requests of one path, in order, as if those `without` were denied and those `restored` allowed."""

    def allowed(escalated: bool, path: Path) -> bool:
        return all(each in restored or (each not in without and organization.allows(each, escalated)) for each in path)

    objects = {objects_in(bucket), *(each for each in values_in(organization) if each.startswith(f"{S3}{bucket}/"))}
    goals = [*((READ, each) for each in sorted(objects)), (REWRITE_BUCKET, S3 + bucket)]
    held: dict[tuple[str, bool], Path] = {(start, False): ()}
    rewritable: dict[str, Path] = {}
    waiting = list(held)
    for actor, escalated in waiting:
        so_far, may = held[actor, escalated], partial(allowed, escalated)
        for goal in goals:
            if may(last := (Request(actor, *goal),)):
                return so_far + last
        for arn, other in organization.principals.items():
            if (arn, False) not in held and (hop := next(filter(may, _takeovers(actor, other)), None)):
                held[arn, False] = so_far + hop
                waiting.append((arn, False))
            if arn not in rewritable and may(rewrite := (Request(actor, PUT_POLICY[other.kind], arn),)):
                rewritable[arn] = so_far + rewrite
            if arn in rewritable and (arn, False) in held and (arn, True) not in held:
                held[arn, True] = tuple(dict.fromkeys(held[arn, False] + rewritable[arn]))
                waiting.append((arn, True))
    return None


def _takeovers(actor: str, other: Principal) -> Iterator[Path]:
    if other.kind == "user":
        yield (Request(actor, CREATE_KEY, other.arn),)
        return
    yield (Request(actor, ASSUME, other.arn),)
    yield (Request(actor, REWRITE_TRUST, other.arn),)
    for action, service in LAUNCHES.items():
        yield Request(actor, PASS, other.arn), Request(actor, action, "*"), Request(service, ASSUME, other.arn)
