"""Storage on an S3-compatible store. The endpoint, region and credentials come from the usual AWS variables."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import IO, Any

from pyarrow import fs

from tracelake.core.errors import BadInput, TracelakeError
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
        return _filesystem(_endpoint(), _region())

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

    def delta_options(self) -> dict[str, str]:
        options = {"aws_region": _region(), "aws_conditional_put": "etag", "max_retries": "3"}
        if endpoint := _endpoint():
            options |= {"aws_endpoint_url": endpoint, "aws_allow_http": str(endpoint.startswith("http://")).lower()}
        return options

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except OSError as error:
            raise TracelakeError(f"{self.uri}: {error}") from error


def _endpoint() -> str | None:
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")


def _region() -> str:
    return os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"


@cache
def _filesystem(endpoint: str | None, region: str) -> Any:
    return fs.S3FileSystem(endpoint_override=endpoint, region=region, allow_delayed_open=True, request_timeout=60)
