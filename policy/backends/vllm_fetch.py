"""A middleware for `vllm serve`, by which a server fetches checkpoints from the bucket and needs no path of the home.

It runs in vLLM's environment, so it uses only the standard library.
"""

import asyncio
import hashlib
import hmac
import json
import os
import re
import shutil
import tempfile
from collections.abc import Awaitable, Callable
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.request import urlopen

ROUTE = "tracelake/weights"
Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
_NAME = re.compile(r"\w[\w.-]{0,199}", re.ASCII)
_MAX_BODY_BYTES, _TIMEOUT_SECONDS = 2**22, 60


class FetchWeights:
    """It takes `{"version", "files": {NAME: {"url", "sha256"}}, "keep": [VERSION]}`, and answers `{"path"}`."""

    def __init__(self, app: Callable[[Message, Receive, Send], Awaitable[None]]) -> None:
        self._app, self._lock = app, asyncio.Lock()
        self._folder = tempfile.TemporaryDirectory(prefix="tracelake-weights-")

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if (scope.get("method"), scope.get("path")) != ("POST", f"/{ROUTE}"):
            await self._app(scope, receive, send)
            return
        status, reply = await self._answer(dict(scope["headers"]).get(b"authorization", b""), receive)
        await send(
            {"type": "http.response.start", "status": status, "headers": [(b"content-type", b"application/json")]}
        )
        await send({"type": "http.response.body", "body": json.dumps(reply).encode()})

    async def _answer(self, authorization: bytes, receive: Receive) -> tuple[int, Message]:
        if (key := os.environ.get("VLLM_API_KEY")) and not hmac.compare_digest(authorization, f"Bearer {key}".encode()):
            return 401, {"error": "the key is not VLLM_API_KEY"}
        body, has_more = b"", True
        while has_more and len(body) <= _MAX_BODY_BYTES:
            message = await receive()
            body, has_more = body + message.get("body", b""), message.get("more_body", False)
        try:
            async with self._lock:
                return 200, {"path": str(await asyncio.to_thread(self._fetch, **json.loads(body)))}
        except (ValueError, TypeError, LookupError) as error:
            return 400, {"error": str(error)}
        except (OSError, HTTPException) as error:
            return 503, {"error": f"the weights could not be fetched: {error}"}

    def _fetch(self, version: str, files: dict[str, dict[str, str]], keep: list[str]) -> Path:
        if not all(map(_NAME.fullmatch, (version, *files))):
            raise ValueError("a version or a file has a name that is not plain")
        root = Path(self._folder.name)
        for old in [each for each in root.iterdir() if each.name not in (version, *keep)]:
            shutil.rmtree(old)
        if not (root / version).exists():
            (draft := root / ".draft").mkdir()
            for name, file in files.items():
                _download(file["url"], file["sha256"], draft / name)
            draft.rename(root / version)
        return root / version


def _download(url: str, sha256: str, path: Path) -> None:
    if not re.match("https?://", url):
        raise ValueError(f"{path.name}: its URL is not HTTP")
    with urlopen(url, timeout=_TIMEOUT_SECONDS) as reply, path.open("w+b") as file:
        shutil.copyfileobj(reply, file, 2**23)
        if reply.length:
            raise HTTPException(f"{path.name} ended early")
        file.seek(0)
        if hashlib.file_digest(file, "sha256").hexdigest() != sha256:
            raise ValueError(f"{path.name} in the bucket is not the file that the learner has")
