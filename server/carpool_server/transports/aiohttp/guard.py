"""Asks for tokens and client certificates before any HTTP route is served."""

from collections.abc import Collection

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler, Middleware

from carpool_batching import Code
from carpool_server.transports.calls import Endpoints, Hooks


def demand_certificate(probes: Collection[str], certified_by: str | None) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        # The handshake has verified whatever certificate there is.
        has_one = (
            certified_by in request.headers if certified_by else request.get_extra_info("peercert")
        )
        if has_one or _route(request) in probes:
            return await handler(request)
        return web.json_response({"error": "this request needs a client certificate"}, status=403)

    return check


def demand_token(hooks: Hooks, endpoints: Endpoints) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        refusal = hooks.guard and hooks.guard(
            _route(request), request.headers.get(hdrs.AUTHORIZATION, "")
        )
        if refusal is None:
            return await handler(request)
        is_sign_in = _route(request) in endpoints.sign_in_pages
        if not is_sign_in:  # A browser never sends a token for that.
            hooks.turned_away("token")
        if refusal.code is not Code.UNAUTHENTICATED:
            return web.json_response({"error": refusal.message}, status=403)
        if is_sign_in:
            response = await handler(request)
        elif shaped := endpoints.refusals.get(_route(request)):
            response = shaped(refusal)
        else:
            response = web.json_response({"error": refusal.message})
        response.set_status(401)
        response.headers[hdrs.WWW_AUTHENTICATE] = 'Bearer realm="Carpool"'
        return response

    return check


def _route(request: web.Request) -> str:
    """The pattern that the router matched, so that no spelling of a path can pass for another."""
    resource = request.match_info.route.resource
    return resource.canonical if resource is not None else ""
