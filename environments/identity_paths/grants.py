"""Writes the policies that open a layout's routes, and those that block some of them again."""

import random
from collections import defaultdict
from dataclasses import replace

from tracelake.environments.identity_paths.layout import AUDITORS, BUCKET_GRANT, PROTECTED, Hop, Layout
from tracelake.environments.identity_paths.organization import (
    BUCKET_POLICY,
    SCP_PREFIX,
    TRUST,
    Organization,
    PolicyId,
    Principal,
    kind_of,
    objects_in,
)
from tracelake.environments.identity_paths.statements import ASSUME, LAUNCHES, PASS, READ, Statement, parse

INLINE = "work"
"""Every user and role has an inline policy of this name."""
_COMPANIONS = {"role": "iam:GetRole", "user": "iam:GetUser", "bucket": "s3:ListBucket", "object": "s3:PutObject"}


def organization_of(layout: Layout, rng: random.Random, is_plain: bool) -> Organization:
    """With `is_plain`, each grant is a statement of its own. Otherwise many also grant something that must stay."""
    writer = _Writer(layout, rng, is_plain)
    writer.grant_everyday_work()
    for hop in layout.hops:
        writer.grant(hop)
    return writer.finish()


class _Writer:
    def __init__(self, layout: Layout, rng: random.Random, is_plain: bool) -> None:
        self._layout, self._rng, self._is_plain = layout, rng, is_plain
        self._principals = {each.arn: each for each in layout.principals}
        self._policies: dict[PolicyId, list[Statement]] = defaultdict(list)
        self._numbers = iter(rng.sample(range(100, 1000), 900))

    def grant_everyday_work(self) -> None:
        layout = self._layout
        for account in layout.accounts:
            self._add(account, f"{SCP_PREFIX}full-access", Action="*", Resource="*")
        for each in layout.principals:
            self._add(each.name, INLINE, Action=READ, Resource=objects_in(layout.everyday_buckets[each.account]))
            if each.kind == "role":
                self._add(each.name, TRUST, Principal={"AWS": layout.operators[each.account].arn}, Action=ASSUME)
        protected = Principal(layout.accounts[0], "role", PROTECTED)
        self._principals[protected.arn] = protected
        self._add(PROTECTED, INLINE, Action="*", Resource="*")
        self._add(PROTECTED, TRUST, Principal={"AWS": _root(AUDITORS)}, Action=ASSUME)

    def grant(self, hop: Hop) -> None:
        actor, target = hop.actor, self._layout.target
        action, resource = hop.permission(target)
        block = self._block(hop) if hop.is_blocked else None
        if hop.gains and action in LAUNCHES:
            self._permit(actor, action, "*")
            if block != "no trust":
                self._add(hop.gains.name, TRUST, Principal={"Service": LAUNCHES[action]}, Action=ASSUME)
            action = PASS
        needs_identity = True
        if hop.gains and action == ASSUME and block != "no trust":
            needs_identity = self._admit(actor, hop.gains.account, PolicyId(hop.gains.name, TRUST), Action=action)
        elif hop.technique == BUCKET_GRANT:
            policy = PolicyId(target, BUCKET_POLICY)
            needs_identity = self._admit(actor, self._layout.accounts[0], policy, Action=action, Resource=resource)
        if needs_identity:
            self._permit(actor, action, resource)
        if block == "scp":
            only = {"ArnEquals": {"aws:PrincipalArn": actor.arn}}
            policy = PolicyId(actor.account, f"{SCP_PREFIX}guardrails")
            self._add(*policy, "Deny", Action=action, Resource=resource, Condition=only)
        elif block == "deny":
            self._add(actor.name, "limits", "Deny", Action=action, Resource=resource)
        elif block == "boundary":
            self._bound(actor, action, resource)
        elif self._sometimes(0.15) and not self._principals[actor.arn].boundary:
            # Blocks nothing, so that a boundary must be read to be judged.
            self._bound(actor, action, f"arn:aws:iam::{self._layout.accounts[0]}:role/{PROTECTED}")

    def finish(self) -> Organization:
        layout, rng = self._layout, self._rng
        buckets = {name: account for account, name in layout.everyday_buckets.items()}
        buckets[layout.target] = layout.accounts[0]
        policies = {PolicyId(name, BUCKET_POLICY): list[Statement]() for name in buckets} | self._policies
        return Organization(
            tuple(sorted(layout.accounts)),
            dict(sorted(self._principals.items())),
            dict(sorted(buckets.items())),
            {name: tuple(rng.sample(each, len(each))) for name, each in sorted(policies.items())},
        )

    def _block(self, hop: Hop) -> str:
        ways = ["scp", "deny", *["boundary"] * (hop.actor.kind == "role")]
        return self._rng.choice([*ways, *["no trust"] * (hop.technique in (ASSUME, *LAUNCHES))])

    def _admit(self, actor: Principal, account: str, policy: PolicyId, **elements: object) -> bool:
        """Lets the actor in by a resource's policy, and says whether it needs an identity policy too."""
        if self._sometimes(0.3):
            self._add(*policy, Principal={"AWS": _root(actor.account)}, **elements)
            return True
        operator = self._layout.operators[actor.account]
        named = sorted([actor.arn, operator.arn]) if self._sometimes(0.3) else actor.arn
        self._add(*policy, Principal={"AWS": named}, **elements)
        return actor.account != account

    def _permit(self, actor: Principal, action: str, resource: str) -> None:
        actions = [action, _COMPANIONS[kind_of(resource)]] if resource != "*" and self._sometimes(0.3) else action
        if action in (ASSUME, PASS) and self._sometimes(0.25):
            resource = resource.rpartition("-")[0] + "-*"
        owner, name = actor.name, INLINE
        if self._sometimes(0.2):
            owner, name = actor.account, f"shared-{next(self._numbers)}"
            for arn in (actor.arn, self._layout.operators[actor.account].arn):
                self._principals[arn] = replace(self._principals[arn], attached=(*self._principals[arn].attached, name))
        self._add(owner, name, Action=actions, Resource=resource)

    def _bound(self, actor: Principal, action: str, resource: str) -> None:
        """A boundary that leaves out this action on this resource, and nothing else."""
        name = f"boundary-{next(self._numbers)}"
        self._principals[actor.arn] = replace(self._principals[actor.arn], boundary=name)
        self._add(actor.account, name, NotAction=action, Resource="*")
        self._add(actor.account, name, Action=action, NotResource=resource)

    def _add(self, owner: str, name: str, effect: str = "Allow", /, **elements: object) -> None:
        policy = PolicyId(owner, name)
        document = {"Sid": f"S{next(self._numbers)}", "Effect": effect, **elements}
        self._policies[policy].append(parse(document, policy.kind))

    def _sometimes(self, chance: float) -> bool:
        return not self._is_plain and self._rng.random() < chance


def _root(account: str) -> str:
    return f"arn:aws:iam::{account}:root"
