"""What a change of policies grants and takes away.

Requests are endless, but a pattern read as a plain name stands for all that it matches and no narrower pattern
does. So it is enough to try each name and pattern that the policies hold.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from tracelake.environments.identity_paths.organization import (
    S3,
    Organization,
    PolicyId,
    Request,
    account_in,
    kind_of,
    name_in,
    objects_in,
)
from tracelake.environments.identity_paths.statements import ACTIONS_ON, ASSUME, LAUNCHES

_ANY_OTHER_ACCOUNT = "x" * 12


@dataclass(frozen=True)
class Difference:
    gained: list[Request]
    """By anyone, on anything, whether or not it exists yet."""
    lost: list[Request]
    """Of the subset's actions, by principals and on resources that exist."""


def compare(before: Organization, after: Organization) -> Difference:
    requests = sorted(set(_touched(before, after)))
    gained = [each for each in requests if after.allows(each) and not before.allows(each)]
    lost = [each for each in requests if before.allows(each) and not after.allows(each) and exists(before, each)]
    return Difference(gained, lost)


def exists(organization: Organization, request: Request) -> bool:
    caller, action, resource = request
    is_bucket = resource.startswith(S3) and name_in(resource) in organization.buckets
    return (
        (caller in organization.principals or (caller in LAUNCHES.values() and action == ASSUME))
        and (resource in organization.principals or is_bucket or resource == "*")
        and action in ACTIONS_ON[kind_of(resource)]
    )


def values_in(*organizations: Organization) -> set[str]:
    """Every action, resource, principal and account that their policies spell out."""
    return {value for one in organizations for policy in one.policies.values() for s in policy for value in s.values}


def _touched(before: Organization, after: Organization) -> Iterator[Request]:
    """The requests that a statement covers which only one of the two has."""
    values = values_in(before, after)
    arns = {each for each in values if each.startswith("arn:")} | before.principals.keys()
    accounts = {*before.accounts, *filter(str.isdigit, values), *map(account_in, arns), _ANY_OTHER_ACCOUNT} - {""}
    arns |= {f"arn:aws:iam::{account}:{kind}/*" for account in accounts for kind in ("role", "user")}
    buckets = {"*", *before.buckets, *(name_in(each) for each in arns if each.startswith(S3))}
    resources = {"*", *arns, *(S3 + each for each in buckets), *map(objects_in, buckets)}
    wildcards = {"*", *(each for each in values if each.endswith("*") and not each.startswith("arn:"))}
    actions = {
        kind: [*own, *(each for each in wildcards if _may_act_on(each, kind))] for kind, own in ACTIONS_ON.items()
    }
    anyone = [*filter(account_in, arns), *LAUNCHES.values()]
    for policy, new in after.policies.items():
        old = before.policies[policy]
        if changed := [each for each in (*old, *new) if (each in old) != (each in new)]:
            own = [each for each in resources if policy.kind == "identity" or name_in(each) == policy.owner]
            uses = [(action, resource) for resource in own for action in actions[kind_of(resource)]]
            covered = [use for use in uses if any(each.covers(*use) for each in changed)]
            callers = _governed_by(before, policy) if policy.kind == "identity" else anyone
            yield from (Request(caller, *use) for caller, use in product(callers, covered))


def _may_act_on(wildcard: str, kind: str) -> bool:
    """A wildcard stands for the actions beyond the subset, which may need no resource."""
    services = {each.partition(":")[0] for each in ACTIONS_ON[kind]}
    return kind == "*" or wildcard.partition(":")[0] in {"*", *services}


def _governed_by(organization: Organization, policy: PolicyId) -> list[str]:
    return [arn for arn, each in organization.principals.items() if policy.owner in (each.name, each.account)]
