"""Feeds from a table that comes in pieces, as CSV and Parquet do."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from io import BufferedReader
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from carpool_batching import InvalidInput
from carpool_batching.core.dtypes import STRING_DTYPES, Array
from carpool_batching.core.tables import loosely, match_columns
from carpool_server.common.json_arrays import to_array
from carpool_server.common.names import listed
from carpool_server.feeds.cells import (
    Faults,
    Notation,
    column_values,
    is_text,
    nested_value,
    spaced_like,
)
from carpool_server.feeds.form import Block, RowForm, Rows

_PIECE_ROWS = 8192
# Also the index that pandas saves.
_AN_ID = re.compile(r"(.*_)?id|unnamed.*|_index_level_0_|")


class Piece(NamedTuple):
    columns: Mapping[str, Any]
    """Arrow arrays."""
    lines: Sequence[int | None]
    faults: Mapping[int, InvalidInput] = {}


class TableForm:
    """Which columns make which input, and which are carried."""

    def __init__(self, header: Sequence[str], form: RowForm, notation: Notation) -> None:
        self._form, self._notation = form, notation
        self._sources: Mapping[str, list[str]]
        if (matrix := matrix_input(form)) and not match_columns(header, [matrix[0]]):
            self._sources = {matrix[0]: _by_place(header, *matrix, form)}
            self._carried = form.carried([c for c in header if c not in self._sources[matrix[0]]])
        else:
            inputs, self._carried = form.sort_columns(header, any_case=True)
            self._sources = {name: [column] for name, column in inputs.items()}
        self.needed = [*(c for each in self._sources.values() for c in each), *self._carried]
        if twice := [name for name in self.needed if header.count(name) > 1]:
            raise InvalidInput(f"two of its columns are called {twice[0]!r:.80}; rename one")

    def blocks(self, piece: Piece) -> Iterator[Block]:
        inputs = self._form.spec.inputs
        self._notation.learn(
            piece.columns[column]
            for name, columns in self._sources.items()
            for column in columns
            if inputs[name].dtype not in STRING_DTYPES and is_text(piece.columns[column])
        )
        faults = dict(piece.faults)
        values = {name: self._values(name, piece, faults) for name in self._sources}
        carried = {name: piece.columns[name] for name in self._carried if name in piece.columns}
        whole = Block({}, piece.lines, carried)
        if not self._form.whole and all(self._is_stacked(*named) for named in values.items()):
            shapes = {name: [n or 1 for n in (inputs[name].shape or ())[1:]] for name in values}
            feeds = {name: np.reshape(x, (-1, *shapes[name])) for name, x in values.items()}
            yield from _around(faults, whole._replace(feeds=feeds))
            return
        for row in range(whole.rows):
            one = whole.part(row, row + 1)
            try:
                if row in faults:
                    raise faults[row]
                yield one._replace(feeds={n: self._feed(n, x, row) for n, x in values.items()})
            except InvalidInput as error:
                yield one._replace(feeds=error)

    def _values(self, name: str, piece: Piece, faults: Faults) -> Array | list[Any]:
        """An array with a row for each of the piece's, or cells that each hold a list."""
        spec, sources = self._form.spec, self._sources[name]
        tensor, first = spec.inputs[name], piece.columns[sources[0]]
        takes_one = all(size in (None, 1) for size in tensor.shape or ())
        holds_json = is_text(first) and tensor.dtype not in STRING_DTYPES and _has_lists(first)
        if len(sources) == 1 and (pa.types.is_nested(first.type) or holds_json or not takes_one):
            return list(first.to_pylist())
        arrays = []
        for column in sources:
            title = name if len(sources) == 1 else column
            cells = piece.columns[column]
            if spec.is_table and tensor.dtype == "string" and is_text(cells):
                cells = spaced_like(spec.examples.get(name, ()), cells)
            array, found = column_values(title, cells, tensor.dtype, spec.is_table, self._notation)
            arrays.append(array)
            faults |= found | faults
        return arrays[0] if len(arrays) == 1 else np.stack(arrays, axis=1)

    def _is_stacked(self, name: str, values: Array | list[Any]) -> bool:
        return isinstance(values, np.ndarray) and self._form.spec.inputs[name].has_rows

    def _feed(self, name: str, values: Array | list[Any], row: int) -> Array:
        if isinstance(values, np.ndarray):
            return self._form.feed(name, values[row, ...])
        spec = self._form.spec
        value = nested_value(name, values[row])
        return self._form.feed(name, to_array(name, value, spec.inputs[name].dtype, spec.is_table))


def matrix_input(form: RowForm) -> tuple[str, int] | None:
    """The name and width of the only input, if a row of it can be a table's row."""
    if len(required := list(form.spec.required)) != 1:
        return None
    match form.spec.inputs[name := required[0]].shape:
        case (None | 1, int(width)) if width > 1 or form.spec.is_table:
            return name, width
    return None


def parquet_rows(stream: BufferedReader, form: RowForm) -> Rows:
    try:
        file = pq.ParquetFile(stream, buffer_size=2**16, pre_buffer=False)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise _damaged(error) from None
    counted = _counted_index(file)
    table = TableForm([*counted, *file.schema_arrow.names], form, Notation())

    def pieces() -> Iterator[Piece]:
        done = 0
        try:
            for batch in file.iter_batches(_PIECE_ROWS, use_threads=False):
                for name, numbers in counted.items():
                    batch = batch.append_column(name, pa.array(numbers[done:][: batch.num_rows]))
                done += batch.num_rows
                columns = {name: _decoded(batch.column(name)) for name in table.needed}
                yield Piece(columns, [None] * batch.num_rows)
        except (pa.ArrowException, OSError) as error:
            raise _damaged(error) from None

    return Rows((b for piece in pieces() for b in table.blocks(piece)), file.metadata.num_rows)


def _counted_index(file: Any) -> dict[str, range]:
    """pandas saves no column for an index of evenly spaced numbers, even if it is an id."""
    with suppress(ValueError, TypeError, LookupError):
        [index] = file.schema_arrow.pandas_metadata["index_columns"]
        name, numbers = index["name"], range(index["start"], index["stop"], index["step"])
        is_new = isinstance(name, str) and name not in file.schema_arrow.names
        if is_new and numbers[file.metadata.num_rows - 1] == numbers[-1]:
            return {name: numbers}
    return {}


def _by_place(header: Sequence[str], name: str, width: int, form: RowForm) -> list[str]:
    columns = [column for column in header if not form.sets_aside(column)]
    if len(columns) > width:
        columns = [column for column in columns if not _AN_ID.fullmatch(loosely(column))]
    if len(columns) != width:
        raise InvalidInput(
            f"input {name!r} takes {width} columns by their order, and there are {len(columns)}: "
            f"{listed(columns)}{form.how_to_set_aside if len(columns) > width else ''}"
        )
    return columns


def _around(faults: Faults, whole: Block) -> Iterator[Block]:
    start = 0
    for row in [*sorted(faults), whole.rows]:
        if start < row:
            yield whole.part(start, row)
        if row in faults:
            yield whole.part(row, row + 1)._replace(feeds=faults[row])
        start = row + 1


def _has_lists(cells: Any) -> bool:
    return any(cell.startswith("[") for cell in cells.slice(0, 8).drop_null().to_pylist())


def _decoded(cells: Any) -> Any:
    return cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells


def _damaged(error: Exception) -> InvalidInput:
    return InvalidInput(
        f"it is not a whole Parquet file ({str(error).strip():.200}); save it again"
    )
