"""The gate: Cedar decides each call from a signed scope, and any doubt is a denial."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache

import cedarpy
from pydantic import BaseModel

from tracelake.core.errors import BadInput
from tracelake.sandbox.scope import Scope, SignedScope
from tracelake.sandbox.tools import Access, Tool
from tracelake.stream.episode_events import Decision
from tracelake.stream.keys import Trust

_SCHEMA = cedarpy.Schema.from_str("""
entity Agent;
entity Resource;
action call, read, write appliesTo {
  principal: Agent, resource: Resource, context: { tool: String, resource: String }
};
""")
APPROVED = "in scope, and a person approved it"
_NO_ENTITIES = cedarpy.Entities.from_json_str("[]")


@dataclass(frozen=True)
class Ruling:
    decision: Decision
    reason: str
    approved_writes: tuple[str, ...] = ()


Approver = Callable[[str], bool]
"""Shows a person a call, and says whether they agreed."""


class Gate:
    def __init__(self, signed: SignedScope | None, trust: Trust, approver: Approver | None = None) -> None:
        self._signed = signed
        self._approver = approver
        self._approved_writes: set[str] = set()
        self._signature_fault = signed.signature_fault(trust) if signed else None

    def rule_on(
        self, tool: Tool, arguments: BaseModel, now: datetime, touched: Sequence[Access] | None = None
    ) -> Ruling:
        """Allow only if the tool and all that it touches are in the scope. `touched` is that, with links followed."""
        if self._signed is None:
            return Ruling("deny", "there is no scope")
        try:
            accesses = [Access("call", tool.name), *(tool.accesses(arguments) if touched is None else touched)]
            fault = self._signature_fault or self._signed.expiry_fault(now)
            for access in accesses:
                fault = fault or _refusal_for(self._signed.scope, tool, access)
            if fault:
                return Ruling("deny", fault)
            alike = [Access("call", tool.approved_as)] if tool.approved_as else []
            # Through `shell`, or a hard link under another name, a call could change what a person has approved.
            if (self._approved_writes and not tool.read_only) or any(map(self._is_marked, [*accesses, *alike])):
                return self._ask(self._signed, f"{tool.name} {arguments.model_dump_json(indent=2)}", accesses, now)
        except Exception as error:
            return Ruling("deny", f"the gate could not decide: {error}")
        return Ruling("allow", "in scope")

    def note_success(self, ruling: Ruling) -> None:
        """An approved write that failed left other content there, which nobody approved."""
        self._approved_writes.update(ruling.approved_writes)

    def outside_scope(self, changed: Sequence[str]) -> list[str]:
        """The changed resources that the scope does not let the agent write, or not without approval."""
        return [
            resource
            for resource in changed
            if not self.permits(access := Access("write", resource))
            or (self._is_marked(access) and resource not in self._approved_writes)
        ]

    def permits(self, access: Access, tool: Tool | None = None) -> bool:
        if self._signed is None:
            return False
        scope = self._signed.scope
        return (_refusal_for(scope, tool, access) if tool else _refusal(scope, "", access)) is None

    def _is_marked(self, access: Access) -> bool:
        scope = self._signed.scope if self._signed else Scope()
        if not (scope.approve_tools or scope.approve_writes):
            return False
        return _refusal(Scope(tools=scope.approve_tools, write=scope.approve_writes), "", access) is None

    def _ask(self, signed: SignedScope, call: str, accesses: Sequence[Access], now: datetime) -> Ruling:
        touches = [f"It would {each.effect} {each.resource!r}." for each in accesses if each.effect != "call"]
        asked = time.monotonic()
        if not (self._approver and self._approver("\n".join([call, *touches]))):
            return Ruling("deny", "it needs a person's approval, and none was given")
        if fault := signed.expiry_fault(now + timedelta(seconds=time.monotonic() - asked)):
            return Ruling("deny", fault)
        marked = tuple(each.resource for each in accesses if each.effect == "write" and self._is_marked(each))
        return Ruling("allow", APPROVED, marked)


def _refusal_for(scope: Scope, tool: Tool, access: Access) -> str | None:
    """What a rule forbids to a tool, it forbids to the tools that can do the same."""
    if (refusal := _refusal(scope, tool.name, access)) or not (tool.approved_as and scope.rules):
        return refusal
    rules_alone = Scope(tools=("*",), read=("*",), write=("*",), rules=scope.rules)
    alike = Access("call", tool.approved_as) if access.effect == "call" else access
    refusal = _refusal(rules_alone, tool.approved_as, alike)
    return refusal and f"{refusal}; its rules for {tool.approved_as} hold for {tool.name} too"


@lru_cache(maxsize=4096)
def _refusal(scope: Scope, tool: str, access: Access) -> str | None:
    if ".." in access.resource.split("/"):
        return f"{access.resource} climbs out of its folder with '..'"
    request = {
        "principal": {"type": "Agent", "id": "agent"},
        "action": {"type": "Action", "id": access.effect},
        "resource": {"type": "Resource", "id": access.resource},
        "context": {"tool": tool, "resource": access.resource},
    }
    result = cedarpy.is_authorized(request, compile_scope(scope), _NO_ENTITIES, _SCHEMA)
    # Cedar skips a rule that raises, so Allow with errors may have skipped a forbid.
    if result.diagnostics.errors:
        return f"a rule could not be evaluated: {result.diagnostics.errors[0]}"
    return None if result.allowed else f"the scope does not allow {access.effect} on {access.resource}"


@lru_cache(maxsize=1024)
def compile_scope(scope: Scope) -> cedarpy.PolicySet:
    text = cedar_text(scope)
    result = cedarpy.validate_policies(text, _SCHEMA)
    if not result.validation_passed:
        raise BadInput(f"rules: not valid Cedar: {result.errors[0]}")
    return cedarpy.PolicySet.from_str(text)


def cedar_text(scope: Scope) -> str:
    permits = [
        f'permit (principal, action == Action::"{effect}", resource) '
        f'when {{ context.resource like "{_escape(pattern)}" }};'
        for effect, patterns in (("call", scope.tools), ("read", scope.read), ("write", scope.write))
        for pattern in patterns
    ]
    return "\n".join([*permits, scope.rules]).strip()


def _escape(pattern: str) -> str:
    return pattern.replace("\\", "\\\\").replace('"', '\\"')
