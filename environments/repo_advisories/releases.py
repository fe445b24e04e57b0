"""Files from a Python package index, fetched by pinned hash. Nothing in them runs outside a jail."""

import hashlib
import html
import io
import os
import re
import urllib.request
import zipfile
from functools import cache
from http.client import HTTPException
from urllib.parse import urljoin

from pydantic import Field

from tracelake.core.errors import TracelakeError
from tracelake.core.files import cache_folder, write_durably
from tracelake.core.types import Digest, Settings
from tracelake.sandbox.jail.tree import Entry, Tree, from_tar

_SECONDS = 120


class Release(Settings):
    project: str = Field(pattern=r"^[a-z0-9][a-z0-9-]*$")
    version: str
    sha256: Digest


@cache
def unpacked(release: Release) -> Tree:
    """A source release without its top folder, or a wheel."""
    content = _content(release)
    if content.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(content)) as wheel:
            return {name: Entry(wheel.read(name)) for name in wheel.namelist() if not name.endswith("/")}
    files = from_tar(content, "r:gz").items()
    return {name.partition("/")[2]: Entry(entry.content) for name, entry in files if entry.kind == "file"}


def _content(release: Release) -> bytes:
    path = cache_folder() / "releases" / release.sha256
    if path.exists() and hashlib.sha256(content := path.read_bytes()).hexdigest() == release.sha256:
        return content
    named = f"{release.project} {release.version}"
    page = f"{os.environ.get('PIP_INDEX_URL', 'https://pypi.org/simple').rstrip('/')}/{release.project}/"
    try:
        link = re.search(rf'href="([^"]*)#sha256={release.sha256}"', _get(page).decode())
        if not link:
            raise TracelakeError(f"{named}: the index has no file with the pinned hash")
        content = _get(urljoin(page, html.unescape(link[1])))
    except (OSError, HTTPException) as error:
        raise TracelakeError(f"{named} could not be fetched: {error}") from None
    if hashlib.sha256(content).hexdigest() != release.sha256:
        raise TracelakeError(f"{named}: the file does not have the pinned hash")
    write_durably(path, content)
    return content


def _get(address: str) -> bytes:
    with urllib.request.urlopen(
        urllib.request.Request(address, headers={"Accept": "text/html, */*;q=0.1"}), timeout=_SECONDS
    ) as reply:
        return bytes(reply.read())
