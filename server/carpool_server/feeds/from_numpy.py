"""Feeds from .npy and .npz files, whole or a piece at a time. Nothing is ever unpickled."""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from io import BufferedReader
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from carpool_batching import InvalidInput, Tensors
from carpool_batching.core.casting import cast
from carpool_batching.core.dtypes import Array
from carpool_server.feeds.form import Block, RowForm, Rows

MAX_PIECE_BYTES = 2**31
_PIECE_BYTES = 2**20
# What numpy and zipfile raise for a file that is damaged, encrypted or oddly compressed.
_DAMAGE = (ValueError, EOFError, TokenError, zipfile.BadZipFile, zlib.error, RuntimeError)


def numpy_rows(stream: BufferedReader, form: RowForm) -> Rows:
    columns = _columns(stream, form)
    for name, column in columns.items():
        _check_fit(name, column, form)
    lengths = {column.shape[0] for column in columns.values()}
    if len(lengths) > 1:
        each = ", ".join(f"{name!r} has {column.shape[0]}" for name, column in columns.items())
        raise InvalidInput(f"its arrays need as many rows each, but {each}")
    return Rows(_rows(columns, form), max(lengths, default=0))


def numpy_request(
    stream: BufferedReader, form: RowForm, check_size: Callable[[int], None]
) -> Tensors:
    """The whole file as one request. `check_size` gets its inflated size, before it is read."""
    columns = _columns(stream, form)
    check_size(sum(math.prod(column.shape) * column.dtype.itemsize for column in columns.values()))
    with _damage_explained():
        return {
            name: cast(name, column.read(column.shape), form.spec.inputs[name].dtype)
            for name, column in columns.items()
        }


class _Column:
    """One array, of which only the header has been read."""

    def __init__(self, name: str, stream: IO[bytes]) -> None:
        is_first_format = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_format else npy.read_array_header_2_0
        self.shape, self._by_column, self.dtype = read_header(stream)
        self._stream = stream
        if self.dtype.hasobject:
            raise InvalidInput(
                f"the array for {name!r} holds pickled Python objects, which are not read; save "
                "text with .astype(str), and rows of different lengths as JSON"
            )
        if min(self.shape, default=0) < 0:
            raise ValueError("its shape is negative")
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def rows_per_piece(self) -> int:
        # In Fortran order each row is spread over the whole file.
        return max(1, self.shape[0] if self._by_column else _PIECE_BYTES // (self.row_bytes or 1))

    def read(self, shape: tuple[int, ...]) -> Array:
        size = math.prod(shape) * self.dtype.itemsize
        if len(data := self._stream.read(size)) < size:
            raise EOFError("it ends before its last row")
        return np.ndarray(shape, self.dtype, data, order="F" if self._by_column else "C")

    def __iter__(self) -> Iterator[Array]:
        left = self.shape[0]
        while rows := min(left, self.rows_per_piece):
            piece = self.read((rows, *self.shape[1:]))
            yield from (piece[index, ...] for index in range(rows))
            left -= rows


def _columns(stream: BufferedReader, form: RowForm) -> dict[str, _Column]:
    with _damage_explained():
        return {name: _Column(name, member) for name, member in _members(stream, form).items()}


def _members(stream: BufferedReader, form: RowForm) -> dict[str, IO[bytes]]:
    start = stream.peek(len(npy.MAGIC_PREFIX))
    if start.startswith(npy.MAGIC_PREFIX):
        return {form.only_input("save them by name in a .npz file"): stream}
    if not start.startswith(b"PK"):
        raise ValueError("numpy.save and numpy.savez did not write it")
    archive = zipfile.ZipFile(stream)
    members = {member.removesuffix(".npy"): member for member in archive.namelist()}
    if list(members) == ["arr_0"]:  # What numpy.savez calls an array that it is given no name for.
        members = {form.only_input("give numpy.savez their names"): members["arr_0"]}
    return {name: archive.open(members[name]) for name in form.inputs_among(members)}


def _check_fit(name: str, column: _Column, form: RowForm) -> None:
    """Raises what would otherwise be the error of every row."""
    if not column.shape:
        raise InvalidInput(f"the array for {name!r} has no first dimension of rows")
    if column.rows_per_piece * column.row_bytes > MAX_PIECE_BYTES:
        raise InvalidInput(
            f"the array for {name!r} cannot be read in pieces under 2 GiB; save it in C order, "
            "with numpy.ascontiguousarray"
        )
    wanted = form.spec.inputs[name]
    cast(name, np.zeros(1, column.dtype), wanted.dtype)
    try:
        form.feed(name, np.broadcast_to(0, column.shape[1:]))
    except InvalidInput:
        raise InvalidInput(
            f"input {name!r} has shape {list(column.shape)}, expected {wanted.shape_text()}, "
            "with the rows first"
        ) from None
    form.check_dtype(name, column.dtype)


def _rows(columns: Mapping[str, _Column], form: RowForm) -> Iterator[Block]:
    dtypes = {name: form.spec.inputs[name].dtype for name in columns}
    with _damage_explained():
        for values in zip(*columns.values(), strict=True):
            named = zip(columns, values, strict=True)
            try:
                row = Block(
                    {name: form.feed(name, cast(name, x, dtypes[name])) for name, x in named}
                )
            except InvalidInput as error:
                row = Block(error)
            yield row


@contextmanager
def _damage_explained() -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise InvalidInput(f"it is not a whole numpy file ({error}); save it again") from None
