"""Signing in and out."""

import re
from urllib.parse import parse_qs

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from tracelake.server.guard import COOKIE, cookie_for, is_same
from tracelake.server.rendering import page
from tracelake.server.state import State

router = APIRouter()
_MAX_FORM_BYTES = 2**16


@router.api_route("/login", methods=["GET", "POST"])
async def login_page(request: Request, state: State, then: str = "/") -> Response:
    if state.token is None:
        return RedirectResponse("/", 303)
    if request.method == "GET":
        return page(request, "login", is_wrong=False)
    form = b""
    async for part in request.stream():
        if len(form := form + part) > _MAX_FORM_BYTES:
            break
    if not is_same(parse_qs(form.decode(errors="replace")).get("token", [""])[0], state.token):
        return page(request, "login", 401, is_wrong=True)
    response = RedirectResponse(then if re.match(r"/\w", then) else "/", 303)
    response.set_cookie(
        COOKIE, cookie_for(state.token), httponly=True, samesite="lax", secure=request.url.scheme == "https"
    )
    return response


@router.post("/logout")
async def logout_page() -> Response:
    response = RedirectResponse("/login", 303)
    response.delete_cookie(COOKIE, httponly=True)
    return response
