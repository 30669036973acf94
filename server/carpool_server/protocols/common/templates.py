"""Decodes a request without parsing it, if one like it has been parsed before.

Most requests differ from an earlier one only in their tensor data and their id. Those fields are
the holes of a template, and the rest is its skeleton. A message of the same length whose skeleton
is the same, byte for byte, has the same header, and its tensors are slices of it: no copy is made.

Only the protocol's own parser ever interprets a message. To learn which hole is which tensor, the
holes are marked and the message is parsed again. A transport that can is then taught the template.
"""

from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from carpool_batching import InvalidInput
from carpool_batching.core.layout import Buffer
from carpool_protos.wire import delimited_fields
from carpool_server.transports.calls import BundleHandler, Lesson, Piece, Teach


class Meaning(Protocol):
    @property
    def bundle_handler(self) -> BundleHandler | None:
        """What takes many requests that mean this, if they can be taken together."""


MeaningT = TypeVar("MeaningT", bound=Meaning)

# The header, the buffers in the order of its layout, and the id.
Decoded: TypeAlias = tuple[MeaningT, Sequence[Buffer], bytes]

_MAX_TEMPLATES = 4096
_MAX_SKELETON_BYTES = 2048
_MAX_CUTS_PER_LENGTH = 8
_MAX_HOLES = 255
# A length is learned if it comes again within this many others, so that rare ones take no memory.
_RECENT_LENGTHS = 128
# A full cache starts afresh after this many misses for each template, as learning costs a few.
_MISSES_BEFORE_RESET = 64
# Below this, copying a tensor out is cheaper than making a view of it.
_VIEW_FROM_BYTES = 1024


class _Template(NamedTuple):
    header: Any
    buffers: Callable[[Any], tuple[Any, ...]]
    id: slice | None
    lesson: Lesson | None


class _Cut(NamedTuple):
    """One placing of holes, and the skeletons that have been seen around them."""

    holes: tuple[tuple[int, int], ...]
    skeleton: Callable[[bytes], Any]
    templates: dict[Any, _Template]


class TemplateCache(Generic[MeaningT]):
    """Wraps `parse`, which must check every length and must not look at the data or the id.

    Each of `data_fields` is a path of field numbers to raw tensor data, which `parse` returns as
    `bytes` that it has not changed. A request with any other kind of buffer is parsed each time.
    Only a request for which `recurs` is true is learned. Threads may share the cache: at worst
    they learn a template twice.
    """

    def __init__(
        self,
        parse: Callable[[bytes], Decoded[MeaningT]],
        data_fields: Sequence[tuple[int, ...]],
        id_field: int | None = None,
        recurs: Callable[[MeaningT], bool] = lambda _: True,
        patience: int = _MISSES_BEFORE_RESET,
    ) -> None:
        self._recurs = recurs
        self._patience = patience
        self._parse = parse
        self._data_fields = data_fields
        self._id_field = id_field
        self._cuts: dict[int, list[_Cut]] = {}
        self._templates = 0
        self._misses_when_full = 0
        self._lengths_seen: dict[int, int] = {}

    def decode(self, payload: bytes, teach: Teach | None = None) -> Decoded[MeaningT]:
        length = len(payload)
        for _, skeleton, templates in self._cuts.get(length, ()):
            if template := templates.get(skeleton(payload)):
                header, buffers, id_hole, lesson = template
                if teach and lesson:
                    teach(lesson)
                request_id = b"" if id_hole is None else _checked_text(payload[id_hole])
                whole = payload if length < _VIEW_FROM_BYTES else memoryview(payload)
                return header, buffers(whole), request_id
        decoded = self._parse(payload)
        is_raw = all(isinstance(b, bytes) for b in decoded[1])
        if is_raw and self._recurs(decoded[0]) and self._worth_learning(length):
            self._learn(payload, decoded[1])
        return decoded

    def _worth_learning(self, length: int) -> bool:
        """Only for a length that was seen lately, and seldom where learning has not helped."""
        if len(self._lengths_seen) >= _RECENT_LENGTHS:
            self._lengths_seen = {}
        misses = self._lengths_seen[length] = self._lengths_seen.get(length, 0) + 1
        if misses == 1 or (misses > 16 and misses % 8):
            return False
        if self._templates < _MAX_TEMPLATES:
            return True
        self._misses_when_full += 1
        if self._misses_when_full >= self._patience * _MAX_TEMPLATES:
            self._cuts, self._templates, self._misses_when_full = {}, 0, 0
        return False

    def _learn(self, payload: bytes, buffers: Sequence[bytes]) -> None:
        if len(payload) - sum(map(len, buffers)) > _MAX_SKELETON_BYTES:
            return
        try:
            found = (_find(payload, path, 0, len(payload)) for path in self._data_fields)
            data = sorted((start, end) for each in found for start, end in each if start < end)
            ids = list(_find(payload, (self._id_field or 0,), 0, len(payload)))
        except ValueError:
            return
        if len(ids) > 1 or len(data) > _MAX_HOLES or len(data) != sum(map(bool, buffers)):
            return
        marked = _marked(payload, [start for start, _ in data])
        header, marked_buffers, _ = self._parse(marked)
        places = [slice(0, 0)] * len(buffers)
        for index, buffer in enumerate(marked_buffers):
            if buffer:
                start, end = data[buffer[0] % len(data)]
                if len(buffer) != end - start or not marked.startswith(buffer, start):
                    return
                places[index] = slice(start, end)
        handler = header.bundle_handler
        lesson = handler and Lesson(handler, len(places), _pieces(payload, places, ids))
        template = _Template(header, _slicer(places), slice(*ids[0]) if ids else None, lesson)
        self._keep(payload, tuple(sorted(data + ids)), template)

    def _keep(self, payload: bytes, holes: tuple[tuple[int, int], ...], new: _Template) -> None:
        cuts = self._cuts.setdefault(len(payload), [])
        cut = next((cut for cut in cuts if cut.holes == holes), None)
        if cut is None:
            if len(cuts) >= _MAX_CUTS_PER_LENGTH:
                return
            edges = [0, *(edge for hole in holes for edge in hole), len(payload)]
            cut = _Cut(holes, itemgetter(*map(slice, edges[::2], edges[1::2])), {})
            cuts.append(cut)
        cut.templates[cut.skeleton(payload)] = new
        self._templates += 1


def _find(payload: bytes, path: tuple[int, ...], start: int, end: int) -> Iterator[tuple[int, int]]:
    for number, field_start, field_end in delimited_fields(payload, start, end):
        if number == path[0] and len(path) == 1:
            yield field_start, field_end
        elif number == path[0]:
            yield from _find(payload, path[1:], field_start, field_end)


def _marked(payload: bytes, starts: Sequence[int]) -> bytes:
    """A copy in which each hole begins with its own number."""
    whole, position = memoryview(payload), 0
    pieces: list[Buffer] = []
    for mark, start in enumerate(starts):
        pieces += (whole[position:start], bytes([mark]))
        position = start + 1
    return b"".join([*pieces, whole[position:]])


def _pieces(payload: bytes, places: Sequence[slice], ids: Sequence[tuple[int, int]]) -> list[Piece]:
    holes: list[tuple[int, int, Piece]] = [(start, end, end - start) for start, end in ids]
    holes += [
        (at.start, at.stop, (i, at.stop - at.start)) for i, at in enumerate(places) if at.stop
    ]
    pieces: list[Piece] = []
    position = 0
    for start, end, hole in sorted(holes, key=itemgetter(0)):
        pieces += (payload[position:start], hole)
        position = end
    return [*pieces, payload[position:]]


def _slicer(places: Sequence[slice]) -> Callable[[Any], tuple[Any, ...]]:
    if len(places) > 1:
        return itemgetter(*places)
    # Given one item, `itemgetter` would return it bare.
    return (lambda whole: (whole[places[0]],)) if places else (lambda whole: ())


def _checked_text(request_id: bytes) -> bytes:
    try:
        request_id.decode()
    except UnicodeDecodeError:
        raise InvalidInput("the request's id is not UTF-8 text") from None
    return request_id
