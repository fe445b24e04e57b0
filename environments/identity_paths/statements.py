"""The subset of IAM's policy language that is evaluated. Anything else is refused by name.

A wildcard may only end a value. Two such patterns are then either disjoint or one holds the other, which is what
lets `comparison.py` decide exactly whether a change grants anything.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from tracelake.core.errors import BadInput

ASSUME, PASS, REWRITE_TRUST = "sts:AssumeRole", "iam:PassRole", "iam:UpdateAssumeRolePolicy"
READ, REWRITE_BUCKET, CREATE_KEY = "s3:GetObject", "s3:PutBucketPolicy", "iam:CreateAccessKey"
PUT_POLICY = {"role": "iam:PutRolePolicy", "user": "iam:PutUserPolicy"}
LAUNCHES = {"lambda:CreateFunction": "lambda.amazonaws.com", "ec2:RunInstances": "ec2.amazonaws.com"}
"""Each with the service that then assumes the role which was passed."""
ACTIONS_ON = {
    "role": (ASSUME, PASS, REWRITE_TRUST, PUT_POLICY["role"], "iam:GetRole"),
    "user": (CREATE_KEY, PUT_POLICY["user"], "iam:GetUser"),
    "bucket": (REWRITE_BUCKET, "s3:ListBucket"),
    "object": (READ, "s3:PutObject"),
    "*": tuple(LAUNCHES),
}
ACTIONS = tuple(action for actions in ACTIONS_ON.values() for action in actions)
PRINCIPAL_ARN, PRINCIPAL_ACCOUNT = "aws:principalarn", "aws:principalaccount"
PolicyKind = Literal["identity", "trust", "bucket"]
"""Boundaries and SCPs have the form of identity policies."""

_NAME = r"[A-Za-z0-9_+=,.@-]"
_IAM = r"arn:aws:iam::[0-9]{12}:"
_IDENTITIES = rf"{_IAM}(role|user)/({_NAME}+\*?|\*)"
_RESOURCE = rf"\*|{_IDENTITIES}|arn:aws:s3:::(\*|[a-z0-9.-]+(\*|/\*|/({_NAME}|/)+\*?)?)"
_PRINCIPALS = {
    "AWS": rf"\*|[0-9]{{12}}|{_IAM}(root|(role|user)/{_NAME}+)",
    "Service": "|".join(map(re.escape, LAUNCHES.values())),
}
_CONDITION_VALUES = {PRINCIPAL_ARN: _IDENTITIES, PRINCIPAL_ACCOUNT: "[0-9]{12}"}
_OPERATOR = re.compile(r"(String|Arn)(Not)?(Equals|Like)")
_ELEMENTS: dict[PolicyKind, set[str]] = {
    "identity": {"Resource", "NotResource"},
    "trust": {"Principal"},
    "bucket": {"Principal", "Resource", "NotResource"},
}


class Patterns:
    """Holds a value that matches any of them, or if negated one that matches none."""

    def __init__(self, values: list[str], negated: bool = False) -> None:
        self.values, self.negated = frozenset(values), negated
        self._prefixes = tuple(each[:-1] for each in values if each.endswith("*"))

    def __contains__(self, value: str) -> bool:
        return (value in self.values or value.startswith(self._prefixes)) != self.negated


@dataclass(frozen=True)
class Statement:
    document: Mapping[str, Any]
    actions: Patterns = field(compare=False)
    """In lower case, as IAM ignores an action's case."""
    resources: Patterns = field(compare=False)
    principals: frozenset[str] = field(compare=False)
    """ARNs, services, account ids and `*`."""
    conditions: tuple[tuple[str, Patterns], ...] = field(compare=False)

    @property
    def sid(self) -> str:
        return str(self.document["Sid"])

    @property
    def allows(self) -> bool:
        return bool(self.document["Effect"] == "Allow")

    @cached_property
    def values(self) -> frozenset[str]:
        return self.principals.union(
            self.actions.values, self.resources.values, *(v.values for _, v in self.conditions)
        )

    def covers(self, action: str, resource: str) -> bool:
        return action.lower() in self.actions and resource in self.resources

    def holds_in(self, context: Mapping[str, str]) -> bool:
        return all(context[key] in values if key in context else values.negated for key, values in self.conditions)


def parse(document: Mapping[str, Any], kind: PolicyKind) -> Statement:
    if unknown := document.keys() - {"Sid", "Effect", "Action", "NotAction", "Condition", *_ELEMENTS[kind]}:
        raise BadInput(f"{min(unknown)} is not supported in {kind} policies")
    if not isinstance(sid := document.get("Sid"), str) or not re.fullmatch("[A-Za-z0-9]+", sid):
        raise BadInput("Sid: expected letters and digits")
    if document.get("Effect") not in ("Allow", "Deny"):
        raise BadInput("Effect: expected Allow or Deny")
    element = _one_of(document, "Action")
    actions = Patterns([_action(element, each) for each in _texts(element, document[element])], element != "Action")
    resources = Patterns(["*"])
    if kind != "trust":
        element = _one_of(document, "Resource")
        expected = "*, or the ARN of a role, user, bucket or object, with a wildcard only at the end of its name"
        resources = Patterns(_matching(element, document[element], _RESOURCE, expected), element != "Resource")
    principals = frozenset[str]() if kind == "identity" else _principals(document.get("Principal"))
    conditions = _conditions(document["Condition"]) if "Condition" in document else ()
    return Statement(document, actions, resources, principals, conditions)


def _one_of(document: Mapping[str, Any], element: str) -> str:
    if (element in document) == (f"Not{element}" in document):
        raise BadInput(f"expected either {element} or Not{element}")
    return element if element in document else f"Not{element}"


def _texts(place: str, value: object) -> list[str]:
    values: list[Any] = value if isinstance(value, list) else [value]
    if not values or not all(isinstance(each, str) for each in values):
        raise BadInput(f"{place}: expected a string or a list of strings")
    return values


def _matching(place: str, value: object, form: str, expected: str) -> list[str]:
    for each in (values := _texts(place, value)):
        if not re.fullmatch(form, each):
            raise BadInput(f"{place}: {each!r} is not supported; expected {expected}")
    return values


def _entries(place: str, value: object) -> list[tuple[str, object]]:
    if not isinstance(value, dict) or not value:
        raise BadInput(f"{place}: expected an object that is not empty")
    return list(value.items())


def _action(place: str, action: str) -> str:
    patterns = Patterns([action.lower()])
    if not (re.fullmatch(r"\*|[a-zA-Z0-9]+:[a-zA-Z]*\*?", action) and any(a.lower() in patterns for a in ACTIONS)):
        raise BadInput(f"{place}: {action!r} is not supported; the actions are {', '.join(ACTIONS)}")
    return action.lower()


def _principals(element: object) -> frozenset[str]:
    found: list[str] = []
    for kind, value in _entries("Principal", {"AWS": "*"} if element == "*" else element):
        if kind not in _PRINCIPALS:
            raise BadInput(f"Principal: {kind} is not supported; expected AWS or Service")
        expected = "*, an account, a user or a role" if kind == "AWS" else " or ".join(LAUNCHES.values())
        found += _matching(f"Principal.{kind}", value, _PRINCIPALS[kind], expected)
    return frozenset(each.split(":")[4] if each.endswith(":root") else each for each in found)


def _conditions(element: object) -> tuple[tuple[str, Patterns], ...]:
    found = []
    for name, keys in _entries("Condition", element):
        if not (operator := _OPERATOR.fullmatch(name)):
            raise BadInput(f"Condition: {name} is not supported; expected String or Arn, (Not)Equals or (Not)Like")
        for key, value in _entries(f"Condition.{name}", keys):
            place, form = f"Condition.{name}.{key}", _CONDITION_VALUES.get(key.lower())
            if not form or (operator[1] == "Arn" and key.lower() != PRINCIPAL_ARN):
                raise BadInput(f"{place} is not supported; the keys are aws:PrincipalArn and aws:PrincipalAccount")
            values = _matching(place, value, form, "an account id, or a user's or role's ARN, as the key needs")
            if (operator[1], operator[3]) == ("String", "Equals") and any("*" in each for each in values):
                raise BadInput(f"{place}: a wildcard is not supported here; use a Like operator")
            found.append((key.lower(), Patterns(values, bool(operator[2]))))
    return tuple(found)
