"""`replay`, `rescore`, `withdraw` and `purge`."""

import math
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tracelake.cli.options import Common, Reason
from tracelake.cli.printing import note, print_json, print_skipped, print_table, say
from tracelake.cli.traces import WHERE, Episodes, episode_named, episodes_chosen
from tracelake.core.errors import BadInput, TracelakeError

if TYPE_CHECKING:
    from tracelake.lakehouse.lake import Lake

_Yes = Annotated[bool, typer.Option("--yes", help="Do it. Without this, only show what would happen.")]
_Folders = Annotated[
    list[Path] | None, typer.Option("--harbor", metavar="DIR", help="A Harbor folder that no run of this home names.")
]
_MAX_SHOWN, _MAX_DIFFS = 10, 5
_REACHED = """SELECT run_id FROM tainted_policies
              UNION SELECT run_id FROM evaluations SEMI JOIN tainted_policies USING (policy_version)"""
_NOT_DONE = "Nothing was recorded. To do it, give --yes."


def replay(
    common: Common,
    episodes: Episodes = None,
    where: Annotated[str | None, WHERE] = None,
    folders: _Folders = None,
) -> None:
    """Run recorded actions again on the installed code, with no model. Exits 1 on a difference."""
    from tracelake.replay import reexecution
    from tracelake.replay.sources import Sources

    lake = common.current_lake()
    chosen = episodes_chosen(lake, episodes, where)
    report = reexecution.replay(lake, chosen, Sources(lake, folders or ()), note)
    passed = report.same > 0 and not report.differences
    if common.as_json:
        print_json({"passed": passed, **vars(report), "differences": [vars(each) for each in report.differences]})
    else:
        for each in report.differences[:_MAX_DIFFS]:
            say(f"{each.episode_id} differs first at {each.place}:\n{each.diff}")
            changed = (f"{name} ({then} -> {now})" for name, (then, now) in each.changed_versions.items())
            say(f"Versions changed since: {', '.join(changed) or 'none'}\n")
        say(f"{report.same} episodes replayed the same, and {len(report.differences)} differed.")
        if report.differences[_MAX_DIFFS:]:
            say(f"The first {_MAX_DIFFS} are shown; --json lists all.")
        print_skipped(report.skipped)
        if report.external_calls:
            say(f"{report.external_calls} calls of host-side tools were not run; their recorded results were used.")
    if not passed:
        raise typer.Exit(1)


def rescore(
    common: Common,
    where: Annotated[str, WHERE],
    reason: Reason,
    yes: _Yes = False,
    evidence: Annotated[float | None, typer.Option(min=0, max=1, help="A new `reward.evidence`.")] = None,
    folders: _Folders = None,
) -> None:
    """Score stored final states with the installed verifier. The old scores stay in `scores`."""
    from tracelake.evaluation.report.writing import write_report
    from tracelake.replay.corrections.rescoring import plan_rescoring, record_rescoring
    from tracelake.replay.sources import Sources

    if math.isnan(evidence or 0):
        raise BadInput("--evidence: not a number")
    lake = common.current_lake()
    plan = plan_rescoring(lake, where, Sources(lake, folders or ()), evidence)
    if plan.skipped and not plan.examined:
        raise TracelakeError(f"no episode could be scored anew: {'; '.join(plan.skipped)}")
    if recorded := yes and bool(plan.scores):
        record_rescoring(lake, plan, reason)
        for run_id in _runs_of(lake, [each.episode_id for each in plan.scores]):
            write_report(lake, run_id)
    if common.as_json:
        changes = {"changed_episodes": plan.changed_episodes, "changed_evaluations": plan.changed_evaluations}
        print_json(
            {"recorded": recorded, "examined": plan.examined, "new_scores": len(plan.scores), "skipped": plan.skipped}
            | changes
        )
        return
    say(f"{plan.examined} episodes were scored anew, and the result of {len(plan.changed_episodes)} changed.")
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
        f"{len(plan.scores)} new scores are recorded."
        if recorded
        else _NOT_DONE
        if plan.scores
        else "There is nothing to record."
    )


def withdraw(common: Common, where: Annotated[str, WHERE], reason: Reason, yes: _Yes = False) -> None:
    """Take episodes out of use, and name every policy that learned from them."""
    from tracelake.replay.corrections.withdrawal import plan_withdrawal, record_withdrawal

    lake = common.current_lake()
    plan = plan_withdrawal(lake, where)
    if recorded := yes and bool(plan.new_episode_ids):
        record_withdrawal(lake, plan, reason)
        _rewrite_reports(lake, plan.new_episode_ids)
    if common.as_json:
        counts = {"recorded": recorded, "episodes": len(plan.episode_ids), "newly_withdrawn": len(plan.new_episode_ids)}
        tainted = {"tainted_policies": [row["policy_version"] for row in plan.tainted], "tainted": plan.tainted}
        print_json(counts | tainted | {"resume_from": plan.resume_from, "voided_releases": plan.voided_releases})
        return
    say(f"{len(plan.episode_ids)} episodes match, and {len(plan.tainted)} policies learned from them.")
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
        way_on = (
            "tracelake resume {run_id} --from-step {step}".format_map(each["clean"])
            if each["clean"]
            else "none is left"
        )
        say(f"The last clean checkpoint for {each['run_id']}: {way_on}")
        if later := each["later_but_removed"]:
            say(
                "A later one is clean too: `tracelake reproduce {run_id} --restore {step}` puts it back.".format_map(
                    later
                )
            )
    if plan.voided_releases:
        say(f"Releases that this voids: {', '.join(plan.voided_releases)}")
    if not yes and plan.new_episode_ids:
        say(_NOT_DONE)
    else:
        say(f"{len(plan.new_episode_ids)} episodes are newly withdrawn.")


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
    from tracelake.replay.corrections.purging import plan_purge, record_purge

    if where is None and not episodes:
        raise BadInput("give --where, or --episode")
    lake = common.current_lake()
    plan = plan_purge(lake, where, [episode_named(lake, each) for each in episodes or ()])
    if recorded := yes and plan.events > 0:
        record_purge(lake, plan, reason)
        _rewrite_reports(lake, plan.episode_ids)
    if common.as_json:
        counts = {"recorded": recorded, "episodes": len(plan.episode_ids), "events": plan.events, "blobs": plan.blobs}
        print_json(counts | {"tainted_policies": plan.tainted_policies, "beyond_reach": plan.beyond_reach})
        return
    say(f"{len(plan.episode_ids)} episodes match, with content in {plan.events} events and {plan.blobs} blobs.")
    if plan.beyond_reach:
        say("\n  ".join(["Beyond its reach:", *plan.beyond_reach]))
    say("It is erased." if recorded else _NOT_DONE if plan.events else "There is nothing to erase.")


def _rewrite_reports(lake: "Lake", withdrawn: list[str]) -> None:
    from tracelake.evaluation.report.writing import write_report

    for run_id in sorted({*_runs_of(lake, withdrawn), *(row["run_id"] for row in lake.query(_REACHED))}):
        write_report(lake, run_id)


def _runs_of(lake: "Lake", episode_ids: list[str]) -> list[str]:
    query = """SELECT DISTINCT run_id FROM episodes JOIN runs USING (run_id)
               WHERE episode_id IN (SELECT unnest(?)) ORDER BY 1"""
    return [row["run_id"] for row in lake.query(query, episode_ids)]


def _changes(row: dict[str, object]) -> str:
    pairs = {
        name: value for name, value in row.items() if isinstance(value, list) and not name.endswith(("_low", "_high"))
    }
    shown = {
        name: [round(each, 3) if isinstance(each, float) else each for each in pair] for name, pair in pairs.items()
    }
    return ", ".join(f"{name} {old} -> {new}" for name, (old, new) in shown.items())
