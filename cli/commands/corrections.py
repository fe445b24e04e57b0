"""`replay`, `rescore`, `withdraw` and `purge`."""

from itertools import groupby
from typing import Annotated

import typer

from tracelake.cli.options import WHERE, Common, Environments, Episodes, Reason
from tracelake.cli.printing import print_json, print_skipped, print_table, say
from tracelake.core.display import counted

_Yes = Annotated[bool, typer.Option("--yes", help="Do it. Without this, only show what would happen.")]
_MAX_SHOWN, _MAX_DIFFS = 10, 5
_NOT_DONE = "Nothing was recorded. To do it, give --yes."


def replay(
    common: Common,
    episodes: Episodes = None,
    where: Annotated[str | None, WHERE] = None,
    environments: Environments = None,
) -> None:
    """Run recorded actions again on the installed code, with no model. Exits 1 on a difference."""
    common.add_environments(environments)
    report = common.home.replay(*episodes or (), where=where)
    if common.as_json:
        print_json(
            {"passed": report.passed, **vars(report), "differences": [vars(each) for each in report.differences]}
        )
    else:
        for each in report.differences[:_MAX_DIFFS]:
            say(f"{each.episode_id} differs first at {each.place}:\n{each.diff}")
            changed = (f"{name} ({then} -> {now})" for name, (then, now) in each.changed_versions.items())
            say(f"Versions changed since: {', '.join(changed) or 'none'}\n")
        say(f"{counted(report.same, 'episode')} replayed the same, and {len(report.differences)} differed.")
        if report.differences[_MAX_DIFFS:]:
            say(f"The first {_MAX_DIFFS} are shown; --json lists all.")
        print_skipped(report.skipped)
        if report.external_calls:
            say(
                f"{counted(report.external_calls, 'call of a host-side tool was', 'calls of host-side tools were')} "
                "not run; their recorded results were used."
            )
    if not report.passed:
        raise typer.Exit(1)


def rescore(
    common: Common,
    where: Annotated[str, WHERE],
    reason: Reason,
    yes: _Yes = False,
    evidence: Annotated[float | None, typer.Option(min=0, max=1, help="A new `reward.evidence`.")] = None,
    environments: Environments = None,
) -> None:
    """Score stored final states with the installed verifier. The old scores stay in `scores`."""
    common.add_environments(environments)
    plan = common.home.rescore(where, reason=reason, evidence=evidence, dry_run=not yes)
    if common.as_json:
        changes = {"changed_episodes": plan.changed_episodes, "changed_evaluations": plan.changed_evaluations}
        print_json(
            {
                "recorded": plan.recorded,
                "examined": plan.examined,
                "new_scores": len(plan.scores),
                "skipped": plan.skipped,
            }
            | changes
        )
        return
    say(
        f"{counted(plan.examined, 'episode was', 'episodes were')} scored anew, "
        f"and the result of {len(plan.changed_episodes)} changed."
    )
    print_skipped(plan.skipped)
    for rows, names in (
        (plan.changed_episodes, ["episode_id"]),
        (plan.changed_evaluations, ["run_id", "arm", "environment", "split"]),
    ):
        if rows:
            say()
            print_table(
                [*names, "changes"], ([*(row[name] for name in names), _changes(row)] for row in rows[:_MAX_SHOWN])
            )
            say(f"and {len(rows) - _MAX_SHOWN} more; --json lists all" if rows[_MAX_SHOWN:] else "")
    say(
        f"{counted(len(plan.scores), 'new score is', 'new scores are')} recorded."
        if plan.recorded
        else _NOT_DONE
        if plan.scores
        else "There is nothing to record."
    )


def withdraw(common: Common, where: Annotated[str, WHERE], reason: Reason, yes: _Yes = False) -> None:
    """Take episodes out of use, and name every policy that learned from them."""
    from tracelake.api.reader import home_option
    from tracelake.replay.corrections.withdrawal import resume_commands

    plan = common.home.withdraw(where, reason=reason, dry_run=not yes)
    if common.as_json:
        counts = {
            "recorded": plan.recorded,
            "episodes": len(plan.episode_ids),
            "newly_withdrawn": len(plan.new_episode_ids),
        }
        tainted = {"tainted_policies": [row["policy_version"] for row in plan.tainted], "tainted": plan.tainted}
        print_json(counts | tainted | {"resume_from": plan.resume_from, "voided_releases": plan.voided_releases})
        return
    say(
        f"{counted(len(plan.episode_ids), 'episode matches', 'episodes match')}, "
        f"and {counted(len(plan.tainted), 'policy', 'policies')} learned from them."
    )
    if plan.tainted:
        spans = (
            (key, list(rows))
            for key, rows in groupby(plan.tainted, lambda row: (row["run_id"], row["stage"], row["ways"]))
        )
        print_table(
            ["run", "stage", "from step", "to", "through"],
            ([run, stage, rows[0]["step"], rows[-1]["step"], ", ".join(ways)] for (run, stage, ways), rows in spans),
        )
    for each in plan.resume_from:
        resume, restore = (command and command + home_option(common.home_path) for command in resume_commands(each))
        say(f"The last clean checkpoint for {each['run_id']}: {resume or 'none is left'}")
        if restore:
            say(f"A later one is clean too: `{restore}` puts it back.")
    if plan.voided_releases:
        say(f"Releases that this voids: {', '.join(plan.voided_releases)}")
    if not yes and plan.new_episode_ids:
        say(_NOT_DONE)
    else:
        say(f"{counted(len(plan.new_episode_ids), 'episode is', 'episodes are')} newly withdrawn.")


def purge(
    common: Common,
    reason: Reason,
    where: Annotated[str | None, WHERE] = None,
    episodes: Annotated[
        list[str] | None, typer.Option("--episode", metavar="ID", help="One by its id, even if it never ended.")
    ] = None,
    yes: _Yes = False,
) -> None:
    """Erase episodes' content from the log, the tables and the blobs, and say what that cannot reach."""
    plan = common.home.purge(*episodes or (), where=where, reason=reason, dry_run=not yes)
    if common.as_json:
        counts = {
            "recorded": plan.recorded,
            "episodes": len(plan.episode_ids),
            "events": plan.events,
            "blobs": plan.blobs,
        }
        print_json(counts | {"tainted_policies": plan.tainted_policies, "beyond_reach": plan.beyond_reach})
        return
    say(
        f"{counted(len(plan.episode_ids), 'episode matches', 'episodes match')}, "
        f"with content in {counted(plan.events, 'event')} and {counted(plan.blobs, 'blob')}."
    )
    if plan.beyond_reach:
        say("\n  ".join(["Beyond its reach:", *plan.beyond_reach]))
    say("It is erased." if plan.recorded else _NOT_DONE if plan.events else "There is nothing to erase.")


def _changes(row: dict[str, object]) -> str:
    pairs = {
        name: value for name, value in row.items() if isinstance(value, list) and not name.endswith(("_low", "_high"))
    }
    shown = {
        name: [round(each, 3) if isinstance(each, float) else each for each in pair] for name, pair in pairs.items()
    }
    return ", ".join(f"{name} {old} -> {new}" for name, (old, new) in shown.items())
