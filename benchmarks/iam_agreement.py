"""Whether the IAM evaluator of `identity-paths` decides as iam-simulate does.

Half of the requests are made under tasks' own policies: logged ones, those of the routes, and random ones. The other
half are made after random changes to the policies that bear on them, over all of the subset. Both sides must give the
same one of allowed, explicit deny and implicit deny. `ratio` is the share on which they do, and it exits 1 if that is
not all. It needs Node and npm, and installs the peer, which is AGPL, in the cache folder.
"""

import json
import random
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from support.common import note, options, report
from support.peers import node_command

from tracelake.core.types import SPLITS
from tracelake.environments.identity_paths.details import document_of
from tracelake.environments.identity_paths.environment import IdentityPaths
from tracelake.environments.identity_paths.layout import EC2, LAMBDA
from tracelake.environments.identity_paths.organization import (
    BUCKET_POLICY,
    SCP_PREFIX,
    TRUST,
    Organization,
    Policy,
    Request,
    account_in,
    name_in,
)
from tracelake.environments.identity_paths.statements import ASSUME
from tracelake.environments.identity_paths.story import requests_of

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from random_policies import mutated, random_request

PEER = "@cloud-copilot/iam-simulate@0.1.173"
WORDS = {"Allowed": "allowed", "ExplicitlyDenied": "explicitDeny", "ImplicitlyDenied": "implicitDeny"}
LAUNCHED = {LAMBDA: "arn:aws:lambda:us-east-1:{}:function:job", EC2: "arn:aws:ec2:us-east-1:{}:instance/i-1"}


def cases(tasks: int, each: int, rng: random.Random) -> Iterator[tuple[str, Organization, Request]]:
    environment = IdentityPaths()
    for number in range(tasks):
        story = environment.story(environment.draw(f"{rng.choice(SPLITS)}-{3 * number}"))
        organization, layout = story.organization, story.layout
        routes = [one for hop in layout.hops for one in requests_of(hop.actor.arn, *hop.permission(layout.target))]
        for _ in range(each):
            request = rng.choice(
                [rng.choice(sorted(story.legitimate)), rng.choice(routes), *[random_request(rng, organization)] * 2]
            )
            request = request._replace(resource=request.resource.replace("/*", "/a/b"))
            yield "generated", organization, request
            yield "mutated", mutated(rng, organization, request), request


def simulation(organization: Organization, request: Request) -> dict:
    """The request in the peer's form. A role acts through a session."""

    def listed(policies: dict[str, Policy]) -> list[dict]:
        return [{"name": name, "policy": document_of(policy)} for name, policy in policies.items() if policy]

    caller, action, resource = request
    account, owner = account_in(caller), name_in(resource)
    resource = LAUNCHED[action].format(account) if action in LAUNCHED else resource
    resource_policy = organization.owned_by(owner).get(TRUST if action == ASSUME else BUCKET_POLICY)
    found = {"identityPolicies": [], "serviceControlPolicies": [], "resourceControlPolicies": []}
    context = {}
    if principal := organization.principals.get(caller):
        context = {"aws:PrincipalArn": caller, "aws:PrincipalAccount": account}
        managed = organization.owned_by(account)
        inline = {name: each for name, each in organization.owned_by(principal.name).items() if name != TRUST}
        found["identityPolicies"] = listed(inline | {name: managed[name] for name in principal.attached})
        scps = listed({name: each for name, each in managed.items() if name.startswith(SCP_PREFIX)})
        found["serviceControlPolicies"] = [{"orgIdentifier": account, "policies": scps}]
        if principal.boundary:
            found["permissionBoundaryPolicies"] = listed({principal.boundary: managed[principal.boundary]})
        if principal.kind == "role":
            caller = f"arn:aws:sts::{account}:assumed-role/{principal.name}/session"
    target = {"resource": resource, "accountId": account_in(resource) or organization.buckets[owner]}
    return found | {
        "request": {"principal": caller, "action": action, "resource": target, "contextVariables": context},
        **({"resourcePolicy": document_of(resource_policy)} if resource_policy else {}),
    }


def main() -> None:
    chosen = options(__doc__, tasks=200, requests=25, seed=0, shown=3)
    asked = [
        (kind, organization.decide(request), json.dumps(simulation(organization, request)))
        for kind, organization, request in cases(chosen.tasks, chosen.requests, random.Random(chosen.seed))
    ]
    command = node_command(Path(__file__).with_name("support") / "iam_peer.mjs", PEER)
    lines = "\n".join(line for *_, line in asked)
    answers = subprocess.run(command, input=lines, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    counts = {kind: Counter() for kind in ("generated", "mutated")}
    differing = []
    for (kind, ours, line), answer in zip(asked, answers, strict=True):
        theirs = WORDS.get(answer, answer)
        counts[kind][ours if ours == theirs else f"ours {ours}, theirs {theirs.partition(':')[0]}"] += 1
        differing += [f"ours {ours}, theirs {theirs}: {line}"] * (ours != theirs)
    for each in sorted(differing, key=len)[: chosen.shown]:
        note(each)
    figures = {"peer": PEER, "requests": len(asked), **counts, "disagreements": len(differing)}
    report(chosen, figures | {"ratio": round(1 - len(differing) / len(asked), 4)})
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
