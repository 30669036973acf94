"""JSON over HTTP, for the REST protocols: bodies to values, and values back to text.

A thread keeps large bodies off the event loop only if it lets go of the GIL now and then, and no
single call into rapidjson does. So it is given its work in pieces.
"""

import asyncio
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import rapidjson
from aiohttp import web

from carpool_batching import Code, InvalidInput, SessionError
from carpool_server.common.json_arrays import kind_of
from carpool_server.protocols.common.limits import too_many
from carpool_server.transports.aiohttp.bodies import BODIES

T = TypeVar("T")

# Less than this is handled in about the time that a hand-over to a thread takes.
_INLINE_BYTES = 16 * 1024
# Two bytes of JSON make a list of 60 to 90. This many hold 160 images of 224 by 224 pixels.
MAX_CONTAINERS = 2**23
_ZLIB_FORMATS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


async def off_loop(size: int, work: Callable[..., T], *arguments: Any) -> T:
    """Calls `work`, on a thread if `size`, the bytes that it has to go through, is large."""
    if size < _INLINE_BYTES:
        return work(*arguments)
    return await asyncio.to_thread(work, *arguments)


async def read_body(request: web.Request) -> bytes:
    """The body, inflated. The port's size limit holds for it both as sent and as inflated."""
    bodies = request.app[BODIES]
    body = await bodies.read(request)
    encoding = request.headers.get("Content-Encoding", "").lower()
    if encoding in ("", "identity") or not body:
        return body
    if encoding not in _ZLIB_FORMATS:
        raise InvalidInput("the body's Content-Encoding is neither gzip nor deflate")
    body = await asyncio.to_thread(_inflate, body, encoding, request.client_max_size)
    bodies.hold(len(body))
    return body


def parse_object(
    body: bytes, object_hook: Callable[[dict[str, Any]], Any] | None = None
) -> dict[str, Any]:
    """Parses a JSON object, with NaN and Infinity. The parser stops at about 1000 levels."""
    if len(body) > MAX_CONTAINERS and body.count(b"[") + body.count(b"{") > MAX_CONTAINERS:
        raise too_many(MAX_CONTAINERS, "lists and objects")
    try:
        text = body.decode("utf-8-sig")
        if "\0" in text:  # The parser would take it for the end.
            raise InvalidInput("the body is not JSON in UTF-8: it has a zero byte")
        pieces: Any = _Pieces(text)
        # NM_NATIVE is several times faster, but gets the last bit of one float in six wrong.
        value = rapidjson.load(pieces, object_hook=object_hook, number_mode=rapidjson.NM_NAN)
    except UnicodeDecodeError as error:
        raise InvalidInput(f"the body is not UTF-8 text, at byte {error.start}") from None
    except RecursionError:
        raise InvalidInput("the body's JSON is nested too deeply") from None
    except ValueError as error:
        raise InvalidInput(f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidInput(f"the body is {kind_of(value)}, expected a JSON object")
    return value


def dumps(value: Any) -> bytes:
    return rapidjson.dumps(value, ensure_ascii=False).encode()


def json_response(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=dumps(value), status=status, content_type="application/json")


class _Pieces:
    """Unlike `StringIO` it makes no copy, and being Python code it lets other threads run."""

    def __init__(self, text: str) -> None:
        self._text, self._end = text, 0

    def read(self, size: int) -> str:
        start, self._end = self._end, self._end + size
        return self._text[start : self._end]


def _inflate(body: bytes, encoding: str, limit: int) -> bytes:
    inflater = zlib.decompressobj(_ZLIB_FORMATS[encoding])
    try:
        inflated = inflater.decompress(body, limit + 1)
    except zlib.error:
        raise InvalidInput(f"the body is not valid {encoding} data") from None
    if len(inflated) > limit:
        message = f"the inflated request is larger than the limit of {limit} bytes"
        raise SessionError(Code.RESOURCE_EXHAUSTED, message)
    if not inflater.eof or inflater.unused_data:
        raise InvalidInput(f"the body is not one whole {encoding} stream")
    return inflated
