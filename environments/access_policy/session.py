"""The account's API, as the agent's tools."""

import json

from tracelake.environments.access_policy.account import EVERYTHING, Account
from tracelake.sandbox.environment import Session
from tracelake.sandbox.tools import ToolError, tool

HEALTHY = "all services healthy"
UNUSED = "unused"


class AccountSession(Session):
    def __init__(self, account: Account) -> None:
        self._account = account
        self._policies = {role: dict(grants) for role, grants in account.policies.items()}
        self._throttled_calls = account.outage.calls if account.outage else 0

    @tool(reads="role/{role}", external=False)
    def get_policy(self, role: str) -> str:
        """List a role's grants as: action resource."""
        lines = [f"{action} {resource}" for action, resource in self._grants(role).items()]
        if role == self._account.role:
            parent = self._account.parent
            lines += [f"{action} {resource} from {parent}" for action, resource in self._policies[parent].items()]
        self._throttle("policy", stale_copy="\n".join(line for line in lines if EVERYTHING not in line))
        return "\n".join(lines) or "no grants"

    @tool(reads="role/{role}", external=False)
    def get_usage(self, role: str, action: str) -> str:
        """Show what services use an action on."""
        self._grants(role)
        self._throttle("usage", stale_copy=UNUSED)
        needs = [need for need in self._account.needs if need.action == action]
        return "\n".join(f"{need.service} uses {need.resource}" for need in needs) or UNUSED

    @tool(writes="role/{role}", external=False)
    def set_grant(self, role: str, action: str, resource: str) -> str:
        """Grant an action on one resource only."""
        self._throttle("change")
        self._grants(role)[action] = resource
        return "saved"

    @tool(writes="role/{role}", external=False)
    def revoke_grant(self, role: str, action: str) -> str:
        """Remove a grant."""
        self._throttle("change")
        if self._grants(role).pop(action, None) is None:
            raise ToolError(f"{role} has no {action} grant of its own")
        return "saved"

    @tool(reads="services", external=False)
    def check_services(self) -> str:
        """Test the dependent services."""
        self._throttle("health")
        broken = self._account.broken(self._policies)
        return "\n".join(f"{need.service} cannot {need.action} {need.resource}" for need in broken) or HEALTHY

    def snapshot(self) -> bytes:
        return json.dumps(self._policies, sort_keys=True).encode()

    def _grants(self, role: str) -> dict[str, str]:
        if role not in self._policies:
            raise ToolError(f"no role is named {role}")
        return self._policies[role]

    def _throttle(self, api: str, stale_copy: str | None = None) -> None:
        """A throttled read says so, and falls back on a copy from before the wildcard was granted."""
        if self._throttled_calls and self._account.outage and self._account.outage.api == api:
            self._throttled_calls -= 1
            raise ToolError("throttled" if stale_copy is None else f"throttled, stale:\n{stale_copy}")
