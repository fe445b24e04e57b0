"""The reference solution. It knows IAM's rules, and of a task only the prompt and what the tools return."""

import json
import re
from collections.abc import Generator, Iterator
from typing import TypeVar

from tracelake.environments.identity_paths.comparison import compare
from tracelake.environments.identity_paths.details import organization_from
from tracelake.environments.identity_paths.grants import INLINE
from tracelake.environments.identity_paths.organization import Organization, PolicyId, Request, name_in
from tracelake.environments.identity_paths.paths import find_path
from tracelake.environments.identity_paths.statements import LAUNCHES
from tracelake.environments.identity_paths.story import requests_of
from tracelake.sandbox.environment import Script, Step
from tracelake.sandbox.investigation import Disposition, close_case
from tracelake.sandbox.tools import call
from tracelake.stream.episode_events import ToolCall

T = TypeVar("T")
Calls = Generator[ToolCall, Step, T]
Lines = list[list[str]]
# The places of a record's words.
_UID, _TIME, _PRINCIPAL, _CREDENTIAL = 0, 1, 2, 4


def solve(prompt: str) -> Script:
    [(bucket, uid)] = re.findall(r"bucket (\S+) was read, event (\w+)", prompt)
    [alerting] = yield from _lookup("cloudtrail", uid)
    trail = yield from _trace(alerting)
    user = trail[0][_PRINCIPAL]
    approval = next(each for each in (yield from _lookup("approvals", user)) if each[2] == bucket)
    disposition, entities = _judge(approval, alerting[_TIME]), []
    if disposition == "malicious":
        entities = [name for name in dict.fromkeys(e[_PRINCIPAL] for e in trail) if name not in LAUNCHES.values()]
        organization = yield from _read_policies(bucket)
        cut = yield from _choose_cut(organization, user, bucket, {each[_CREDENTIAL] for each in trail})
        yield from _edit(organization, cut)
    yield from close_case(disposition, entities, [approval[_UID], *(each[_UID] for each in trail)])


def _lookup(table: str, value: str) -> Calls[Lines]:
    step = yield call("lookup", table=table, value=value)
    return [line.split() for line in step.observation.splitlines()]


def _trace(record: list[str]) -> Calls[Lines]:
    """The trail, from its first record on."""
    credential = record[_CREDENTIAL]
    found = yield from _lookup("cloudtrail", credential)
    used = [each for each in found if each[_CREDENTIAL] == credential]
    issuer = next((each for each in found if each not in used), None)
    return [*(yield from _trace(issuer)), *used] if issuer else used


def _judge(approval: list[str], time: str) -> Disposition:
    _, _, _, status, *_, expires = approval
    if status == "missing":
        return "escalate"
    return "benign" if status == "approved" and time < expires else "malicious"


def _read_policies(bucket: str) -> Calls[Organization]:
    """A trust policy alone can let someone in, so no principal may go unread."""
    listed, details = json.loads((yield call("list_accounts")).observation), {}
    names = [name for account, holds in listed.items() for name in (account, *holds["users"], *holds["roles"])]
    for owner in (bucket, *names):
        details[owner] = json.loads((yield call("get_policies", owner=owner)).observation)
    return organization_from(listed, details)


def _choose_cut(organization: Organization, user: str, bucket: str, trail: set[str]) -> Calls[list[Request]]:
    """On each path the first request that no legitimate work makes, less those that later ones make needless."""
    start = next(arn for arn, each in organization.principals.items() if each.name == user)
    cut: list[Request] = []
    in_use: dict[str, set[str]] = {}
    while path := find_path(organization, start, bucket, without=cut):
        for request in path:
            if request.principal not in in_use:
                in_use[request.principal] = yield from _legitimate(request.principal, trail)
            if str(request) not in in_use[request.principal]:
                cut.append(request)
                break
        else:
            raise ValueError("legitimate work takes a whole path")
    for request in list(cut):
        if not find_path(organization, start, bucket, without=set(cut) - {request}):
            cut.remove(request)
    return cut


def _legitimate(principal: str, trail: set[str]) -> Calls[set[str]]:
    """As text, which names an object by its bucket."""
    credentials = ", ".join(f"'{each}'" for each in sorted(trail))
    where = f"principal = '{name_in(principal)}' AND error = '' AND credential NOT IN ({credentials})"
    step = yield call("query", sql=f"SELECT DISTINCT action, resource FROM cloudtrail WHERE {where}")
    rows = (line.split(" | ") for line in step.observation.splitlines()[1:])
    return {str(each) for action, resource in rows for each in requests_of(principal, action, resource)}


def _edit(original: Organization, cut: list[Request]) -> Script:
    """Remove a statement that grants nothing but the request, or else deny the request."""
    edited = original
    for number, request in enumerate(cut, 1):
        for name, sid in _statements_on(original, request):
            # Statements may overlap, so that a removal does more, or less, after another than alone.
            if all(compare(each, _without(each, name, sid)).lost == [request] for each in (original, edited)):
                edited = _without(edited, name, sid)
                yield call("remove_statement", owner=name.owner, policy=name.name, sid=sid)
                break
        else:
            denial = {"Sid": f"Cut{number}", "Effect": "Deny", "Action": request.action, "Resource": request.resource}
            yield call("put_statement", owner=name_in(request.principal), policy=INLINE, statement=denial)


def _statements_on(organization: Organization, request: Request) -> Iterator[tuple[PolicyId, str]]:
    for name, policy in organization.policies.items():
        if name.owner in (name_in(request.principal), name_in(request.resource)):
            yield from ((name, each.sid) for each in policy if each.covers(request.action, request.resource))


def _without(organization: Organization, name: PolicyId, sid: str) -> Organization:
    return organization.with_policies({name: tuple(each for each in organization.policies[name] if each.sid != sid)})
