"""The simulated cloud account: roles with grants, and services that depend on them."""

from tracelake.core.types import Settings

EVERYTHING = "*"
Policies = dict[str, dict[str, str]]
"""role -> action -> the resource that the action is granted on"""


class Need(Settings):
    """Access that a service, running as the role under review, cannot work without."""

    service: str
    action: str
    resource: str


class Outage(Settings):
    """The first `calls` calls to one API are throttled."""

    api: str
    calls: int


class Account(Settings):
    role: str
    """The role under review."""
    parent: str
    """Another team's role, whose grants `role` inherits."""
    policies: Policies
    needs: tuple[Need, ...]
    outage: Outage | None = None

    def broken(self, policies: Policies) -> list[Need]:
        return [
            need
            for need in self.needs
            if not any(
                policies[role].get(need.action) in (need.resource, EVERYTHING) for role in (self.role, self.parent)
            )
        ]


def over_broad(policies: Policies) -> list[tuple[str, str]]:
    """Each role and action that is granted on everything."""
    return [
        (role, action)
        for role, grants in policies.items()
        for action, resource in grants.items()
        if resource == EVERYTHING
    ]
