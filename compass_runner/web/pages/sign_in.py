"""Signing in and out."""

from attrs import field, frozen
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from ...protocol import codec
from ...protocol.errors import Code, CompassError
from ...server.sign_in import COOKIE_SECONDS
from ..api.decoding import json_object
from ..calls import call_of


@frozen
class _Form:
    token: str = field(default="", repr=False)
    # A link has this in its fragment, which reaches no log, and which no link preview uses up.
    code: str = field(default="", repr=False)


async def sign_in(request: Request) -> Response:
    call, form = call_of(request), codec.structure(await json_object(request), _Form, "form")
    if form.code:
        cookie = await call.api.sign_ins.with_code(form.code)
        problem = "this link has been used or has expired; `compass-runner ui` prints a new one"
    else:
        cookie = await call.api.sign_ins.with_token(form.token.strip())
        problem = (
            "this is not a valid client token; `compass-runner token create --client` makes one"
        )
    if cookie is None:
        raise CompassError(Code.PERMISSION_DENIED, problem)
    response = JSONResponse({})
    # With no path, the browser takes this request's folder, which includes any proxy's prefix.
    # `Origin` tells whether the browser uses TLS, even if a proxy has ended it.
    response.set_cookie(
        call.cookie_name,
        cookie,
        max_age=COOKIE_SECONDS,
        path=None,
        secure=request.headers.get("origin", "").startswith("https:"),
        httponly=True,
        samesite="lax",
    )
    return response


async def sign_out(request: Request) -> Response:
    call = call_of(request)
    if not isinstance(call.caller, CompassError):
        await call.api.sign_ins.sign_out(request.cookies.get(call.cookie_name, ""))
    elif call.caller.code.transient:  # The cookie would stay valid, and the user must know.
        raise call.caller
    response = JSONResponse({})
    response.set_cookie(call.cookie_name, max_age=0, path=None)
    return response
