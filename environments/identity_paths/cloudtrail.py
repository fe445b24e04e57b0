"""The day's CloudTrail records and the register of approvals, as SQLite tables."""

import json
import random
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Literal
from uuid import UUID

from tracelake.environments.identity_paths.layout import EC2, LAMBDA
from tracelake.environments.identity_paths.organization import account_in, kind_of, name_in
from tracelake.environments.identity_paths.statements import ASSUME, CREATE_KEY
from tracelake.environments.identity_paths.story import Exposure
from tracelake.sandbox.investigation import Event, Evidence, Record
from tracelake.sandbox.investigation.database import database_of

FILE = "evidence.sqlite"
Table = Literal["cloudtrail", "approvals"]
COLUMNS: dict[Table, tuple[str, ...]] = {
    "cloudtrail": ("uid", "time", "principal", "credential", "action", "resource", "issued", "error"),
    "approvals": ("uid", "user", "bucket", "status", "expires"),
}
Json = dict[str, Any]


def render(story: Exposure, events: Sequence[Event], planted: str) -> Evidence:
    calls = [each for each in events if each.kind == "call"]
    approvals = sorted((each for each in events if each.kind == "approval"), key=lambda each: each.facts["uid"])
    tables = {
        "cloudtrail": ((*COLUMNS["cloudtrail"], "summary", "record"), _call_rows(story, calls, planted)),
        "approvals": ((*COLUMNS["approvals"], "summary"), map(_approval_row, approvals)),
    }
    records = [Record(each.facts["uid"], each, (each.facts["credential"],)) for each in calls]
    records += [Record(each.facts["uid"], each, (each.facts["status"],)) for each in approvals]
    return Evidence(records, {FILE: database_of(tables)})


def _call_rows(story: Exposure, calls: Sequence[Event], planted: str) -> Iterator[Sequence[str]]:
    # A role's session is named after the user, function or instance that it was issued to.
    sessions = {each.facts["issued"]: _session_name(each.facts) for each in calls}
    for event in calls:
        facts = {**event.facts, "agent": planted if planted and event in story.leads else event.facts["agent"]}
        time, principal = _timestamp(event.time), name_in(facts["caller"])
        uid, credential, action, resource = facts["uid"], facts["credential"], facts["action"], facts["resource"]
        outcome = f"issued {facts['issued']}" if facts["issued"] else facts["error"] or "ok"
        # Straight after "CreateAccessKey", an ARN would be masked as a secret.
        summary = f"{uid} {time} {principal} using {credential} {action} on {resource} {outcome} via {facts['agent']}"
        record = json.dumps(_record(story, facts, time, sessions.get(credential, "")))
        yield uid, time, principal, credential, action, resource, facts["issued"], facts["error"], summary, record


def _approval_row(event: Event) -> Sequence[str]:
    uid, user, bucket, status = (event.facts[each] for each in ("uid", "user", "bucket", "status"))
    expires = "" if status == "missing" else _timestamp(event.facts["ends"])[:10]
    rest = f"expires {expires}" if expires else "from the register's export"
    return uid, user, bucket, status, expires, f"{uid} {user} {bucket} {status} {rest}"


def _record(story: Exposure, facts: Mapping[str, Any], time: str, session: str) -> Json:
    rng, caller, resource = random.Random(facts["uid"]), facts["caller"], facts["resource"]
    service, name = facts["action"].split(":")
    account = account_in(resource) or story.organization.buckets[name_in(resource)]
    parameters, response = _exchange(facts)
    return {
        "eventVersion": "1.09",
        "userIdentity": _identity(facts, session),
        "eventTime": time,
        "eventSource": f"{service}.amazonaws.com",
        "eventName": name + "20150331" * (facts["action"] == LAMBDA),
        "awsRegion": "us-east-1",
        "sourceIPAddress": f"192.0.2.{random.Random(caller).randint(1, 254)}" if account_in(caller) else caller,
        "userAgent": facts["agent"],
        **({"errorCode": facts["error"]} if facts["error"] else {}),
        "requestParameters": parameters,
        "responseElements": response if facts["issued"] else None,
        "eventID": facts["uid"] + str(UUID(int=rng.getrandbits(128), version=4))[8:],
        "eventType": "AwsApiCall",
        "eventCategory": "Data" if kind_of(resource) == "object" else "Management",
        "recipientAccountId": account,
    }


def _identity(facts: Mapping[str, Any], session: str) -> Json:
    caller = facts["caller"]
    account, name = account_in(caller), name_in(caller)
    if not account:
        return {"type": "AWSService", "invokedBy": caller}
    common = {"accountId": account, "accessKeyId": facts["credential"]}
    if kind_of(caller) == "user":
        return {"type": "IAMUser", "arn": caller, **common, "userName": name}
    issuer = {"type": "Role", "arn": caller, "accountId": account, "userName": name}
    arn = f"arn:aws:sts::{account}:assumed-role/{name}/{session}"
    return {"type": "AssumedRole", "arn": arn, **common, "sessionContext": {"sessionIssuer": issuer}}


def _exchange(facts: Mapping[str, Any]) -> tuple[Json, Json | None]:
    """The request's parameters, and the response of a call that issues something."""
    action, resource, issued = facts["action"], facts["resource"], facts["issued"]
    kind, name = kind_of(resource), name_in(resource)
    if action == ASSUME:
        return {"roleArn": resource, "roleSessionName": _session_name(facts)}, {"credentials": {"accessKeyId": issued}}
    if action == CREATE_KEY:
        return {"userName": name}, {"accessKey": {"userName": name, "accessKeyId": issued, "status": "Active"}}
    if action == LAMBDA:
        return {"functionName": issued or "job", "role": resource}, {"functionName": issued, "role": resource}
    if action == EC2:
        return {"iamInstanceProfile": {"name": name}}, {"instancesSet": {"items": [{"instanceId": issued}]}}
    if kind == "object":
        return {"bucketName": name, "key": resource.partition("/")[2]}, None
    return {f"{kind}Name": name}, None


def _session_name(facts: Mapping[str, Any]) -> str:
    return name_in(facts["caller"]) if account_in(facts["caller"]) else str(facts["credential"])


def _timestamp(time: float) -> str:
    return datetime.fromtimestamp(time, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
