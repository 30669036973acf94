"""A sample's values by column, for a model that needs it to know its own types."""

import json
import re
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from carpool_batching import InvalidInput

_ROWS = 64
_A_CODE = re.compile(r"\s*0[0-9]")


def sample_columns(path: Path) -> dict[str, list[Any]]:
    """Reading it as requests comes later, and names whatever is wrong with it."""
    try:
        columns = _read(path)
        return {str(n): np.array(x, object).ravel()[:_ROWS].tolist() for n, x in columns.items()}
    except (ValueError, TypeError, AttributeError, LookupError, RecursionError, StopIteration):
        return {}


def _read(path: Path) -> Any:
    match path.suffix.lower():
        case ".npz":
            with np.load(path) as arrays:
                return dict(arrays)
        case ".json":
            content = json.loads(path.read_bytes())
            return content if isinstance(content, dict) else _of_records(content[:_ROWS])
        case ".jsonl":
            lines = filter(str.strip, path.read_text("utf-8-sig").split("\n"))
            return _of_records([json.loads(line) for line in islice(lines, _ROWS)])
        case ".parquet":
            from pyarrow.parquet import ParquetFile

            return next(ParquetFile(path).iter_batches(_ROWS)).to_pydict()
        case ".csv":
            from carpool_server.feeds.from_csv import read_csv

            with path.open("rb") as stream:
                piece = next(read_csv(stream)[1])
            return {name: _of_cells(cells.to_pylist()) for name, cells in piece.columns.items()}
    return {}


def _of_records(records: list[dict[str, Any]]) -> dict[str, list[Any]]:
    def values(name: str) -> list[Any]:
        return [x for record in records for x in np.array(record.get(name), object).ravel()]

    return {name: values(name) for name in records[0]}


def _of_cells(cells: list[str | None]) -> list[Any]:
    from carpool_server.feeds.cells import Notation

    if any(_A_CODE.match(cell or "") for cell in cells):
        return cells
    try:
        values = [Notation().read("", (cell or "").replace(",", ".")) for cell in cells]
    except InvalidInput:
        return cells
    # As pandas would have them, which a model's own code may be able to tell.
    if all((cell or "").strip().lower() in ("true", "false") for cell in cells):
        return list(map(bool, values))
    has_marks = any("." in cell or "," in cell for cell in filter(None, cells))
    return [float(x) if has_marks and x is not None else x for x in values]
