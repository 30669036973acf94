"""Answers as JSON objects of outputs by name, one to a line."""

import json
from collections.abc import Collection, Mapping
from typing import Any, BinaryIO

import numpy as np
from rapidjson import RawJSON

from carpool_batching import SessionSpec, Tensors
from carpool_batching.core.dtypes import Array
from carpool_server.cli.common.errors import UserError
from carpool_server.common.json_arrays import array_json
from carpool_server.common.json_bytes import as_b64, as_text_or_b64
from carpool_server.feeds.form import Carried
from carpool_server.protocols.common.json_body import dumps

ERROR = "error"


class JsonLinesWriter:
    def __init__(self, file: BinaryIO, spec: SessionSpec) -> None:
        for name, tensor in spec.outputs.items():
            if tensor.dtype.startswith("complex"):
                raise UserError(f"JSON cannot hold output {name!r} ({tensor}); write a .npz file")
        self._file = file

    def add(self, outputs: Tensors, carried: Carried) -> None:
        refuse_clash(carried, outputs)
        columns = _as_lists(carried)
        for row in range(max(map(len, outputs.values()))):
            answers = {name: _as_json(name, array[row, ...]) for name, array in outputs.items()}
            self._write(dumps(_row_of(columns, row) | answers))

    def add_failure(self, number: int, message: str, carried: Carried) -> None:
        text = message.encode(errors="backslashreplace").decode()
        failure = {free_name("failed_row", carried): number, free_name(ERROR, carried): text}
        self._write(dumps(_row_of(_as_lists(carried), 0) | failure))

    def finish(self) -> None:
        pass

    def close(self) -> None:
        pass

    def _write(self, row: bytes) -> None:
        self._file.write(row + b"\n")


class JsonWriter(JsonLinesWriter):
    """The same rows, in a list. There is at least one."""

    _before = b"[\n"

    def finish(self) -> None:
        self._file.write(b"\n]\n")

    def _write(self, row: bytes) -> None:
        self._file.write(self._before + row)
        self._before = b",\n"


def refuse_clash(carried: Collection[str], answered: Collection[str]) -> None:
    if both := [name for name in carried if name in answered]:
        raise UserError(
            f"the input has a column {both[0]!r}, and so do the answers; rename it, or leave it "
            "out with --ignore"
        )


def free_name(name: str, taken: Collection[str]) -> str:
    return free_name(f"carpool_{name}", taken) if name in taken else name


def carried_json(value: Any) -> bytes:
    """Of a value from any format. What JSON has no type for, such as a date, is text."""

    def other(value: Any) -> object:
        return as_b64(value) if isinstance(value, bytes) else str(value)

    return json.dumps(value, ensure_ascii=False, default=other).encode(errors="backslashreplace")


def _as_lists(carried: Carried) -> dict[str, list[Any]]:
    return {
        name.encode(errors="replace").decode(): x if isinstance(x, list) else x.to_pylist()
        for name, x in carried.items()
    }


def _row_of(columns: Mapping[str, list[Any]], row: int) -> dict[str, Any]:
    return {name: RawJSON(carried_json(values[row]).decode()) for name, values in columns.items()}


def _as_json(name: str, array: Array) -> Any:
    if array.dtype.kind != "O":
        return array_json(name, array)
    return np.fromiter(map(as_text_or_b64, array.flat), object).reshape(array.shape).tolist()
