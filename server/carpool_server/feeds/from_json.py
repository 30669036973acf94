"""Feeds from JSON and JSON Lines: each an object of inputs by name, or the only input's value."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from carpool_batching import InvalidInput, Tensors
from carpool_batching.core.tables import loosely
from carpool_server.common.json_arrays import kind_of, to_array
from carpool_server.common.json_bytes import decode_b64
from carpool_server.feeds.form import Block, RowForm, Rows

MAX_JSON_BYTES = 256 * 2**20
"""For a .json file, and for one line of a .jsonl file. Each is parsed whole."""
_RECORDS = (
    "expected a list of rows, as pandas writes with orient='records', or for each input a list "
    "with as many rows"
)


def json_rows(stream: io.BufferedReader, form: RowForm) -> Rows:
    if os.fstat(stream.fileno()).st_size > MAX_JSON_BYTES:
        raise InvalidInput(f"a .json file is at most {_limit()}; .jsonl has no such limit")
    values = _as_rows(_parse_file(stream, "if each line is a row, name it .jsonl"), form)
    return Rows((_row(value, form) for value in values), len(values))


def json_requests(stream: io.BufferedReader, form: RowForm) -> list[Tensors]:
    """The file is one object of inputs by name, or a list of them."""
    content = _parse_file(stream, "put several requests in a list")
    values = content if isinstance(content, list) else [content]
    if not values or not all(isinstance(value, dict) for value in values):
        raise InvalidInput('expected inputs by name, as in {"x": [[1, 2]]}, or a list of those')
    return [_feeds(value, form, {}) for value in values]


def json_lines_rows(stream: io.BufferedReader, form: RowForm) -> Rows:
    text, total = io.TextIOWrapper(stream, "utf-8-sig"), None
    if text.seekable():
        # Counting also finds a wrong encoding before any work is done.
        total = sum(1 for _ in _lines(text))
        text.seek(0)
    return Rows((_line_row(number, line, form) for number, line in _lines(text)), total)


def _lines(text: io.TextIOWrapper) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_JSON_BYTES + 1), ""), 1):
        if len(line) > MAX_JSON_BYTES:
            raise InvalidInput(f"line {number} is longer than {_limit()}")
        if not line.isspace():
            yield number, line


def _line_row(number: int, line: str, form: RowForm) -> Block:
    try:
        return _row(_parse(line), form, number)
    except json.JSONDecodeError as error:
        problem = f"the line is not one JSON value, at column {error.pos + 1}: {_cause(error)}"
        return Block(InvalidInput(problem), (number,))
    except InvalidInput as error:
        return Block(error, (number,))


def _row(value: Any, form: RowForm, line: int | None = None) -> Block:
    carried: dict[str, list[Any]] = {}
    try:
        return Block(_feeds(value, form, carried), (line,), carried)
    except InvalidInput as error:
        return Block(error, (line,), carried)


def _feeds(value: Any, form: RowForm, carried: dict[str, list[Any]]) -> Tensors:
    """It fills in `carried` first, so that a row that fails still has its id."""
    if not isinstance(value, dict):
        value = {form.only_input(f"a row must be an object, not {kind_of(value)}"): value}
    try:
        inputs, others = form.sort_columns(value)
    except InvalidInput:
        with suppress(InvalidInput):
            names = set(map(loosely, form.spec.inputs))
            others = form.carried([name for name in value if loosely(name) not in names])
            carried.update((name, [value[name]]) for name in others)
        raise
    carried.update((name, [value[name]]) for name in others)
    tensors, is_table = form.spec.inputs, form.spec.is_table
    return {
        name: form.feed(name, to_array(name, value[key], tensors[name].dtype, is_table))
        for name, key in inputs.items()
    }


def _as_rows(content: Any, form: RowForm) -> list[Any]:
    """Takes a list of rows, an object of columns, one row, or the body of a REST `predict`."""
    for key in ("instances", "inputs"):
        if isinstance(content, dict) and key in content and key not in form.spec.inputs:
            beside, content = content, content.pop(key)
            form.check_beside_rows(beside)
    if isinstance(content, list):
        return content
    if not isinstance(content, dict):
        raise InvalidInput(f"it holds {kind_of(content)}, expected a list of rows")
    is_split = {"columns", "data"} <= content.keys() - form.spec.inputs.keys()
    if is_split or (content and all(isinstance(value, dict) for value in content.values())):
        raise InvalidInput(_RECORDS)
    inputs, others = form.sort_columns(content)
    columns = {key: content[key] for key in (*others, *inputs.values())}
    if all(_depth(content[key]) == form.row_rank(name) for name, key in inputs.items()):
        return [columns]
    lengths = {len(value) if isinstance(value, list) else None for value in columns.values()}
    if len(lengths) > 1 or None in lengths:
        raise InvalidInput(_RECORDS)
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _depth(value: Any) -> int:
    depth = 0
    while isinstance(value, list):
        depth, value = depth + 1, value[0] if value else None
    return depth


def _parse_file(stream: io.BufferedReader, fix_for_several: str) -> Any:
    try:
        return _parse(stream.read().decode("utf-8-sig"))
    except json.JSONDecodeError as error:
        fix = f"; {fix_for_several}" if error.msg == "Extra data" else ""
        where = f"line {error.lineno}, column {error.colno}"
        raise InvalidInput(f"it is not valid JSON at {where}: {_cause(error)}{fix}") from None


def _parse(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise InvalidInput("the JSON is nested too deeply") from None
    except ValueError:
        raise InvalidInput("the JSON has a number with too many digits") from None


def _cause(error: json.JSONDecodeError) -> str:
    near = error.doc[max(0, error.pos - 10) : error.pos + 10].strip()
    return f"{error.msg.removesuffix(' at')}, near {near!r}" if near else "there is nothing there"


def _object(pairs: list[tuple[str, Any]]) -> Any:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise InvalidInput(f"{key!r:.80} is given twice in one object")
        members[key] = value
    return decode_b64(members)


def _limit() -> str:
    return f"{MAX_JSON_BYTES // 2**20} MiB"


_DECODER = json.JSONDecoder(object_pairs_hook=_object)
