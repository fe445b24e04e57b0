"""Showing in the jail that a commit's tests fail before it and pass after it, every time."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tracelake.environments.from_git.drops import Unfit
from tracelake.environments.from_git.fix import NO_CHANGE, Fix
from tracelake.environments.outcomes import Outcomes, run_suite
from tracelake.environments.repository import tests_left_alone
from tracelake.sandbox.final_state import FinalState
from tracelake.sandbox.jail.supervision import Result


@dataclass(frozen=True)
class Proof:
    due: Outcomes
    """What a solution must pass."""
    fixed_tests: frozenset[str]
    """Those of them that fail without the fix."""
    set_aside: tuple[str, ...]
    """Tests of the workspace that fail with the fix. With them, `check` could never pass."""


def prove(fix: Fix, repeats: int) -> Proof:
    fixed = fix.fixed_state()
    if not (alone := tests_left_alone(fix.start, fixed)).passed:
        raise Unfit("reference fails", alone.detail)
    after = [_finished(fix.hidden_outcomes(fixed), "after")]
    if not after[0].passed:
        raise Unfit("tests fail after the fix", _why_they_fail(fix, fixed, []))
    before = [_finished(fix.hidden_outcomes(NO_CHANGE), "before")]
    if not (fixed_tests := after[0].passed - before[0].passed):
        changed = {name for name, entry in fix.hidden.items() if fix.start.get(name) != entry}
        if failing := sorted(changed.intersection(each.partition("::")[0] for each in after[0].failed)):
            raise Unfit("tests fail after the fix", _why_they_fail(fix, fixed, failing))
        raise Unfit("tests pass before the fix")
    for _ in range(repeats - 1):
        after.append(_finished(fix.hidden_outcomes(fixed), "after"))
        before.append(_finished(fix.hidden_outcomes(NO_CHANGE), "before"))
    always = frozenset.intersection(*(each.passed for each in after))
    unsteady = fixed_tests - always | fixed_tests & frozenset().union(*(each.passed for each in before))
    # A test whose id changes from run to run passes under a new name each time. It is not flaky, but of no use.
    renamed = {each for each in unsteady if not any(each in run.passed | run.failed for run in (*after[1:], *before))}
    if unsteady - renamed or fixed_tests == renamed:
        raise Unfit("flaky", min(unsteady - renamed or unsteady))
    fixed_tests -= renamed
    steady = always.intersection(*(each.passed for each in before))
    due = Outcomes(passed=steady | fixed_tests, patched=frozenset().union(*(each.patched for each in after)))
    flaky = frozenset().union(*(each.failed for each in after)) & frozenset().union(*(each.passed for each in after))
    return Proof(due, fixed_tests, _set_aside(fix, fixed, flaky))


def _finished(outcomes: Outcomes, when: str) -> Outcomes:
    if outcomes.fault:
        raise Unfit("tests do not finish", f"{when} the fix: {outcomes.fault}")
    return outcomes


def _set_aside(fix: Fix, fixed: FinalState, flaky: frozenset[str]) -> tuple[str, ...]:
    with fix.workspace().open() as jail:
        fixed.apply(jail)
        failed = _finished(run_suite(jail, "", {}), "the old tests, after").failed
    set_aside = tuple(sorted({re.sub(r"(::.*?)\[.*", r"\1", each) for each in failed | flaky}))
    with fix.workspace(set_aside).open() as jail:
        fixed.apply(jail)
        if not (result := jail.run("check")).ok:
            raise Unfit("reference fails", f"`check` fails with the fix: {_first_error(result)}")
    return set_aside


def _why_they_fail(fix: Fix, fixed: FinalState, files: Sequence[str]) -> str:
    with fix.workspace().open() as jail:
        fixed.apply(jail)
        fix.hide_tests_in(jail, fixed)
        return _first_error(jail.run('check -x "$@"', *(f"./{each}" for each in files)))


def _first_error(result: Result) -> str:
    output = result.output.decode(errors="replace").strip()
    found = re.search(r"^(?:E  |ERROR:) +(.*)", output, re.MULTILINE)
    return found[1] if found else output.rpartition("\n")[2]
