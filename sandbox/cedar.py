"""A scope as Cedar policies, and a call as a Cedar request."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import cedarpy

from tracelake.core.errors import BadInput
from tracelake.sandbox.scope import Scope
from tracelake.sandbox.tools import Access

_SCHEMA = cedarpy.Schema.from_str("""
entity Agent;
entity Resource;
action call, read, write appliesTo {
  principal: Agent, resource: Resource, context: { tool: String, resource: String }
};
""")
_NO_ENTITIES = cedarpy.Entities.from_json_str("[]")
_ARGUMENTS = {"left": {"Var": "context"}, "attr": "arguments"}
# Cedar would read an object with one of these keys as something else.
_ESCAPES = {"__entity", "__extn", "__expr"}


@dataclass(frozen=True)
class Policies:
    all: cedarpy.PolicySet
    by_name: cedarpy.PolicySet
    """Without the rules on arguments, for when there is no call to look at."""
    argument_rules: tuple[str, ...]
    """As Cedar's JSON."""
    argument_names: frozenset[str]

    def may_permit(self, tool: str) -> bool:
        """Whether a `permit` rule on arguments mentions the tool."""
        rules = map(json.loads, self.argument_rules)
        return any(each["effect"] == "permit" and {"Value": tool} in _parts(each) for each in rules)


@lru_cache(maxsize=1024)
def compile_scope(scope: Scope) -> Policies:
    """Arguments have no schema here, so a rule on them is checked without them, and on each call."""
    text = by_name = cedar_text(scope)
    rules: dict[str, Any] = {}
    if "arguments" in scope.rules:
        try:
            parsed = json.loads(cedarpy.policies_to_json_str(text))
        except ValueError as error:
            raise BadInput(f"rules: not valid Cedar: {error}") from None
        rules = {name: each for name, each in parsed["staticPolicies"].items() if _ARGUMENTS in _parts(each)}
        others = {name: each for name, each in parsed["staticPolicies"].items() if name not in rules}
        by_name = cedarpy.policies_from_json_str(json.dumps(parsed | {"staticPolicies": others}))
    if not (result := cedarpy.validate_policies(by_name, _SCHEMA)).validation_passed:
        raise BadInput(f"rules: not valid Cedar: {result.errors[0]}")
    parts = [each for each in _parts(list(rules.values())) if "attr" in each]
    if odd := {each["attr"] for each in parts if each["left"] == {"Var": "context"}} - {
        "tool",
        "resource",
        "arguments",
    }:
        raise BadInput(f"rules: not valid Cedar: context has no {min(odd)!r}")
    names = frozenset(each["attr"] for each in parts if each["left"] == {".": _ARGUMENTS})
    sets = map(cedarpy.PolicySet.from_str, (text, by_name))
    return Policies(next(sets), next(sets), tuple(map(json.dumps, rules.values())), names)


def cedar_text(scope: Scope) -> str:
    permits = [
        f'permit (principal, action == Action::"{effect}", resource) '
        f'when {{ context.resource like "{_escape(pattern)}" }};'
        for effect, patterns in (("call", scope.tools), ("read", scope.read), ("write", scope.write))
        for pattern in patterns
    ]
    return "\n".join([*permits, scope.rules]).strip()


def refusal(scope: Scope, tool: str, access: Access, arguments: Mapping[str, object] | None = None) -> str | None:
    if arguments is None:
        return _by_name(scope, tool, access)
    # `like` compares text, so "/srv/../etc" is like "/srv/*".
    for name in sorted(compile_scope(scope).argument_names & arguments.keys()):
        if any(".." in each.replace("\\", "/").split("/") for each in _texts(arguments[name])):
            return f"the argument {name} climbs out of its folder with '..'"
    return _decide(scope, tool, access, {"arguments": _as_cedar(arguments)})


@lru_cache(maxsize=4096)
def _by_name(scope: Scope, tool: str, access: Access) -> str | None:
    return _decide(scope, tool, access, {})


def _decide(scope: Scope, tool: str, access: Access, more: dict[str, object]) -> str | None:
    if ".." in access.resource.split("/"):
        return f"{access.resource} climbs out of its folder with '..'"
    request = {
        "principal": {"type": "Agent", "id": "agent"},
        "action": {"type": "Action", "id": access.effect},
        "resource": {"type": "Resource", "id": access.resource},
        "context": {"tool": tool, "resource": access.resource, **more},
    }
    policies = compile_scope(scope)
    result = cedarpy.is_authorized(
        request, policies.all if more else policies.by_name, _NO_ENTITIES, None if more else _SCHEMA
    )
    # Cedar skips a rule that raises, so Allow with errors may have skipped a forbid.
    if result.diagnostics.errors:
        return f"a rule could not be evaluated: {result.diagnostics.errors[0]}"
    if result.allowed:
        return None
    why = " with these arguments" if more and not _by_name(scope, tool, access) else ""
    return f"the scope does not allow {access.effect} on {access.resource}{why}"


def _as_cedar(value: Any) -> object:
    """Cedar has no null and no fractions. A fraction becomes text, so that comparing it is an error and a denial."""
    if isinstance(value, Mapping):
        if not _ESCAPES.isdisjoint(value):
            raise ValueError("an argument has a key that Cedar reserves")
        return {name: _as_cedar(each) for name, each in value.items() if each is not None}
    if isinstance(value, list):
        return [_as_cedar(each) for each in value if each is not None]
    if isinstance(value, bool | str):
        return value
    return int(value) if abs(value) < 2**63 and value == int(value) else str(value)


def _parts(value: object) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _parts(each)


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _texts(each)


def _escape(pattern: str) -> str:
    return pattern.replace("\\", "\\\\").replace('"', '\\"')
