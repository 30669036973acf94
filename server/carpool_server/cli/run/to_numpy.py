"""Answers as arrays. A header needs the number of rows, so they wait in unnamed files till then."""

import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np
from numpy.lib import format as npy

from carpool_batching import SessionSpec, Tensors
from carpool_batching.core.dtypes import NUMPY_DTYPES, Array
from carpool_server.cli.common.errors import UserError
from carpool_server.common.names import listed
from carpool_server.feeds.form import Carried

FAILED_ROWS = "failed_rows"


class NpzWriter:
    """A failed row holds NaN, zeros or empty text, and its number is in the array `failed_rows`."""

    def __init__(self, file: BinaryIO, spec: SessionSpec) -> None:
        self._file = file
        self._columns = {name: _Column(name, Path(file.name).parent) for name in spec.outputs}
        self._failed: list[int] = []
        self._rows = 0

    def add(self, outputs: Tensors, carried: Carried) -> None:
        for name, column in self._columns.items():
            column.put(self._rows, outputs[name])
        self._rows += max(map(len, outputs.values()))

    def add_failure(self, number: int, message: str, carried: Carried) -> None:
        if FAILED_ROWS in self._columns:
            raise UserError(
                f"row {number} failed, and an output is called {FAILED_ROWS!r}; use .jsonl"
            )
        self._failed.append(number)
        self._rows += 1

    def finish(self) -> None:
        with zipfile.ZipFile(self._file, "w") as archive:
            for name, column in self._columns.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    column.save(member, self._rows)
            if self._failed:
                with archive.open(f"{FAILED_ROWS}.npy", "w", force_zip64=True) as member:
                    np.save(member, self._failed)

    def close(self) -> None:
        for column in self._columns.values():
            column.close()


class NpyWriter(NpzWriter):
    """It has nowhere to say that a row failed, so it takes only a run in which none did."""

    def __init__(self, file: BinaryIO, spec: SessionSpec) -> None:
        if len(outputs := spec.outputs) != 1:
            raise UserError(
                f"a .npy file holds one output, and the model gives {listed(outputs)}; pick one "
                "with --fetch, or write a .npz file"
            )
        super().__init__(file, spec)

    def finish(self) -> None:
        if self._failed:
            raise UserError(
                "nothing was written, since a .npy file cannot mark failed rows; mend them, or "
                "write a .npz or .jsonl file"
            )
        [column] = self._columns.values()
        column.save(self._file, self._rows)


class _Column:
    """One output of every row. Text stays in memory, as its width is known only at the end."""

    def __init__(self, name: str, folder: Path) -> None:
        self._name = name
        self._numbers = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (`close` does it)
        self._texts: list[Array] = []
        self._blank: Array | None = None
        self._rows = 0

    def put(self, number: int, array: Array) -> None:
        """`array` has the rows from `number` on. Rows that are skipped are blank."""
        array = self._storable(number, array)
        if self._blank is None:
            is_float = array.dtype.kind in "fc"
            self._blank = np.full_like(array[:1], np.nan) if is_float else np.zeros_like(array[:1])
        if array.shape[1:] != self._blank.shape[1:]:
            raise UserError(
                f"output {self._name!r} has shape {list(array.shape[1:])} in row {number}, and "
                f"{list(self._blank.shape[1:])} before, which no array can hold; write a .jsonl "
                "file"
            )
        if array.dtype != self._blank.dtype and array.dtype.kind not in "SU":
            raise UserError(f"output {self._name!r} changed its dtype; fix --model-version")
        self._fill_to(number)
        self._append(array)

    def save(self, file: IO[bytes], rows: int) -> None:
        blank = self._fill_to(rows)
        if self._texts:
            np.save(file, np.concatenate(self._texts), allow_pickle=False)
            return
        header = {
            **npy.header_data_from_array_1_0(blank),
            "fortran_order": False,
            "shape": (rows, *blank.shape[1:]),
        }
        npy.write_array_header_1_0(file, header)
        self._numbers.seek(0)
        shutil.copyfileobj(self._numbers, file)

    def close(self) -> None:
        self._numbers.close()

    def _fill_to(self, rows: int) -> Array:
        assert self._blank is not None, "some row has been answered"
        while self._rows < rows:
            self._append(self._blank)
        return self._blank

    def _append(self, array: Array) -> None:
        if array.dtype.kind in "SU":
            self._texts.append(array)
        else:
            self._numbers.write(array.tobytes())
        self._rows += len(array)

    def _storable(self, number: int, array: Array) -> Array:
        """The format has no bfloat16, and holds objects only by pickling them."""
        if array.dtype == NUMPY_DTYPES["bfloat16"]:
            return array.astype(np.float32)
        if array.dtype.kind != "O":
            return array
        text = array.astype(bytes if array.size and isinstance(array.flat[0], bytes) else str)
        if text.tolist() != array.tolist():
            number += int(np.argwhere(text.astype(object) != array)[0, 0])
            raise UserError(
                f"output {self._name!r} ends in a zero byte in row {number}, which numpy would "
                "drop; write a .jsonl file"
            )
        return text
