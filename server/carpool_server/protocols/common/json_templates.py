"""Teaches a transport the JSON bodies of a route, and makes replies that it can fill in.

Only the route's own decoder ever interprets a body. To learn which numbers are which tensor, they
are replaced by marks and the body is decoded again.
"""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import rapidjson
from aiohttp import web

from carpool_batching import Result, SessionError
from carpool_batching.core.layout import Buffer, Layout, TensorInfo
from carpool_server.protocols.common.json_body import off_loop
from carpool_server.protocols.common.question import Question
from carpool_server.transports.aiohttp.app import TEACHER
from carpool_server.transports.calls import Lesson, Piece, ReplyPart, Teach

JSON = ("content-type", "application/json")
MAY_COMPRESS = ("x-carpool-may-compress", "true")
"""It is for the transport, and is not sent."""

_DTYPES = re.compile(r"float(32|64)|u?int\d+")
# A string and, if it is a key, a value that is plain text or has nothing but numbers.
_MEMBER = re.compile(
    rb'"((?:[^"\\]|\\.)*+)"(?:\s*:\s*(?:"([^"\\]*+)"|([-\d\[][-+\d.eE\[\],\s]*+)))?', re.DOTALL
)
_MAX_BODY_BYTES = 4 * 2**20
_MAX_SKELETON_BYTES = 8192
_MARKS = 128  # They must fit every dtype.
# Learning costs a decoding, so after this many bodies for a path only one in as many is tried.
_EAGER_TRIES = 32
_MAX_PATHS = 4096


class Meaning(NamedTuple):
    layout: Layout
    buffers: Sequence[Buffer]
    id: str
    rest: object
    """All else that the body says."""


Decode: TypeAlias = Callable[[bytes], Meaning]


class Teaching:
    """Counts the bodies that came to Python, by their path. The event loop's thread owns it."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def begin(self, request: web.Request) -> "Lessons":
        """Call it before the model is looked at, so that nothing is taught of one that has gone."""
        path = request.rel_url.raw_path
        is_plain = not (request.query_string or "Content-Encoding" in request.headers)
        return Lessons(self, path, request.app[TEACHER](path) if is_plain else None)

    def is_worth_a_try(self, path: str) -> bool:
        if len(self._counts) >= _MAX_PATHS:
            self._counts.clear()
        self._counts[path] = count = self._counts[path] + 1
        return 1 < count <= _EAGER_TRIES or count % _EAGER_TRIES == 0


class Lessons(NamedTuple):
    teaching: Teaching
    path: str
    teach: Teach | None

    async def offer(
        self, body: bytes, question: Question, decode: Decode, data_key: bytes | None = None
    ) -> None:
        layout = question.header.layout
        is_learnable = len(body) <= _MAX_BODY_BYTES and all(map(has_plain_numbers, layout))
        if not (self.teach and is_learnable and self.teaching.is_worth_a_try(self.path)):
            return
        if pieces := await off_loop(len(body), pieces_of, body, decode, data_key):
            self.teach(Lesson(question.take_bundle, len(layout), pieces, question.late()))


class _Hole(NamedTuple):
    start: int
    end: int
    marks: Any
    """An array, or `None` for the id."""


def has_plain_numbers(tensor: TensorInfo) -> bool:
    return bool(_DTYPES.fullmatch(tensor.dtype) and tensor.size)


def pieces_of(body: bytes, decode: Decode, data_key: bytes | None = None) -> list[Piece] | None:
    """The template that `body` fits. With `data_key`, only that key's numbers are a tensor's."""
    try:
        layout, buffers, request_id, meaning = decode(body)
        # A mark that was there already would seem to come from a hole that has no effect.
        taken = {t.view(buffer).flat[0] for t, buffer in zip(layout, buffers, strict=True)}
        id_mark = "!" if request_id == "?" else "?"
        holes = _holes(body, data_key, request_id, [m for m in range(_MARKS) if m not in taken])
        if holes is None or sum(hole.marks is not None for hole in holes) != len(layout):
            return None
        if sum(hole.marks is None for hole in holes) != bool(request_id):
            return None  # Another key is named so too, or the id has escapes.
        edges = [0, *(edge for hole in holes for edge in hole[:2]), len(body)]
        skeleton = [body[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
        if sum(map(len, skeleton)) > _MAX_SKELETON_BYTES:
            return None
        marked = [id_mark if h.marks is None else str(h.marks.tolist()) for h in holes]
        again = decode(b"".join(_interleaved(skeleton, [text.encode() for text in marked])))
    except (SessionError, ValueError):
        return None
    if (again[0], *again[2:]) != (layout, request_id and id_mark, meaning):
        return None
    arrays = [tensor.view(buffer).ravel() for tensor, buffer in zip(layout, again[1], strict=True)]
    pieces: list[Piece] = []
    for _, _, marks in holes:
        if marks is None:
            pieces.append(None)
            continue
        found = [i for i, array in enumerate(arrays) if np.array_equal(array, marks.ravel())]
        if len(found) != 1:
            return None
        pieces.append((found[0], layout[found[0]].dtype, marks.shape))
    return _interleaved(skeleton, pieces)


def _holes(
    body: bytes, data_key: bytes | None, request_id: str, first_marks: Sequence[int]
) -> list[_Hole] | None:
    holes: list[_Hole] = []
    for member in _MEMBER.finditer(body):
        key, text, numbers = member.groups()
        if key == b"id" and request_id and text is not None:
            holes.append(_Hole(*member.span(2), None))
        elif numbers and data_key in (None, key):
            numbers = numbers.rstrip(b", \t\r\n")
            if numbers.count(b"[") != numbers.count(b"]"):  # It is the start of a list of objects.
                continue
            if len(holes) >= len(first_marks):
                return None
            shape = np.shape(rapidjson.loads(numbers))
            marks = (first_marks[len(holes)] + np.arange(np.prod(shape, dtype=int))) % _MARKS
            holes.append(
                _Hole(member.start(3), member.start(3) + len(numbers), marks.reshape(shape))
            )
        if len(holes) > _MARKS:
            return None
    return holes


def _interleaved(skeleton: Sequence[Any], holes: Sequence[Any]) -> list[Any]:
    return [*(each for pair in zip(skeleton, holes, strict=False) for each in pair), skeleton[-1]]


class Slot:
    """Stands in a reply for the numbers of the output at `index`, nested as `shape`."""

    def __init__(self, index: int, tensor: TensorInfo, shape: Sequence[int]) -> None:
        self.index, self.dtype, self.shape = index, tensor.dtype, tuple(shape)


class ReplyForm:
    """A JSON reply with slots, less its first `skip` characters."""

    def __init__(self, reply: Any, skip: int = 0) -> None:
        self._slots: list[Slot] = []
        # A control character in a string would be escaped, so this one can only be a slot.
        text = rapidjson.dumps(reply, ensure_ascii=False, default=self._note)
        self._fixed = text[skip:].encode().split(b"\1")

    def parts(self, result: Result) -> list[ReplyPart]:
        numbers = [(result.buffers[slot.index], slot.dtype, slot.shape) for slot in self._slots]
        return _interleaved(self._fixed, numbers)

    def _note(self, slot: Slot) -> Any:
        self._slots.append(slot)
        return rapidjson.RawJSON("\1")
