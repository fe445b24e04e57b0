"""The endpoint, region and credentials for S3, found once by AWS's own chain and handed to every library.

Left to themselves, Arrow and delta-rs each follow another part of that chain.
"""

import os
import threading
from functools import lru_cache
from typing import Any, NamedTuple

from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.session import Session

from tracelake.core.errors import StorageFailed, TracelakeError

AWS_ERRORS = BotoCoreError, ClientError
_SESSION_LOCK = threading.Lock()


class Access(NamedTuple):
    endpoint: str | None
    region: str
    key_id: str
    secret: str
    token: str | None


def current_access() -> Access:
    """Temporary credentials are renewed well before they expire, so ask again for each piece of work."""
    try:
        with _SESSION_LOCK:
            endpoint, region, credentials = _found(
                tuple(sorted((name, os.environ[name]) for name in os.environ if name.startswith("AWS_")))
            )
        keys = credentials.get_frozen_credentials()
    except AWS_ERRORS as error:
        raise StorageFailed(f"the credentials for S3 cannot be had: {error}") from None
    return Access(endpoint, region, keys.access_key, keys.secret_key, keys.token)


@lru_cache(maxsize=2)
def client(access: Access) -> Any:
    """For what Arrow lacks: conditional writes, the store's clock and presigned URLs."""
    config = Config(
        signature_version="s3v4",
        s3={"addressing_style": "path" if access.endpoint else "auto"},
        connect_timeout=5,
        read_timeout=20,
        retries={"mode": "standard", "total_max_attempts": 2},
        # Many S3-compatible stores refuse the newer checksums.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    keys = {
        "aws_access_key_id": access.key_id,
        "aws_secret_access_key": access.secret,
        "aws_session_token": access.token,
    }
    return Session().create_client("s3", access.region, endpoint_url=access.endpoint, config=config, **keys)


@lru_cache(maxsize=1)
def _found(variables: tuple[tuple[str, str], ...]) -> tuple[str | None, str, Any]:
    session, given = Session(), dict(variables)
    profile = session.get_scoped_config()
    service = session.full_config.get("services", {}).get(profile.get("services"), {}).get("s3", {})
    endpoint = given.get("AWS_ENDPOINT_URL_S3") or given.get("AWS_ENDPOINT_URL")
    region = given.get("AWS_REGION") or session.get_config_variable("region") or "us-east-1"
    if (credentials := session.get_credentials()) is None:
        cure = "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give this machine a role"
        raise TracelakeError(f"there are no credentials for S3; {cure}")
    return endpoint or service.get("endpoint_url") or profile.get("endpoint_url"), region, credentials
