"""Who signs a task's scope: the process that plays it, or for a worker the learner that gave the order."""

from datetime import datetime, timedelta

from pydantic import ValidationError

from tracelake.core.errors import TracelakeError
from tracelake.core.files import validated
from tracelake.sandbox.environment import Task
from tracelake.sandbox.scope import Scope, SignedScope
from tracelake.stream.control_events import Assignment
from tracelake.stream.episode_events import EpisodeStarted
from tracelake.stream.event import Event
from tracelake.stream.home import Home
from tracelake.stream.keys import Trust

# Running out of time must end an episode as truncated, before an expired scope could make it a violation.
_MARGIN = timedelta(hours=1)
# Machines' clocks differ, and an ordered scope is of use for its one task only.
_ORDERED_MARGIN = timedelta(days=1)


def with_signed_scope(home: Home, assignment: Assignment, scope: Scope, deadline: datetime) -> Assignment:
    signed = SignedScope.issue(scope, deadline + _ORDERED_MARGIN, home.key, _task_name(assignment))
    return assignment.model_copy(update={"scope": signed.model_dump(mode="json")})


def scope_for(home: Home, task: Task, assignment: Assignment, deadline: datetime) -> SignedScope:
    """It raises where the gate would deny every call, and the policy be blamed."""
    if assignment.scope is None:
        home.require_role("scope", "playing a task")
        return SignedScope.issue(task.scope, deadline + _MARGIN, home.key)
    signed = validated(SignedScope, assignment.scope, "the order's scope")
    if fault := signed.signature_fault(home.trust):
        raise TracelakeError(fault)
    if signed.expiry_fault(deadline + _MARGIN):
        raise TracelakeError("the order's scope would expire during the episode; is this machine's clock far ahead?")
    return signed


def has_its_scope(first: Event, started: EpisodeStarted, trust: Trust) -> bool:
    """A machine that may not sign scopes must have played under one that was signed for that very task."""
    if trust.ever_allowed(first.signer, "scope"):
        return True
    try:
        signed = SignedScope.model_validate(started.scope)
    except ValidationError:
        return False
    return signed.task == _task_name(started) and signed.is_intact and trust.ever_allowed(signed.signer, "scope")


def _task_name(played: Assignment | EpisodeStarted) -> str:
    return f"{played.environment}/{played.task_id}"
