"""Who may ask, and what a browser may do with the answer."""

import hmac
from base64 import b64encode
from ipaddress import ip_address
from urllib.parse import urlencode, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

COOKIE = "tracelake"
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ip_address(host or "").is_loopback
    except ValueError:
        return False


def cookie_for(token: str) -> str:
    return hmac.digest(token.encode(), b"tracelake-cookie", "sha256").hex()


def is_same(given: str, wanted: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), wanted.encode(errors="replace"))


class Guard:
    def __init__(self, app: ASGIApp, token: str | None, *, has_login: bool) -> None:
        """With `has_login`, the dashboard's login page and what it loads need no token."""
        self._app, self._token, self._has_login = app, token, has_login

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        refusal = self._refusal(HTTPConnection(scope))
        await (refusal or self._app)(scope, receive, send_with_headers)

    def _refusal(self, request: HTTPConnection) -> Response | None:
        headers, path = request.headers, request.scope["path"]
        is_get = request.scope.get("method") == "GET"
        host, origin = headers.get("host", ""), headers.get("origin")
        try:
            name, origin_host = urlsplit(f"//{host}").hostname, origin and urlsplit(origin).netloc
        except ValueError:
            return _refused(400, "the Host or the Origin is not an address")
        # A stranger's name that resolves to this machine would let that site's pages read ours.
        if self._token is None and not is_loopback(name):
            return _refused(403, "without a token, only localhost and loopback addresses are served")
        is_a_visit = is_get and headers.get("sec-fetch-dest") == "document"
        is_from_elsewhere = headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_a_visit
        if is_from_elsewhere or (origin is not None and origin_host != host):
            return _refused(403, "requests from another site's pages are not served")
        is_open = path in ("/login", "/logout") or path.startswith("/static/")
        if self._token is None or (self._has_login and is_open):
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and is_same(given, self._token):
            return None
        # OpenEnv's client sets no header, but sends the password in its address.
        if scheme.lower() == "basic" and is_same(given, b64encode(f"token:{self._token}".encode()).decode()):
            return None
        if self._has_login and is_same(request.cookies.get(COOKIE, ""), cookie_for(self._token)):
            return None
        if self._has_login and is_get and "text/html" in headers.get("accept", ""):
            return RedirectResponse("/login?" + urlencode({"then": f"{path}?{request.url.query}".rstrip("?")}), 303)
        return _refused(401, "send the token as `Authorization: Bearer TOKEN`", {"WWW-Authenticate": "Bearer"})


def _refused(status: int, why: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse({"error": why}, status, headers)
