"""`scope sign` and `scope show`."""

from pathlib import Path
from typing import Annotated

import typer

from tracelake.cli.options import Common
from tracelake.cli.printing import print_json, say


def sign(
    common: Common,
    file: Annotated[Path, typer.Argument(help="A TOML file with tools, read, write, rules and approvals.")],
    hours: Annotated[float, typer.Option(help="How long the scope is valid.")] = 8,
) -> None:
    """Sign a scope with this home's key, and print it as JSON."""
    from tracelake.sandbox.scope_files import sign_scope

    common.reader.home.require_role("scope", "signing a scope")
    print_json(sign_scope(file, hours, common.reader.home.key).model_dump(mode="json"))


def show(common: Common, file: Annotated[Path, typer.Argument(help="A scope from `scope sign`.")]) -> None:
    """Print a signed scope as Cedar. Exits 1 if the gate would not accept it now."""
    from tracelake.sandbox.cedar import cedar_text
    from tracelake.sandbox.scope_files import read_signed_scope

    signed = read_signed_scope(file)
    fault = signed.fault(common.reader.home.trust)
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
