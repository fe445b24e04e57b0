"""`scope sign` and `scope show`."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated

import typer

from tracelake.cli.options import Common
from tracelake.cli.printing import print_json, say
from tracelake.core.errors import BadInput
from tracelake.core.files import read_text, read_toml, validated
from tracelake.sandbox.gate import cedar_text, compile_scope
from tracelake.sandbox.scope import Scope, SignedScope


def sign(
    common: Common,
    file: Annotated[Path, typer.Argument(help="A TOML file with tools, read, write, rules and approvals.")],
    hours: Annotated[float, typer.Option(help="How long the scope is valid.")] = 8,
) -> None:
    """Sign a scope with this home's key, and print it as JSON."""
    if not 0 < hours <= 24 * 366:
        raise BadInput("--hours: must be more than 0 and at most a year")
    scope = validated(Scope, read_toml(file), file)
    _check_rules(scope, file)
    signed = SignedScope.issue(scope, datetime.now(UTC) + timedelta(hours=hours), common.lake.home.key)
    print_json(signed.model_dump(mode="json"))


def show(common: Common, file: Annotated[Path, typer.Argument(help="A scope from `scope sign`.")]) -> None:
    """Print a signed scope as Cedar. Exits 1 if the gate would not accept it now."""
    signed = read_signed_scope(file)
    fault = signed.fault(common.lake.home.trust)
    if common.as_json:
        facts = {
            "valid": not fault,
            "fault": fault,
            "version": signed.scope.version,
            "cedar": cedar_text(signed.scope),
        }
        print_json(signed.model_dump(mode="json") | facts)
    else:
        say(f"scope {signed.scope.version}, signed by {signed.signer}\n\n{cedar_text(signed.scope)}\n")
        if marked := (*signed.scope.approve_tools, *signed.scope.approve_writes):
            say(f"A person must approve: {', '.join(marked)}")
        say(f"Not valid: {fault}." if fault else f"Valid until {signed.expires_at:%Y-%m-%d %H:%M:%S %Z}.")
    if fault:
        raise typer.Exit(1)


def read_signed_scope(file: Path) -> SignedScope:
    signed = validated(SignedScope, read_text(file), file)
    _check_rules(signed.scope, file)
    return signed


def _check_rules(scope: Scope, file: Path) -> None:
    try:
        compile_scope(scope)
    except BadInput as error:
        raise BadInput(f"{file}: {error}") from None
