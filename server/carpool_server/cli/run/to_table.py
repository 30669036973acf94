"""Answers as CSV or Parquet.

The columns are known only at the end, since `error` is one only if a row failed. Until then the
rows wait in an unnamed file.
"""

import base64
import math
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from carpool_batching import SessionSpec, Tensors
from carpool_batching.core.dtypes import Array
from carpool_server.cli.common.errors import UserError
from carpool_server.cli.run.to_json import ERROR, carried_json, free_name, refuse_clash
from carpool_server.feeds.cells import is_text
from carpool_server.feeds.form import Carried

_GROUP_ROWS, _GROUP_BYTES, _GROUP_PARTS = 2**15, 2**23, 2**11
_A_FORMULA = r"^[\s]*[=+\-@]|^[\t\r]"
_A_NUMBER = r"^\s*[+-]?([0-9][0-9.,]*|[.,][0-9]+)([eE][+-]?[0-9]+)?\s*$"


class _TableWriter(ABC):
    def __init__(self, file: BinaryIO, spec: SessionSpec) -> None:
        for name, tensor in spec.outputs.items():
            if tensor.dtype.startswith("complex"):
                raise UserError(
                    f"a table cannot hold output {name!r} ({tensor}); write a .npz file"
                )
        self._file, self._spec = file, spec
        self._spool = tempfile.TemporaryFile(dir=Path(file.name).parent)  # noqa: SIM115 (`close`)
        self._schemas: list[Any] = []
        self._waiting: list[Any] = []
        self._rows = self._bytes = 0
        self._answered: dict[str, None] = {}
        self._error = ERROR

    def add(self, outputs: Tensors, carried: Carried) -> None:
        columns = {k: x for named in outputs.items() for k, x in self._output(*named).items()}
        refuse_clash(carried, columns)
        self._answered |= dict.fromkeys(columns)
        self._put(carried, columns)

    def add_failure(self, number: int, message: str, carried: Carried) -> None:
        self._error = free_name(ERROR, [*carried, *self._spec.outputs])
        self._put(carried, {self._error: pa.array([message.encode(errors="replace").decode()])})

    def finish(self) -> None:
        self._flush()
        found = _together(pa.unify_schemas, self._schemas)
        last = [*self._answered, self._error]
        schema = pa.schema(
            sorted(found, key=lambda f: last.index(f.name) if f.name in last else -1)
        )
        self._spool.seek(0)
        groups = (pa.ipc.open_stream(self._spool).read_all() for _ in self._schemas)
        self._write(schema, (_conformed(group, schema) for group in groups))

    def close(self) -> None:
        self._spool.close()

    @abstractmethod
    def _output(self, name: str, array: Array) -> Mapping[str, Any]: ...

    @abstractmethod
    def _carried(self, name: str, values: Any) -> Any: ...

    @abstractmethod
    def _write(self, schema: Any, groups: Iterator[Any]) -> None: ...

    def _put(self, carried: Carried, columns: Mapping[str, Any]) -> None:
        table = pa.table({**{n: self._carried(n, x) for n, x in carried.items()}, **columns})
        self._waiting.append(table)
        self._rows, self._bytes = self._rows + table.num_rows, self._bytes + table.nbytes
        is_full = self._rows >= _GROUP_ROWS or self._bytes >= _GROUP_BYTES
        if is_full or len(self._waiting) >= _GROUP_PARTS:
            self._flush()

    def _flush(self) -> None:
        if self._waiting:
            group = _together(pa.concat_tables, self._waiting).combine_chunks()
            with pa.ipc.new_stream(self._spool, group.schema) as stream:
                stream.write_table(group)
            self._schemas.append(group.schema)
            self._waiting, self._rows, self._bytes = [], 0, 0


class ParquetWriter(_TableWriter):
    """An output with several values in a row is a column of lists."""

    def _output(self, name: str, array: Array) -> Mapping[str, Any]:
        values = _flat(array)
        for axis in reversed(range(1, array.ndim)):
            starts = np.arange(math.prod(array.shape[:axis]) + 1) * array.shape[axis]
            values = pa.ListArray.from_arrays(starts.astype(np.int32), values)
        return {name: values}

    def _carried(self, name: str, values: Any) -> Any:
        try:
            return pa.array(values) if isinstance(values, list) else values
        except (pa.ArrowException, OverflowError, UnicodeError) as error:
            raise UserError(f"Parquet cannot hold {name!r} ({error}); write a .csv file") from None

    def _write(self, schema: Any, groups: Iterator[Any]) -> None:
        with pq.ParquetWriter(self._file, schema) as writer:
            for group in groups:
                writer.write_table(group)


class CsvWriter(_TableWriter):
    """An output of a fixed size has a column for each value. Any other is JSON in one cell."""

    def _output(self, name: str, array: Array) -> Mapping[str, Any]:
        shape, width = self._spec.outputs[name].shape, math.prod(array.shape[1:])
        is_fixed = shape is not None and None not in shape[len(shape) - array.ndim + 1 :]
        if array.ndim > 1 and not (is_fixed and width):
            return {name: self._carried(name, array.tolist())}
        if width == 1:
            return {name: self._carried(name, _flat(array))}
        labels: Sequence[object] = self._spec.class_names.get(name, ())
        labels = labels if len(set(labels)) == len(labels) == width else range(width)
        columns = array.reshape(len(array), width).T
        return {
            f"{name}_{label}": self._carried(name, _flat(x))
            for label, x in zip(labels, columns, strict=True)
        }

    def _carried(self, name: str, values: Any) -> Any:
        if not isinstance(values, list):
            if is_text(values) or pa.types.is_primitive(values.type):
                return values
            values = values.to_pylist()
        return pa.array([None if x is None else _as_cell(x) for x in values], pa.string())

    def _write(self, schema: Any, groups: Iterator[Any]) -> None:
        names = _defused(pa.array(schema.names)).to_pylist()
        for number, group in enumerate(groups):
            columns = [_defused(x) if is_text(x) else x for x in group.columns]
            options = pyarrow.csv.WriteOptions(include_header=number == 0)
            pyarrow.csv.write_csv(pa.table(columns, names), self._file, options)


def _flat(array: Array) -> Any:
    is_narrow = array.dtype.name in ("float16", "bfloat16")
    return pa.array(array.astype(np.float32).ravel() if is_narrow else array.ravel())


def _as_cell(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    is_json = isinstance(value, list | dict | bool)
    return (carried_json(value) if is_json else str(value).encode(errors="replace")).decode()


def _defused(texts: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    is_formula = pc.match_substring_regex(texts, _A_FORMULA)
    if not pc.any(is_formula).as_py():
        return texts
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(texts, _A_NUMBER))
    return pc.if_else(is_formula, pc.utf8_replace_slice(texts, 0, 0, "'"), texts)


def _together(combine: Any, parts: list[Any]) -> Any:
    try:
        return combine(parts, promote_options="permissive")
    except pa.ArrowException as error:
        raise UserError(f"a column changes its type ({error}); write a .jsonl file") from None


def _conformed(group: Any, schema: Any) -> Any:
    columns = [
        group[f.name] if f.name in group.schema.names else pa.nulls(len(group)) for f in schema
    ]
    return pa.table(columns, schema.names).cast(schema)
