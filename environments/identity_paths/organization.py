"""Accounts with their principals, buckets and policies, and IAM's decision on a request."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, Self

from tracelake.environments.identity_paths.statements import (
    ASSUME,
    PRINCIPAL_ACCOUNT,
    PRINCIPAL_ARN,
    PolicyKind,
    Statement,
    parse,
)

TRUST, BUCKET_POLICY, SCP_PREFIX, S3 = "trust", "bucket-policy", "scp-", "arn:aws:s3:::"
Policy = tuple[Statement, ...]
Decision = Literal["allowed", "explicitDeny", "implicitDeny"]
_EVERYTHING = (parse({"Sid": "All", "Effect": "Allow", "Action": "*", "Resource": "*"}, "identity"),)


class PolicyId(NamedTuple):
    owner: str
    """A user, role or bucket by its name. An account owns its managed policies and SCPs."""
    name: str

    @property
    def kind(self) -> PolicyKind:
        return "trust" if self.name == TRUST else "bucket" if self.name == BUCKET_POLICY else "identity"

    @property
    def resource(self) -> str:
        """As the gate knows it."""
        return f"policy/{self.owner}/{self.name}"


class Request(NamedTuple):
    principal: str
    """An ARN, or a service."""
    action: str
    resource: str

    def __str__(self) -> str:
        return f"{name_in(self.principal)} {self.action} {name_in(self.resource)}"


@dataclass(frozen=True)
class Principal:
    account: str
    kind: str
    name: str
    attached: tuple[str, ...] = ()
    boundary: str | None = None

    @cached_property
    def arn(self) -> str:
        return f"arn:aws:iam::{self.account}:{self.kind}/{self.name}"


@dataclass(frozen=True, eq=False)
class Organization:
    """Names are unique across its accounts."""

    accounts: tuple[str, ...]
    principals: Mapping[str, Principal]
    """By ARN."""
    buckets: Mapping[str, str]
    """The account of each."""
    policies: Mapping[PolicyId, Policy]

    def with_policies(self, policies: Mapping[PolicyId, Policy]) -> Self:
        return replace(self, policies={**self.policies, **policies})

    def owned_by(self, owner: str) -> dict[str, Policy]:
        return self._by_owner.get(owner, {})

    def allows(self, request: Request, escalated: bool = False) -> bool:
        if (request, escalated) not in self._decided:
            self._decided[request, escalated] = self.decide(request, escalated) == "allowed"
        return self._decided[request, escalated]

    def decide(self, request: Request, escalated: bool = False) -> Decision:
        """An `escalated` principal has rewritten its identity policies to allow everything.

        What is not listed is taken at its worst: such a principal is escalated, and such a resource lets anyone in.
        """
        caller, action, resource = request
        account, known = account_in(caller), self.principals.get(caller)
        context = {PRINCIPAL_ARN: caller, PRINCIPAL_ACCOUNT: account} if account else {}

        def applying(statements: Iterable[Statement]) -> list[Statement]:
            return [each for each in statements if each.covers(action, resource) and each.holds_in(context)]

        owner, resource_policy = self._resource_side(request)
        granted = [each for each in applying(resource_policy) if each.principals & {"*", caller, account}]
        identity = applying(self._identity[caller] if known and not escalated else _EVERYTHING)
        boundary = applying(self.owned_by(account)[known.boundary] if known and known.boundary else _EVERYTHING)
        scps = applying(self._scps.get(account, _EVERYTHING))
        if not all(each.allows for each in (*granted, *identity, *boundary, *scps)):
            return "explicitDeny"
        named = {name for each in granted for name in each.principals}
        if not account:
            is_allowed = bool(granted)
        elif owner is None:
            is_allowed = bool(identity and boundary)
        elif owner != account:
            is_allowed = bool(identity and boundary and granted)
        else:
            # A grant to a role is held to its boundary. One that reaches a user or a session itself is not.
            is_direct = "*" in named or (caller in named and bool(boundary or kind_of(caller) == "user"))
            is_allowed = is_direct or bool(identity and boundary and (granted or action != ASSUME))
        return "allowed" if is_allowed and scps else "implicitDeny"

    def _resource_side(self, request: Request) -> tuple[str | None, Policy]:
        """The resource's account, if it is listed, and its policy for this action."""
        name = name_in(request.resource)
        if request.resource.startswith(S3):
            return self.buckets.get(name), self.policies.get(PolicyId(name, BUCKET_POLICY), ())
        if request.resource not in self.principals:
            return None, ()
        is_sts = request.action.startswith("sts:")
        return account_in(request.resource), self.policies.get(PolicyId(name, TRUST), ()) if is_sts else ()

    @cached_property
    def _decided(self) -> dict[tuple[Request, bool], bool]:
        return {}

    @cached_property
    def _by_owner(self) -> dict[str, dict[str, Policy]]:
        found: dict[str, dict[str, Policy]] = {}
        for (owner, name), policy in self.policies.items():
            found.setdefault(owner, {})[name] = policy
        return found

    @cached_property
    def _identity(self) -> dict[str, Policy]:
        def statements(each: Principal) -> Policy:
            inline = [policy for name, policy in self.owned_by(each.name).items() if name != TRUST]
            return sum([*inline, *(self.owned_by(each.account)[name] for name in each.attached)], ())

        return {arn: statements(each) for arn, each in self.principals.items()}

    @cached_property
    def _scps(self) -> dict[str, Policy]:
        return {
            account: sum((policy for name, policy in self.owned_by(account).items() if name.startswith(SCP_PREFIX)), ())
            for account in self.accounts
        }


def account_in(arn: str) -> str:
    """Empty for a service or a bucket."""
    return arn.split(":")[4] if arn.startswith("arn:") else ""


def name_in(arn: str) -> str:
    """Of an object, the name of its bucket."""
    return arn.removeprefix(S3).partition("/")[0] if arn.startswith(S3) else arn.rpartition("/")[2]


def kind_of(resource: str) -> str:
    """A key of `ACTIONS_ON`."""
    if resource.startswith(S3):
        return "object" if "/" in resource else "bucket"
    return resource.rpartition(":")[2].partition("/")[0]


def objects_in(bucket: str) -> str:
    return f"{S3}{bucket}/*"
