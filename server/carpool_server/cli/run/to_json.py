"""Answers as JSON objects of outputs by name, one to a line."""

from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from carpool_batching import Tensors, TensorSpec
from carpool_batching.core.dtypes import Array
from carpool_server.cli.common.errors import UserError
from carpool_server.common.json_arrays import array_json
from carpool_server.common.json_bytes import as_text_or_b64
from carpool_server.protocols.common.json_body import dumps


class JsonLinesWriter:
    def __init__(self, file: BinaryIO, outputs: Mapping[str, TensorSpec]) -> None:
        for name, tensor in outputs.items():
            if tensor.dtype.startswith("complex"):
                raise UserError(f"JSON cannot hold output {name!r} ({tensor}); write a .npz file")
        self._file = file

    def add(self, outputs: Tensors) -> None:
        self._write(dumps({name: _as_json(name, array) for name, array in outputs.items()}))

    def add_failure(self, number: int, message: str) -> None:
        text = message.encode(errors="backslashreplace").decode()
        self._write(dumps({"failed_row": number, "error": text}))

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


def _as_json(name: str, array: Array) -> Any:
    if array.dtype.kind != "O":
        return array_json(name, array)
    return np.fromiter(map(as_text_or_b64, array.flat), object).reshape(array.shape).tolist()
