"""JSON over HTTP, for the REST protocols: bodies to arrays, and arrays back to text.

A thread keeps large bodies off the event loop only if it lets go of the GIL now and then, and no
single call into rapidjson or numpy does. So both are given their work in pieces.
"""

import asyncio
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import rapidjson
from aiohttp import web

from carpool_batching import Code, InvalidInput, SessionError
from carpool_batching.core.casting import cast
from carpool_batching.core.dtypes import STRING_DTYPES, Array
from carpool_batching.core.layout import MAX_RANK
from carpool_server.protocols.common.limits import too_many
from carpool_server.transports.aiohttp.bodies import BODIES

T = TypeVar("T")

# Less than this is handled in about the time that a hand-over to a thread takes.
_INLINE_BYTES = 16 * 1024
_PIECE_ELEMENTS = 4096
# Two bytes of JSON make a list of 60 to 90. This many hold 160 images of 224 by 224 pixels.
MAX_CONTAINERS = 2**23
_ZLIB_FORMATS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_KINDS = {
    bool: "true or false",
    int: "a number",
    float: "a number",
    str: "text",
    bytes: "bytes",
    list: "a list",
    dict: "an object",
    type(None): "null",
}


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


def kind_of(value: object) -> str:
    """Describes a JSON value for an error message, without quoting it."""
    return _KINDS[type(value)]


def to_array(name: str, value: Any, dtype: str) -> Array:
    """A JSON value, nested to any rank, as an array of that shape. Errors name the input."""
    shape, items, kinds = _flatten(name, value)
    wanted: set[type] = {str, bytes} if dtype in STRING_DTYPES else {int, float}
    # Checked before numpy sees them: it would widen every element to the longest string.
    if stray := kinds - wanted - ({bool} if dtype == "bool" else set()):
        raise InvalidInput(
            f"input {name!r} holds {min(map(_KINDS.__getitem__, stray))}, expected {dtype}"
        )
    pieces = [cast(name, piece, dtype) for piece in _in_pieces(items)] or [cast(name, [], dtype)]
    return np.concatenate(pieces).reshape(shape)


def array_json(name: str, array: Array) -> rapidjson.RawJSON:
    """An array as nested lists, for `dumps`. A float has the fewest digits that give it back."""
    try:
        return rapidjson.RawJSON(_array_text(array))
    except UnicodeError:
        raise InvalidInput(f"output {name!r} is not UTF-8 text, so JSON cannot hold it") from None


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


def _flatten(name: str, value: Any) -> tuple[list[int], list[Any], set[type]]:
    """The shape of nested lists, their elements, and the elements' types."""
    shape: list[int] = []
    items = [value]
    while list in (kinds := _distinct(type, items)):
        if len(kinds) > 1 or len(_distinct(len, items)) > 1:
            raise InvalidInput(f"input {name!r} is ragged: its rows differ in length")
        if len(shape) == MAX_RANK:
            raise InvalidInput(f"input {name!r} is nested more than {MAX_RANK} deep")
        shape.append(len(items[0]))
        items = items[0] if len(items) == 1 else _joined(items)
    return shape, items, kinds


def _distinct(describe: Callable[[Any], T], items: list[Any]) -> set[T]:
    return {found for piece in _in_pieces(items) for found in set(map(describe, piece))}


def _joined(rows: list[list[Any]]) -> list[Any]:
    items: list[Any] = []
    for piece in _in_pieces(rows):
        items += chain.from_iterable(piece)
    return items


def _in_pieces(items: list[Any]) -> Iterator[list[Any]]:
    return (items[i : i + _PIECE_ELEMENTS] for i in range(0, len(items), _PIECE_ELEMENTS))


def _array_text(array: Array) -> str:
    if array.size > _PIECE_ELEMENTS:
        step = _PIECE_ELEMENTS // (array.size // len(array))
        if not step:
            return f"[{','.join(map(_array_text, array))}]"
        rows = (_array_text(array[i : i + step])[1:-1] for i in range(0, len(array), step))
        return f"[{','.join(rows)}]"
    if array.dtype.name not in ("float16", "bfloat16", "float32"):
        return rapidjson.dumps(array.tolist(), ensure_ascii=False)
    # Python would print the 17 digits of the nearest float64.
    with np.errstate(invalid="ignore"):
        digits = array.astype(np.float32).astype(np.dtypes.StringDType())
    text = rapidjson.dumps(digits.tolist()).replace('"', "")
    return text.replace("nan", "NaN").replace("inf", "Infinity")
