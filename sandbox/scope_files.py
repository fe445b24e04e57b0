"""Scopes in files."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

from tracelake.core.errors import BadInput
from tracelake.core.files import read_text, read_toml, validated
from tracelake.sandbox.cedar import compile_scope
from tracelake.sandbox.scope import Scope, SignedScope
from tracelake.stream.keys import SigningKey


def sign_scope(file: Path, hours: float, key: SigningKey) -> SignedScope:
    if not 0 < hours <= 24 * 366:
        raise BadInput("--hours: must be more than 0 and at most a year")
    _check_rules(scope := validated(Scope, read_toml(file), file), file)
    return SignedScope.issue(scope, datetime.now(UTC) + timedelta(hours=hours), key)


def read_signed_scope(file: Path) -> SignedScope:
    signed = validated(SignedScope, read_text(file), file)
    _check_rules(signed.scope, file)
    return signed


def _check_rules(scope: Scope, file: Path) -> None:
    try:
        compile_scope(scope)
    except BadInput as error:
        raise BadInput(f"{file}: {error}") from None
