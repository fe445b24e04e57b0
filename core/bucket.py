"""Storage on an S3-compatible store."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import lru_cache, wraps
from typing import IO, Any, Concatenate, ParamSpec

from botocore.exceptions import BotoCoreError, ClientError
from pyarrow import fs

from tracelake.core.aws import AWS_ERRORS, Access, client, current_access
from tracelake.core.errors import BadInput, StorageFailed, TracelakeError
from tracelake.core.leases import Leases
from tracelake.core.outages import Outages, Result
from tracelake.core.storage import Storage

_URI = re.compile(r"s3://[a-z0-9][a-z0-9.-]{1,62}(/[\w-][\w.=-]*)*", re.ASCII)
_SAYS_BUSY = re.compile(r"slow_?down|service[_ ]?unavailable|internal(error|_failure)|too many requests", re.I)
_Given = ParamSpec("_Given")
# A store that has only just come back answers, so a few failures do not show a lasting fault.
_FAILURES_WHILE_THERE = 6
_QUICK_BYTES = 2**20


def _outlasting(
    method: Callable[Concatenate["Bucket", _Given], Result],
) -> Callable[Concatenate["Bucket", _Given], Result]:
    @wraps(method)
    def outlasting(bucket: "Bucket", /, *given: _Given.args, **named: _Given.kwargs) -> Result:
        return bucket.outlast(lambda: method(bucket, *given, **named), is_quick=True)

    return outlasting


class Bucket(Storage):
    def __init__(self, uri: str, outages: Outages | None = None) -> None:
        self.uri, self._outages = uri.rstrip("/"), outages or Outages()
        if not _URI.fullmatch(self.uri):
            raise BadInput(f"{uri!r} is not s3://BUCKET/PREFIX, in letters, digits and . _ = -")
        self._prefix = self.uri.removeprefix("s3://")

    @property
    def filesystem(self) -> Any:
        return _filesystem(current_access())

    def within(self, name: str) -> "Bucket":
        return Bucket(f"{self.uri}/{name}", self._outages)

    def impatient(self) -> "Bucket":
        """The same place, for calls that must fail at once during an outage."""
        return Bucket(self.uri)

    @property
    def waits(self) -> bool:
        return self._outages.are_waited_out

    def outlast(self, work: Callable[[], Result], *, is_quick: bool = False) -> Result:
        """Arrow, deltalake and DuckDB each word a failure in their own way, so the store is asked if it is there."""
        failures = 0

        def attempt() -> Result:
            nonlocal failures
            try:
                return work()
            except StorageFailed as error:
                if self.waits and error.can_pass:
                    failures = 0 if _SAYS_BUSY.search(str(error)) or not self._is_there() else failures + 1
                    error.can_pass = failures < _FAILURES_WHILE_THERE
                raise

        return self._outages.outlast("the bucket", attempt, is_quick=is_quick)

    def _is_there(self) -> bool:
        try:
            client(current_access()).head_object(**self._object("_probe"))
        except ClientError as error:
            status: int = error.response["ResponseMetadata"]["HTTPStatusCode"]
            return status < 500 and status not in (408, 429)
        except (BotoCoreError, StorageFailed):
            return False
        return True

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
                    self.impatient().remove(name)
                raise

    def write(self, name: str, content: bytes) -> None:
        """In one request, so that a failure need not remove what another writer may have put there."""
        self.put(name, content)

    @_outlasting
    def stamp(self, name: str) -> object | None:
        with self._guarded():
            found = self.filesystem.get_file_info(f"{self._prefix}/{name}")
        return (found.mtime_ns, found.size) if found.is_file else None

    def sizes(self) -> dict[str, int]:
        everything = fs.FileSelector(self._prefix, allow_not_found=True, recursive=True)
        found = self.outlast(self._guarded()(lambda: self.filesystem.get_file_info(everything)))
        return {each.path.removeprefix(f"{self._prefix}/"): each.size for each in found if each.is_file}

    @_outlasting
    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError), self._guarded():
            self.filesystem.delete_file(f"{self._prefix}/{name}")

    def put(self, name: str, content: bytes, *, replace: bool = True) -> bool:
        """Without `replace`, the first of several writers wins, and the others get False."""
        return self.outlast(lambda: self._put(name, content, replace), is_quick=len(content) <= _QUICK_BYTES)

    def _put(self, name: str, content: bytes, replace: bool) -> bool:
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

    @_outlasting
    def read_with_age(self, name: str) -> tuple[bytes, float] | None:
        """The age is in whole seconds, and by the store's clock alone."""
        store = client(current_access())
        with self._guarded(), suppress(store.exceptions.NoSuchKey):
            reply = store.get_object(**self._object(name))
            now = parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"])
            return reply["Body"].read(), (now - reply["LastModified"]).total_seconds()
        return None

    def check(self) -> None:
        """Other calls take a missing bucket for an empty one."""
        place = self._object("")
        with self._guarded():
            client(current_access()).list_objects_v2(Bucket=place["Bucket"], Prefix=place["Key"], MaxKeys=1)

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
            raise StorageFailed(f"{self.uri}: {error}") from error


@lru_cache(maxsize=2)
def _filesystem(access: Access) -> Any:
    keys = {"access_key": access.key_id, "secret_key": access.secret, "session_token": access.token}
    return fs.S3FileSystem(
        endpoint_override=access.endpoint, region=access.region, allow_delayed_open=True, request_timeout=60, **keys
    )
