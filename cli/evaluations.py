"""`eval`, `report`, `baseline`, `release` and `judge`."""

import json
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from tracelake.api.doctor import require_learner
from tracelake.cli.options import Common
from tracelake.cli.printing import ProgressLines, percent, print_json, print_rates, print_skipped, print_table, say
from tracelake.cli.traces import WHERE, Episodes, episodes_chosen
from tracelake.cli.transcript import print_opinion
from tracelake.core.errors import BadInput, TracelakeError
from tracelake.core.files import read_toml, validated

if TYPE_CHECKING:
    from tracelake.lakehouse.lake import Lake
    from tracelake.lakehouse.query import Row
    from tracelake.stream.control_events import PublishedPolicy

_Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting.")]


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
    overrides: _Overrides = None,
) -> None:
    """Evaluate a policy on held-out tasks, and write a report with full disclosure."""
    require_learner()
    from tracelake.evaluation.report.writing import report_folder
    from tracelake.training.eval_run import evaluation_config
    from tracelake.training.runner import Runner

    settings = {
        "environment": environments,
        "claim": claim,
        "evaluation.split": split,
        "evaluation.tasks": tasks,
        "evaluation.attempts": attempts,
        "evaluation.temperature": 1.0 if temperature is None and attempts > 1 else temperature,
    }
    changes = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items() if value is not None]
    runner, names = Runner(common.lake, ProgressLines()), [policy, *([against] if against else [])]
    config = evaluation_config(runner.lake, names, [*changes, *(overrides or ())])
    runner.evaluate(run_id := runner.new_id(config), config, names)
    content = json.loads((report_folder(runner.lake, run_id) / "report.json").read_text())
    _print_report(common, run_id, content)
    if all(each["success_rate"] is None for each in content["claim"]["results"]):
        raise TracelakeError(f"no episode could be graded: {content['environment_failures'][0]['commonest_error']}")


def report(
    common: Common, run_id: Annotated[str, typer.Argument(metavar="RUN", help="The id of a run or an evaluation.")]
) -> None:
    """Write the report of a run or an evaluation again, as the log stands now."""
    from tracelake.evaluation.report.writing import write_report

    _print_report(common, run_id, write_report(common.current_lake(), run_id))


def baseline(
    common: Common,
    policy: Annotated[str, typer.Argument(help="RUN, RUN:STEP or a checkpoint folder.")],
    attach: Annotated[Path | None, typer.Option(metavar="FILE", help="Its results from lm-evaluation-harness.")] = None,
) -> None:
    """Compare a policy's general capability with that of its frozen SFT checkpoint."""
    require_learner()
    from tracelake.evaluation import capability
    from tracelake.evaluation.baselines import retention

    lake = common.current_lake()
    measured = capability.measure(lake, published := _own_policy(lake, policy), "auto")
    if attach:
        capability.attach(lake, measured, attach)
    kept = retention(lake, published.policy_version)
    assert kept is not None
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
    overrides: _Overrides = None,
) -> None:
    """Decide, and sign, whether a policy may ship. Exits 1 with each reason if it may not."""
    require_learner()
    from tracelake.evaluation import release as releases
    from tracelake.training.config_files import applied

    if not (len(words) == 1 or (words[:-1] == ["check"] and not thresholds and not overrides)):
        raise BadInput("give POLICY; or check POLICY, which goes by the thresholds that it was released with")
    lake = common.current_lake()
    policy = _own_policy(lake, words[-1])
    if len(words) == 2:
        reasons, decision = releases.recheck(lake, policy), releases.last_decision(lake, policy.policy_version)
    else:
        file = thresholds or lake.home.path / "release.toml"
        values = applied(read_toml(file) if thresholds or file.exists() else {}, overrides or ())
        decision = releases.decide(
            lake, policy, validated(releases.Thresholds, values, f"{file} with --set" if overrides else file)
        )
        reasons = list(decision.reasons)
    if common.as_json:
        recorded = decision.model_dump(exclude={"episode_ids", "granted"}) if decision else {}
        print_json(recorded | {"policy_version": policy.policy_version, "released": not reasons, "reasons": reasons})
    elif reasons:
        say("\n  ".join([f"{words[-1]} may not ship:", *reasons]))
    else:
        say(f"{words[-1]} ({policy.policy_version}) is released, as {decision and decision.release_id}.")
    if not common.as_json and not reasons and decision and decision.figures["is_its_own_baseline"]:
        say("It is the frozen baseline itself, so no retention was compared.")
    if reasons:
        raise typer.Exit(1)


def judge(
    common: Common,
    model: Annotated[str, typer.Argument(help="RUN, RUN:STEP, a folder, a hub name, or an endpoint as URL#MODEL.")],
    episodes: Episodes = None,
    where: Annotated[str | None, WHERE] = None,
    question: Annotated[
        Literal["report", "explain"], typer.Option(help="Grade the agent's report, or explain the episode's result.")
    ] = "report",
    tokens: Annotated[int, typer.Option(min=1, help="The most that it may use for an answer.")] = 512,
) -> None:
    """Record a model's opinion of episodes. It is advice, and changes no reward and no release."""
    from tracelake.evaluation.judge import opinions

    lake, skipped, given = common.current_lake(), Counter[str](), []
    for opinion in opinions(lake, model, question, episodes_chosen(lake, episodes, where), skipped, tokens):
        given.append(vars(opinion.episode) | opinion.model_dump(exclude={"episode"}))
        if not common.as_json:
            print_opinion(opinion.episode.episode_id, given[-1])
    if common.as_json:
        print_json({"opinions": given, "skipped": skipped})
    else:
        say(f"{len(given)} opinions are recorded.")
        print_skipped(skipped)


def _own_policy(lake: "Lake", name: str) -> "PublishedPolicy":
    from tracelake.training.policies.names import published_policy

    if published := published_policy(lake, name):
        return published
    raise BadInput(f"no run of this home published {name!r}; `run --set model=NAME` makes any model a run's start")


def _print_report(common: Common, run_id: str, content: "Row") -> None:
    claim, page = content["claim"], common.home_path / "runs" / run_id / "report.html"
    if common.as_json:
        print_json(
            {
                "run_id": run_id,
                "report": page,
                **{name: claim[name] for name in ("results", "comparisons")},
                "checks": content["checks"],
            }
        )
        return
    print_rates(claim["results"])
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
    for name, check in content["checks"].items():
        say(f"{name}: {check['status']}".replace("_", " "))
    say(f"The report is {page}")
