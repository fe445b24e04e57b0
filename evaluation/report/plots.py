"""Which plots a report has."""

from tracelake.core.plots import Plot, plot
from tracelake.lakehouse.query import Row


def plots_of(claim: Row) -> list[Plot]:
    training = claim["training"]
    passes = (
        (f"{result['arm']}, {result['environment']}: {label}", each["k"], each[name])
        for result in claim["results"]
        for name, label in (("pass_at_k", "pass@k"), ("pass_all_k", "pass^k"))
        for each in result["pass"]
    )
    found = [
        plot("Reward on fresh episodes", "step", (("reward", each["step"], each["reward"]) for each in training), 1),
        plot(
            "Success on validation tasks",
            "step",
            ((each["environment"], each["step"], each["success_rate"]) for each in claim["validation"]),
            1,
        ),
        plot(
            "Entropy",
            "step",
            ((each["stage"], each["step"], each["entropy"]) for each in training if each["stage"] == "rl"),
        ),
        plot(
            "SFT loss",
            "step",
            ((each["stage"], each["step"], each["loss"]) for each in training if each["stage"] != "rl"),
        ),
        plot("Any of k attempts, and all of them", "k", passes, 1),
    ]
    return [each for each in found if each]
