"""Asks for tokens and client certificates before any HTTP route is served."""

import base64
from collections.abc import Collection

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler, Middleware

from carpool_batching import Code
from carpool_server.transports.calls import Guard

# A browser adds a remembered password to requests that other sites cause, so it is good for
# reading alone.
_BROWSER_METHODS = (hdrs.METH_GET, hdrs.METH_HEAD)


def demand_certificate(probes: Collection[str]) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        # The handshake has verified whatever certificate there is.
        if _route(request) in probes or request.get_extra_info("peercert"):
            return await handler(request)
        return web.json_response({"error": "this request needs a client certificate"}, status=403)

    return check


def demand_token(guard: Guard) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        refusal = guard(_route(request), _authorization(request))
        if refusal is None:
            return await handler(request)
        if refusal.code is not Code.UNAUTHENTICATED:
            return web.json_response({"error": refusal.message}, status=403)
        response = web.json_response({"error": refusal.message}, status=401)
        response.headers.add(hdrs.WWW_AUTHENTICATE, 'Bearer realm="Carpool"')
        if request.method in _BROWSER_METHODS:
            response.headers.add(hdrs.WWW_AUTHENTICATE, 'Basic realm="Carpool"')
        return response

    return check


def _route(request: web.Request) -> str:
    """The pattern that the router matched, so that no spelling of a path can pass for another."""
    resource = request.match_info.route.resource
    return resource.canonical if resource is not None else ""


def _authorization(request: web.Request) -> str:
    """A browser cannot send a bearer token, so it gives the token as a password."""
    given = request.headers.get(hdrs.AUTHORIZATION, "")
    scheme, _, encoded = given.partition(" ")
    if scheme.lower() != "basic" or request.method not in _BROWSER_METHODS:
        return given
    try:
        return "Bearer " + base64.b64decode(encoded).decode().partition(":")[2]
    except ValueError:
        return ""
