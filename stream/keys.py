"""Ed25519 signing keys, and the file outside the log that says whose signatures count."""

import base64
import hashlib
import hmac
from collections.abc import Container
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from tracelake.core.errors import BadInput
from tracelake.core.files import read_text, read_toml, validated, write_durably
from tracelake.core.types import Digest, Settings
from tracelake.stream.episode_events import Role

# `cryptography` is imported where it is used, so that the sampler and the trainer load on a machine without it.
if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey


class SigningKey:
    def __init__(self, private: "Ed25519PrivateKey | None" = None) -> None:
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        self._private = private or Ed25519PrivateKey.generate()
        self.public = self._private.public_key().public_bytes_raw().hex()
        self._secret = self._private.private_bytes_raw()

    @classmethod
    def load_or_create(cls, path: Path) -> Self:
        from cryptography.hazmat.primitives import serialization
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        if not path.exists():
            write_durably(path, cls().pem(), replace=False, mode=0o600)
        try:
            private = serialization.load_pem_private_key(read_text(path).encode(), password=None)
        except (ValueError, TypeError):
            private = None
        if not isinstance(private, Ed25519PrivateKey):
            raise BadInput(f"{path}: not an unencrypted Ed25519 private key in PEM form")
        return cls(private)

    def pem(self) -> bytes:
        from cryptography.hazmat.primitives import serialization

        return self._private.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )

    def derive(self, message: bytes) -> str:
        """A digest that only this key's holder can work out."""
        return keyed_digest(self._secret, message)

    def unseal(self, sealed: str) -> bytes | None:
        """For what was stored before homes had a sealing key."""
        from cryptography.fernet import Fernet, InvalidToken

        key = hashlib.blake2b(digest_size=32, key=self._secret, person=b"tracelake-seal").digest()
        with suppress(InvalidToken):
            return Fernet(base64.urlsafe_b64encode(key)).decrypt(sealed.encode())
        return None

    def sign(self, message: bytes) -> str:
        return base64.b64encode(self._private.sign(message)).decode()


def keyed_digest(secret: bytes, message: bytes) -> str:
    return hashlib.blake2b(message, digest_size=32, key=secret, person=b"tracelake-derive").hexdigest()


def signature_holds(signer: str, signature: str, message: bytes, own: SigningKey | None = None) -> bool:
    if not signature.isascii():
        return False
    # Ed25519 gives one signature for a message, and making it again takes a fifth of the time of checking it.
    if own and own.public == signer and hmac.compare_digest(own.sign(message), signature):
        return True
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    try:
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(signer))
        key.verify(base64.b64decode(signature, validate=True), message)
    except (InvalidSignature, ValueError):
        return False
    return True


class TrustedKey(Settings):
    public: Digest
    roles: tuple[Role, ...]


class Trust(Settings):
    key: tuple[TrustedKey, ...] = ()

    @classmethod
    def load_or_create(cls, path: Path, own: SigningKey) -> Self:
        if not path.exists():
            entry = f'[[key]]\npublic = "{own.public}"\nroles = ["worker", "controller", "scope"]\n'
            write_durably(path, entry.encode(), replace=False)
        return validated(cls, read_toml(path), path)

    @cached_property
    def joined(self) -> dict[str | None, tuple[Role, ...]]:
        """The roles of the machines that were admitted, by key. The home's roster fills this and `revoked`."""
        return {}

    @cached_property
    def revoked(self) -> dict[str | None, list[Container[str]]]:
        """For each revocation of a key, the hashes of the events that it leaves standing."""
        return {}

    def allows(self, signer: str | None, role: Role, event_hash: str | None = None) -> bool:
        """Of a revoked key, only the events count that were in the log before."""
        if revocations := self.revoked.get(signer):
            return (
                self.ever_allowed(signer, role) and bool(event_hash) and all(event_hash in each for each in revocations)
            )
        return self.ever_allowed(signer, role)

    def before_revocations(self) -> "Trust":
        """For playing again what was recorded then."""
        (earlier := Trust(key=self.key)).joined.update(self.joined)
        return earlier

    def ever_allowed(self, signer: str | None, role: Role) -> bool:
        return self.lists(signer, role) or role in self.joined.get(signer, ())

    def lists(self, signer: str | None, role: Role) -> bool:
        """In trust.toml itself."""
        return any(key.public == signer and role in key.roles for key in self.key)
