"""What makes a home the same one on every machine, whichever key signs there."""

import base64
import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field

from tracelake.core.errors import BadInput
from tracelake.core.files import read_text, read_toml, validated, write_durably
from tracelake.core.types import Digest, Settings
from tracelake.stream.keys import SigningKey, keyed_digest

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
    from cryptography.hazmat.primitives.hpke import Suite

IDENTITY_FILE, SECRET_FILE = "identity.toml", "secret"
_SEALED = "hpke:"


class Identity(Settings):
    """It is public. The home's secret, which workers never get, opens what is sealed and keys the import hashes."""

    id: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
    sealing_key: Digest
    imports_hashed_by: Digest | None = None
    """In a home of 0.3.0 or earlier, the signing key that stands in for the secret there."""

    @classmethod
    def load_or_create(cls, folder: Path, key: SigningKey, *, is_new: bool) -> tuple[Self, bytes | None]:
        """With the secret, if this machine has it. Both start out from the first key, so that a home's copies agree."""
        file, secret_file = folder / IDENTITY_FILE, folder / SECRET_FILE
        if not file.exists():
            secret = bytes.fromhex(key.derive(b"the home's secret"))
            sealing_key = _opening_key(secret).public_key().public_bytes_raw().hex()
            first = cls(id=key.public[:8], sealing_key=sealing_key, imports_hashed_by=None if is_new else key.public)
            if not os.access(folder, os.W_OK):
                return first, secret
            first.save(folder, secret)
        identity = validated(cls, read_toml(file), file)
        if not os.access(secret_file, os.R_OK):
            return identity, None
        with suppress(ValueError):
            if len(secret := bytes.fromhex(read_text(secret_file))) == hashlib.sha256().digest_size:
                return identity, secret
        raise BadInput(f"{secret_file}: not 64 hex digits; restore it from a backup")

    def save(self, folder: Path, secret: bytes | None) -> None:
        if secret:
            write_durably(folder / SECRET_FILE, f"{secret.hex()}\n".encode(), replace=False, mode=0o600)
        lines = (f'{name} = "{value}"\n' for name, value in self.model_dump(exclude_none=True).items())
        write_durably(folder / IDENTITY_FILE, "".join(lines).encode(), replace=False)

    def seal(self, content: bytes) -> str:
        """Any machine can seal, and only one with the secret can open."""
        from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey

        public = X25519PublicKey.from_public_bytes(bytes.fromhex(self.sealing_key))
        return _SEALED + base64.b64encode(_suite().encrypt(content, public)).decode()


def unseal(sealed: str, secret: bytes | None, key: SigningKey) -> bytes | None:
    from cryptography.exceptions import InvalidTag

    if not sealed.startswith(_SEALED):
        return key.unseal(sealed)
    with suppress(InvalidTag, ValueError):
        return secret and _suite().decrypt(base64.b64decode(sealed.removeprefix(_SEALED)), _opening_key(secret))
    return None


def _opening_key(secret: bytes) -> "X25519PrivateKey":
    from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

    return X25519PrivateKey.from_private_bytes(bytes.fromhex(keyed_digest(secret, b"opening key")))


def _suite() -> "Suite":
    from cryptography.hazmat.primitives.hpke import AEAD, KDF, KEM, Suite

    return Suite(KEM.X25519, KDF.HKDF_SHA256, AEAD.CHACHA20_POLY1305)
