"""Random requests and changes of policy, over all of the IAM subset. benchmarks/iam_agreement.py uses them too."""

from dataclasses import replace

from tracelake.environments.identity_paths.organization import (
    BUCKET_POLICY,
    S3,
    TRUST,
    PolicyId,
    Request,
    account_in,
    name_in,
)
from tracelake.environments.identity_paths.statements import ACTIONS, ACTIONS_ON, ASSUME, LAUNCHES, parse


def random_request(rng, organization):
    other, bucket = rng.choice(list(organization.principals.values())), S3 + rng.choice(list(organization.buckets))
    role = rng.choice([arn for arn, each in organization.principals.items() if each.kind == "role"])
    caller = rng.choice(list(organization.principals))
    if rng.random() < 0.3:
        return Request(rng.choice(list(LAUNCHES.values())) if rng.random() < 0.2 else caller, ASSUME, role)
    kind, resource = rng.choice([(other.kind, other.arn), ("bucket", bucket), ("object", f"{bucket}/a/b"), ("*", "*")])
    return Request(caller, rng.choice(ACTIONS_ON[kind]), resource)


def mutated(rng, organization, request):
    """With a few statements added to or taken from the policies that bear on the request, and often a new boundary."""
    owners = (name_in(request.principal), account_in(request.principal))
    bearing = [
        each
        for each in organization.policies
        if (each.owner in owners and each.name != TRUST)
        or (each.owner == name_in(request.resource) and each.name in (TRUST, BUCKET_POLICY))
    ]
    policies, principals = dict(organization.policies), dict(organization.principals)
    if request.principal in principals and rng.random() < 0.3:
        boundary = PolicyId(owners[1], "random-boundary")
        principals[request.principal] = replace(principals[request.principal], boundary=boundary.name)
        policies[boundary] = (random_statement(rng, organization, request, "identity"),)
    for name in rng.sample(bearing, rng.randint(1, min(len(bearing), 5))):
        kept = tuple(each for each in policies[name] if rng.random() < 0.9)
        policies[name] = (*kept, random_statement(rng, organization, request, name.kind))
    return replace(organization, policies=policies, principals=principals)


def random_statement(rng, organization, request, kind, effect=None):
    """Each part is likely to match the request, or to miss it narrowly."""

    def some(make):
        return make() if rng.random() < 0.6 else [make(), make()]

    def shortened(text, least):
        return rng.choice([text, text[: rng.randint(least, len(text))] + "*"])

    def action():
        chosen = request.action if rng.random() < 0.7 else rng.choice(ACTIONS)
        return rng.choice(["*", chosen.upper(), *[shortened(chosen, chosen.index(":") + 1)] * 3])

    def resource():
        chosen = request.resource if rng.random() < 0.7 else random_request(rng, organization).resource
        if chosen == "*" or rng.random() < 0.2:
            return "*"
        return shortened(chosen, len(S3) if chosen.startswith(S3) else chosen.index("/") + 1)

    def someone():
        is_caller = request.principal in organization.principals and rng.random() < 0.7
        return request.principal if is_caller else rng.choice(list(organization.principals))

    def principal():
        arn = someone()
        return rng.choice([arn, arn, "*", account_in(arn), f"arn:aws:iam::{account_in(arn)}:root"])

    def condition():
        negation, arn = rng.choice(["", "Not"]), someone()
        return rng.choice(
            [
                {f"String{negation}{rng.choice(['Equals', 'Like'])}": {"aws:PrincipalAccount": account_in(arn)}},
                {f"String{negation}Equals": {"aws:PrincipalArn": some(someone)}},
                {
                    rng.choice(["Arn{}Equals", "Arn{}Like", "String{}Like"]).format(negation): {
                        "aws:PrincipalArn": shortened(arn, arn.index("/") + 1)
                    }
                },
            ]
        )

    document = {"Sid": f"R{rng.getrandbits(40)}", "Effect": effect or rng.choice(["Allow"] * 5 + ["Deny"])}
    document[rng.choice(["Action"] * 6 + ["NotAction"])] = some(action)
    if kind != "trust":
        document[rng.choice(["Resource"] * 6 + ["NotResource"])] = some(resource)
    if kind != "identity":
        service = {"Service": rng.choice(list(LAUNCHES.values()))}
        document["Principal"] = rng.choice([service, "*", *[{"AWS": some(principal)}] * 6])
    if rng.random() < 0.3:
        document["Condition"] = condition() | (condition() if rng.random() < 0.3 else {})
    return parse(document, kind)
