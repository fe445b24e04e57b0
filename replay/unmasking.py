"""Finding a recorded episode's secrets again in its task, since the record holds none."""

import json
from collections.abc import Iterator
from contextlib import ExitStack

from tracelake.replay.sources import Unavailable
from tracelake.sandbox.environment import Environment, Task
from tracelake.stream.home import Home
from tracelake.stream.masking import MASK, PLACEHOLDER, Placeholders
from tracelake.stream.recording import Recording


def unmasked(recording: Recording, environment: Environment, task: Task, home: Home) -> tuple[bytes, dict[str, str]]:
    """The final state that the verifier saw, and the secret of each placeholder in it and in the calls."""
    assert recording.verdict and recording.verdict.final_state
    state = home.blobs.get(recording.verdict.final_state)
    if MASK.encode() in state:
        raise Unavailable("its final state was stored with secrets masked beyond recovery")
    if not (digests := recording.verdict.secret_digests):
        return state, {}
    wanted, secrets = {digest: placeholder for placeholder, digest in digests.items()}, {}
    for candidate in _candidates(list(digests), environment, task, state, Placeholders(home.masker)):
        if placeholder := wanted.pop(home.key.secret_digest(recording.id, candidate), None):
            secrets[placeholder] = candidate
        if not wanted:
            text = PLACEHOLDER.sub(lambda each: secrets.get(each[0], each[0]), state.decode(errors="surrogateescape"))
            return text.encode(errors="surrogateescape"), secrets
    raise Unavailable("its final state or calls hold a secret that is not stored, and that its task does not give")


def _candidates(
    placeholders: list[str], environment: Environment, task: Task, state: bytes, found: Placeholders
) -> Iterator[str]:
    yield from placeholders
    found.mask(task.prompt)
    found.mask_values(task.artifact)
    for before, _ in (environment.changes(task, state) or {}).values():
        found.mask_bytes(before)
    yield from _spellings(found)
    with ExitStack() as cleanup:
        cleanup.callback((session := environment.reset(task)).teardown)
        found.mask_bytes(session.snapshot())
    yield from _spellings(found)


def _spellings(found: Placeholders) -> Iterator[str]:
    for secret in list(found.secrets.values()):
        yield from (secret, json.dumps(secret)[1:-1])
