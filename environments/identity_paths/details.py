"""Policies in the form of IAM's GetAccountAuthorizationDetails, one owner at a time, and read back from it."""

from collections.abc import Iterator, Mapping
from typing import Any

from tracelake.environments.identity_paths.organization import (
    BUCKET_POLICY,
    SCP_PREFIX,
    TRUST,
    Organization,
    Policy,
    PolicyId,
    Principal,
    account_in,
    name_in,
)
from tracelake.environments.identity_paths.statements import parse

Json = dict[str, Any]


def document_of(policy: Policy) -> Json:
    return {"Version": "2012-10-17", "Statement": [dict(each.document) for each in policy]}


def policy_from(document: Any, name: PolicyId) -> Policy:
    return tuple(parse(each, name.kind) for each in document["Statement"])


def inventory(organization: Organization) -> Json:
    def names(account: str, kind: str) -> list[str]:
        return [each.name for each in organization.principals.values() if (each.account, each.kind) == (account, kind)]

    return {
        account: {
            "users": names(account, "user"),
            "roles": names(account, "role"),
            "buckets": [name for name, owner in organization.buckets.items() if owner == account],
        }
        for account in organization.accounts
    }


def details_of(organization: Organization, owner: str) -> Json:
    documents = {name: document_of(policy) for name, policy in organization.owned_by(owner).items()}
    if owner in organization.buckets:
        return {"Bucket": owner, "Policy": documents[BUCKET_POLICY]}
    if owner in organization.accounts:
        scps = [{"Name": name, "Content": each} for name, each in documents.items() if name.startswith(SCP_PREFIX)]
        managed = [
            {"PolicyName": name, "PolicyVersionList": [{"Document": each, "IsDefaultVersion": True}]}
            for name, each in documents.items()
            if not name.startswith(SCP_PREFIX)
        ]
        return {"Policies": managed, "ServiceControlPolicies": scps}
    principal = next(each for each in organization.principals.values() if each.name == owner)
    kind, managed_arn = principal.kind.title(), f"arn:aws:iam::{principal.account}:policy/"
    details: Json = {f"{kind}Name": owner, "Arn": principal.arn}
    if TRUST in documents:
        details["AssumeRolePolicyDocument"] = documents.pop(TRUST)
    details[f"{kind}PolicyList"] = [{"PolicyName": name, "PolicyDocument": each} for name, each in documents.items()]
    details["AttachedManagedPolicies"] = [{"PolicyName": n, "PolicyArn": managed_arn + n} for n in principal.attached]
    if principal.boundary:
        arn = managed_arn + principal.boundary
        details["PermissionsBoundary"] = {"PermissionsBoundaryType": "Policy", "PermissionsBoundaryArn": arn}
    return details


def organization_from(listed: Json, details: Mapping[str, Json]) -> Organization:
    """From the inventory, and the details by owner."""
    principals = [_principal(each) for each in details.values() if "Arn" in each]
    documents = {PolicyId(owner, name): each for owner in details for name, each in _documents(details[owner])}
    return Organization(
        tuple(listed),
        {each.arn: each for each in principals},
        {bucket: account for account, holds in listed.items() for bucket in holds["buckets"]},
        {name: policy_from(each, name) for name, each in documents.items()},
    )


def _principal(details: Json) -> Principal:
    arn, boundary = details["Arn"], details.get("PermissionsBoundary")
    return Principal(
        account_in(arn),
        "role" if "RoleName" in details else "user",
        name_in(arn),
        tuple(each["PolicyName"] for each in details["AttachedManagedPolicies"]),
        name_in(boundary["PermissionsBoundaryArn"]) if boundary else None,
    )


def _documents(details: Json) -> Iterator[tuple[str, Json]]:
    for key, name in (("Policy", BUCKET_POLICY), ("AssumeRolePolicyDocument", TRUST)):
        if key in details:
            yield name, details[key]
    for each in details.get("RolePolicyList") or details.get("UserPolicyList", ()):
        yield each["PolicyName"], each["PolicyDocument"]
    for each in details.get("Policies", ()):
        yield each["PolicyName"], each["PolicyVersionList"][0]["Document"]
    for each in details.get("ServiceControlPolicies", ()):
        yield each["Name"], each["Content"]
