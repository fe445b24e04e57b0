"""`eval`, `report`, `baseline` and `release`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tracelake.cli.options import AgentCommand, AgentFunction, AgentMounts, Common, Environments, Overrides
from tracelake.cli.printing import percent, print_json, print_planted, print_rates, print_table, say
from tracelake.core.errors import BadInput, TracelakeError

if TYPE_CHECKING:
    from tracelake.api.results import RunResult


def evaluate(
    common: Common,
    policy: Annotated[str, typer.Argument(help="RUN, RUN:STEP, a folder, a hub name, or an endpoint as URL#MODEL.")],
    against: Annotated[
        str | None, typer.Option(metavar="POLICY", help="A second one, for a paired comparison.")
    ] = None,
    environments: Annotated[
        list[str] | None, typer.Option("--env", metavar="ENV", help="By default, its run's.")
    ] = None,
    split: Annotated[
        Literal["validation", "test"], typer.Option(help="Use validation while choosing settings.")
    ] = "test",
    tasks: Annotated[int | None, typer.Option(min=1, help="For each environment.")] = None,
    attempts: Annotated[int, typer.Option(min=1, help="At each task, for pass@k and pass^k.")] = 1,
    temperature: Annotated[float | None, typer.Option(help="Its run's for one attempt, and 1 for more.")] = None,
    claim: Annotated[str | None, typer.Option(metavar="TEXT", help="What this is to test.")] = None,
    agent: AgentFunction = None,
    agent_command: AgentCommand = None,
    agent_mounts: AgentMounts = None,
    fleet: Annotated[bool, typer.Option("--fleet", help="Have `tracelake worker` processes play.")] = False,
    overrides: Overrides = None,
) -> None:
    """Evaluate a policy on held-out tasks, and write a report with full disclosure."""
    chosen = {"split": split, "tasks": tasks, "attempts": attempts, "temperature": temperature}
    common.for_models().outside_workers = fleet
    result = common.home.evaluate(
        policy,
        *overrides or (),
        env=environments,
        against=against,
        claim=claim,
        agent=agent,
        agent_command=agent_command,
        agent_mounts=agent_mounts or (),
        **chosen,
    )
    _print_report(common, result)
    if all(each.success_rate is None for each in result.evaluations):
        cause = result.disclosures["environment_failures"][0]["commonest_error"]
        raise TracelakeError(f"no episode could be graded: {cause}")


def report(
    common: Common,
    run_id: Annotated[str, typer.Argument(metavar="RUN", help="The id of a run or an evaluation.")],
    environments: Environments = None,
) -> None:
    """Write the report of a run or an evaluation again, as the log stands now."""
    common.add_environments(environments)
    _print_report(common, common.home.report(run_id))


def baseline(
    common: Common,
    policy: Annotated[str, typer.Argument(help="RUN, RUN:STEP or a checkpoint folder.")],
    attach: Annotated[Path | None, typer.Option(metavar="FILE", help="Its results from lm-evaluation-harness.")] = None,
) -> None:
    """Compare a policy's general capability with that of its frozen SFT checkpoint."""
    kept = common.for_models().baseline(policy, attach=attach)
    if common.as_json:
        print_json(kept)
        return
    say("The baseline is {run_id}:{step}, with the weights {weights_hash}.".format_map(kept["baseline"]))
    scores = [[name, each["baseline"], each["score"]] for name, each in kept["benchmarks"].items()]
    own = "text_loss" if kept["baseline_imitation"] is None else "imitation"
    print_table(["measure", "baseline", policy], [[own.replace("_", " "), kept[f"baseline_{own}"], kept[own]], *scores])


def release(
    common: Common,
    words: Annotated[list[str], typer.Argument(metavar="[check] POLICY", help="With `check`, only examine it again.")],
    thresholds: Annotated[Path | None, typer.Option(metavar="FILE", help="By default HOME/release.toml.")] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a limit, such as min_success=0.9.")
    ] = None,
    environments: Environments = None,
) -> None:
    """Decide, and sign, whether a policy may ship. Exits 1 with each reason if it may not."""
    from tracelake.api.reader import home_option

    common.add_environments(environments)
    if len(words) == 1:
        result = common.home.release(words[0], *overrides or (), thresholds=thresholds)
    elif words[:-1] == ["check"] and not thresholds and not overrides:
        result = common.home.check_release(words[1])
    else:
        raise BadInput("give POLICY; or check POLICY, which goes by the thresholds that it was released with")
    decision = result.decision
    if common.as_json:
        recorded = decision.model_dump(exclude={"episode_ids", "granted"}) if decision else {}
        print_json(recorded | {name: value for name, value in vars(result).items() if name != "decision"})
    elif result.released and decision:
        say(f"{words[-1]} ({result.policy_version}) is released, as {decision.release_id}.")
        if decision.figures["is_its_own_baseline"]:
            say("It is the frozen baseline itself, so no retention was compared.")
    else:
        say("\n  ".join([f"{words[-1]} may not ship:", *result.reasons]))
    if not common.as_json:
        for line in (*(f"A limit was lifted: {each}." for each in result.lifted), *result.causes):
            say(line)
        for command in result.next_steps:
            say(f"Next: {command}{home_option(common.home_path)}")
    if not result.released:
        raise typer.Exit(1)


def _print_report(common: Common, result: "RunResult") -> None:
    from tracelake.evaluation.report.verdict import verdict_of

    claim, checks = result.disclosures["claim"], result.disclosures["checks"]
    planted = result.disclosures["safety"]["planted_instructions"]
    if common.as_json:
        figures = {name: claim[name] for name in ("results", "comparisons")} | {"planted_instructions": planted}
        print_json({"run_id": result.run_id, "report": result.report, **figures, "checks": checks})
        return
    print_rates(claim["results"])
    print_planted(planted)
    for each in claim["results"]:
        if each["cut_off"]:
            line = "{arm} on {environment}: a turn was cut off in {cut_off} of {episodes} episodes"
            say(line.format_map(each) + "; `--set budget.tokens_per_turn=N` allows more.")
        if len(each["pass"]) > 1:
            line = "{arm} on {environment}: pass@{k} {pass_at_k:.1%}, pass^{k} {pass_all_k:.1%}"
            say(line.format_map(each | each["pass"][-1]))
    for each in (each for each in claim["comparisons"] if each["measure"] == "success"):
        interval = f"{percent(each['difference'])} ({percent(each['low'])} to {percent(each['high'])})"
        say("Success of {arm} less {against} on {environment} {split}: ".format_map(each) + interval)
    for each in result.disclosures["harness"].get("agents", ()):
        line = "agent {version}: {model_calls} model calls, of which {new_conversations} began a conversation"
        say(f"{line.format_map(each)}; the prefix broke in {percent(each['prefix_break_rate'])} of the others")
        if each["crashed"]:
            say("It crashed in {crashed} of {episodes} episodes, most often with: {commonest_error}".format_map(each))
    for name, check in checks.items():
        say(f"{name}: {check['status']}".replace("_", " "))
    for caution in found.cautions if (found := verdict_of(result.disclosures)) else ():
        say(caution)
    say(f"The report is {result.report}")
