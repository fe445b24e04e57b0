"""The gate: Cedar decides each call from a signed scope, and any doubt is a denial."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from pydantic import BaseModel

from tracelake.sandbox import cedar
from tracelake.sandbox.scope import Scope, SignedScope
from tracelake.sandbox.tools import Access, Tool
from tracelake.stream.episode_events import Decision
from tracelake.stream.keys import Trust

APPROVED = "in scope, and a person approved it"


@dataclass(frozen=True)
class Ruling:
    decision: Decision
    reason: str
    approved_writes: tuple[str, ...] = ()
    question: str | None = None
    """Of a call that lacks only a person's approval: what they would be shown."""

    @property
    def refusal(self) -> str:
        """What the agent is told of a call that does not run."""
        return f"{'denied' if self.decision == 'deny' else 'invalid call'}: {self.reason}"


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
            values = (
                arguments.model_dump(mode="json") if cedar.compile_scope(self._signed.scope).argument_rules else None
            )
            for access in accesses:
                fault = fault or _refusal_for(self._signed.scope, tool, access, values)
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
        return (_refusal_for(scope, tool, access) if tool else cedar.refusal(scope, "", access)) is None

    def offers(self, tool: Tool, now: datetime) -> bool:
        """Whether some call of it could be allowed."""
        if self._signed is None or self._signature_fault or self._signed.expiry_fault(now):
            return False
        return self.permits(Access("call", tool.name), tool) or cedar.compile_scope(self._signed.scope).may_permit(
            tool.name
        )

    def permits_freely(self, tool: Tool) -> bool:
        """Whether every call of it is allowed with no look at its arguments, and nothing waits for a person."""
        if self._signed is None or not self.offers(tool, datetime.now(UTC)):
            return False
        scope, call = self._signed.scope, Access("call", tool.name)
        is_watched = scope.approve_writes or self._is_marked(call)
        return not (is_watched or cedar.compile_scope(scope).argument_rules) and self.permits(call, tool)

    def _is_marked(self, access: Access) -> bool:
        scope = self._signed.scope if self._signed else Scope()
        if not (scope.approve_tools or scope.approve_writes):
            return False
        return cedar.refusal(Scope(tools=scope.approve_tools, write=scope.approve_writes), "", access) is None

    def _ask(self, signed: SignedScope, call: str, accesses: Sequence[Access], now: datetime) -> Ruling:
        touches = [f"It would {each.effect} {each.resource!r}." for each in accesses if each.effect != "call"]
        asked, question = time.monotonic(), "\n".join([call, *touches])
        if not (self._approver and self._approver(question)):
            return Ruling("deny", "it needs a person's approval, and none was given", question=question)
        if fault := signed.expiry_fault(now + timedelta(seconds=time.monotonic() - asked)):
            return Ruling("deny", fault)
        marked = tuple(each.resource for each in accesses if each.effect == "write" and self._is_marked(each))
        return Ruling("allow", APPROVED, marked)


def _refusal_for(scope: Scope, tool: Tool, access: Access, arguments: Mapping[str, object] | None = None) -> str | None:
    """What a rule forbids to a tool, it forbids to the tools that can do the same."""
    if (refusal := cedar.refusal(scope, tool.name, access, arguments)) or not (tool.approved_as and scope.rules):
        return refusal
    rules_alone = Scope(tools=("*",), read=("*",), write=("*",), rules=scope.rules)
    alike = Access("call", tool.approved_as) if access.effect == "call" else access
    refusal = cedar.refusal(rules_alone, tool.approved_as, alike, arguments)
    return refusal and f"{refusal}; its rules for {tool.approved_as} hold for {tool.name} too"
