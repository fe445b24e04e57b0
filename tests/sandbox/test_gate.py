import re
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy_environment import ToySession

from tracelake.sandbox.gate import Gate
from tracelake.sandbox.scope import Scope, SignedScope
from tracelake.sandbox.tools import tools_of
from tracelake.stream.keys import SigningKey, Trust

KEY, WORKER = SigningKey(), SigningKey()
TRUST = Trust(key=[{"public": KEY.public, "roles": ["scope"]}, {"public": WORKER.public, "roles": ["worker"]}])
NOW = datetime(2030, 1, 1, tzinfo=UTC)
LATER = NOW + timedelta(hours=1)
PUT = tools_of(ToySession)["put"]
WORK = Scope(write=("work/*",))


def ruling(signed, path="work/a", now=NOW):
    return Gate(signed, TRUST).rule_on(PUT, PUT.arguments(path=path, text=""), now)


def issued(**scope):
    return SignedScope.issue(WORK.model_copy(update=scope), LATER, KEY)


def test_what_is_in_a_valid_scope_is_allowed():
    assert ruling(SignedScope.model_validate_json(issued().model_dump_json())).decision == "allow"


@pytest.mark.parametrize(
    ("signed", "reason"),
    [
        (None, "no scope"),
        (SignedScope.issue(WORK, NOW, KEY), "expired"),
        (SignedScope.issue(WORK, LATER, SigningKey()), "not trusted"),
        (SignedScope.issue(WORK, LATER, WORKER), "not trusted"),
        (issued(write=()).model_copy(update={"scope": WORK}), "not valid"),
        (SignedScope.issue(WORK, NOW, KEY).model_copy(update={"expires_at": LATER}), "not valid"),
        (issued().model_copy(update={"signature": "?"}), "not valid"),
        (issued().model_copy(update={"signature": "é"}), "not valid"),
        (issued(tools=("look",)), "call on put"),
        (issued(write=(), read=("work/*",)), "write on work/a"),
        (issued(rules='forbid (principal, action, resource) when { context.resource == "work/a" };'), "not allow"),
        (issued(rules="forbid (principal, action, resource) when { context.missing };"), "not valid Cedar"),
        (issued(rules="not cedar"), "could not decide"),
        # Valid against the schema, but it overflows, and Cedar then skips it and answers Allow.
        (issued(rules=f"forbid (principal, action, resource) when {{ {2**63 - 1} + 1 > 0 }};"), "not be evaluated"),
    ],
)
def test_the_gate_fails_closed(signed, reason):
    result = ruling(signed)
    assert result.decision == "deny"
    assert reason in result.reason


def test_dots_do_not_climb_out():
    assert ruling(issued(), "work/../etc").decision == "deny"


@given(st.text('ab/*"\\ };é', min_size=1, max_size=6), st.data())
def test_patterns_match_as_plain_globs_whatever_they_hold(pattern, data):
    expression = ".*".join(map(re.escape, pattern.split("*")))
    path = data.draw(st.text('ab/*"\\ };é\0\n', max_size=6) | st.just(pattern.replace("*", "b\n")))
    expected = "allow" if re.fullmatch(expression, path, re.DOTALL) else "deny"
    assert ruling(issued(write=(pattern,)), path).decision == expected


def test_a_scopes_version_leaves_out_expiry_and_signature():
    assert issued().scope.version == SignedScope.issue(WORK, NOW, WORKER).scope.version != Scope().version
