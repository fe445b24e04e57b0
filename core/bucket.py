"""Storage on an S3-compatible store."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import IO, Any

from botocore.exceptions import ClientError
from pyarrow import fs

from tracelake.core.aws import AWS_ERRORS, Access, client, current_access
from tracelake.core.errors import BadInput, TracelakeError
from tracelake.core.leases import Leases
from tracelake.core.storage import Storage

_URI = re.compile(r"s3://[a-z0-9][a-z0-9.-]{1,62}(/[\w-][\w.=-]*)*", re.ASCII)


class Bucket(Storage):
    def __init__(self, uri: str) -> None:
        self.uri = uri.rstrip("/")
        if not _URI.fullmatch(self.uri):
            raise BadInput(f"{uri!r} is not s3://BUCKET/PREFIX, in letters, digits and . _ = -")
        self._prefix = self.uri.removeprefix("s3://")

    @property
    def filesystem(self) -> Any:
        return _filesystem(current_access())

    def within(self, name: str) -> "Bucket":
        return Bucket(f"{self.uri}/{name}")

    @contextmanager
    def reading(self, name: str) -> Iterator[IO[bytes]]:
        with self._guarded(), self.filesystem.open_input_file(f"{self._prefix}/{name}") as file:
            yield file

    @contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        with self._guarded():
            try:
                with self.filesystem.open_output_stream(f"{self._prefix}/{name}", compression=None) as file:
                    yield file
            except BaseException:
                # Arrow completes an upload whenever it closes one.
                with suppress(TracelakeError):
                    self.remove(name)
                raise

    def stamp(self, name: str) -> object | None:
        with self._guarded():
            found = self.filesystem.get_file_info(f"{self._prefix}/{name}")
        return (found.mtime_ns, found.size) if found.is_file else None

    def sizes(self) -> dict[str, int]:
        with self._guarded():
            found = self.filesystem.get_file_info(fs.FileSelector(self._prefix, allow_not_found=True, recursive=True))
        return {each.path.removeprefix(f"{self._prefix}/"): each.size for each in found if each.is_file}

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError), self._guarded():
            self.filesystem.delete_file(f"{self._prefix}/{name}")

    def put(self, name: str, content: bytes, *, replace: bool = True) -> bool:
        """Of a small file. Without `replace`, the first of several writers wins, and the others get False."""
        with self._guarded():
            try:
                client(current_access()).put_object(
                    **self._object(name), Body=content, **({} if replace else {"IfNoneMatch": "*"})
                )
            except ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] in (409, 412) and not replace:
                    return False
                raise
        return True

    def read_with_age(self, name: str) -> tuple[bytes, float] | None:
        """The age is in whole seconds, and by the store's clock alone."""
        store = client(current_access())
        with self._guarded(), suppress(store.exceptions.NoSuchKey):
            reply = store.get_object(**self._object(name))
            now = parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"])
            return reply["Body"].read(), (now - reply["LastModified"]).total_seconds()
        return None

    def _object(self, name: str) -> dict[str, str]:
        bucket, _, key = f"{self._prefix}/{name}".partition("/")
        return {"Bucket": bucket, "Key": key}

    def leases(self, seconds: float) -> Leases:
        from tracelake.core.bucket_leases import BucketLeases

        return BucketLeases(self.within("leases"), seconds)

    def presigned_url(self, name: str, seconds: int) -> str:
        """With it, anyone can read that one file for so long."""
        with self._guarded():
            return str(client(current_access()).generate_presigned_url("get_object", self._object(name), seconds))

    def delta_options(self) -> dict[str, str]:
        access = current_access()
        options = {"aws_region": access.region, "aws_conditional_put": "etag", "max_retries": "3"}
        options |= {"aws_access_key_id": access.key_id, "aws_secret_access_key": access.secret}
        options |= {"aws_session_token": access.token} if access.token else {}
        if endpoint := access.endpoint:
            options |= {"aws_endpoint_url": endpoint, "aws_allow_http": str(endpoint.startswith("http://")).lower()}
        return options

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except (OSError, *AWS_ERRORS) as error:
            raise TracelakeError(f"{self.uri}: {error}") from error


@lru_cache(maxsize=2)
def _filesystem(access: Access) -> Any:
    keys = {"access_key": access.key_id, "secret_key": access.secret, "session_token": access.token}
    return fs.S3FileSystem(
        endpoint_override=access.endpoint, region=access.region, allow_delayed_open=True, request_timeout=60, **keys
    )
