"""The secrets of a recorded episode, for judging it or playing it again."""

import json

from tracelake.replay.sources import Unavailable
from tracelake.stream.episode_record import EpisodeRecord
from tracelake.stream.keys import SigningKey


def secrets_of(record: EpisodeRecord, key: SigningKey) -> dict[str, str]:
    """By placeholder."""
    if not (record.verdict and record.verdict.sealed_secrets):
        return {}
    if (content := key.unseal(record.verdict.sealed_secrets)) is None:
        raise Unavailable("its secrets are sealed under another home's key")
    return dict(json.loads(content))
