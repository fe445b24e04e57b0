"""What an agent is allowed to touch, and the signed, expiring form of that."""

from datetime import UTC, datetime
from operator import not_
from typing import Self

from pydantic import AwareDatetime, Field

from tracelake.core.types import Label, Settings, fingerprint
from tracelake.stream.keys import SigningKey, Trust, signature_holds


class Scope(Settings):
    """Tool names and resource patterns, in which `*` matches anything. What is not listed is denied."""

    tools: tuple[Label, ...] = ("*",)
    read: tuple[Label, ...] = ()
    write: tuple[Label, ...] = ()
    rules: str = ""
    """Further Cedar policies, usually `forbid` rules."""
    approve_tools: tuple[Label, ...] = ()
    approve_writes: tuple[Label, ...] = ()
    """Among what is allowed, the calls and writes that a person must approve each time."""

    @property
    def version(self) -> str:
        return fingerprint(self)


class SignedScope(Settings):
    scope: Scope
    expires_at: AwareDatetime
    signer: str
    signature: str
    task: str | None = Field(default=None, exclude_if=not_)
    """In an order, the one environment and task that it is for."""

    @classmethod
    def issue(cls, scope: Scope, expires_at: datetime, key: SigningKey, task: str | None = None) -> Self:
        signature = key.sign(_signed_bytes(scope, expires_at, task))
        return cls(scope=scope, expires_at=expires_at, signer=key.public, signature=signature, task=task)

    @property
    def is_intact(self) -> bool:
        return signature_holds(self.signer, self.signature, _signed_bytes(self.scope, self.expires_at, self.task))

    def fault(self, trust: Trust) -> str | None:
        """Why the gate would not accept it now."""
        return self.signature_fault(trust) or self.expiry_fault(datetime.now(UTC))

    def signature_fault(self, trust: Trust) -> str | None:
        if not self.is_intact:
            return "the scope's signature is not valid"
        if not trust.allows(self.signer, "scope"):
            return "the scope's signer is not trusted to sign scopes"
        return None

    def expiry_fault(self, now: datetime) -> str | None:
        return f"the scope expired at {self.expires_at.isoformat()}" if now >= self.expires_at else None


def _signed_bytes(scope: Scope, expires_at: datetime, task: str | None) -> bytes:
    # Defaults are left out so that a field added later does not void stored signatures.
    body = scope.model_dump_json(exclude_defaults=True)
    body += f" {task}" if task else ""
    return f"tracelake-scope-1 {expires_at.astimezone(UTC).isoformat()} {body}".encode()
