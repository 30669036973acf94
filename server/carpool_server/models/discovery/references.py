"""The files that a file names: ONNX external data, a script's modules and data, warm-up samples."""

import ast
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from carpool_server.models.triton.text import parse_config
from carpool_server.settings import SettingsError

# The fields of onnx.proto that lead to a tensor's external data, as message -> number -> message.
_ONNX_FIELDS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {13: "entry"},
}
_LOCATION_KEY = b"\x0a\x08location"
_SMALL_MESSAGE_BYTES = 2**16
_MAX_TEXT_BYTES = 2**20
_PATH_LIKE = re.compile(r"[\w./ -]{1,200}")
_HAS_SUFFIX = re.compile(r".+\.[A-Za-z]\w*")


def references(file: Path) -> frozenset[str]:
    """Returns relative paths, which need not exist. A damaged file names what it can."""
    found: set[str] = set()
    suffix, size = file.suffix.lower(), file.stat().st_size
    try:
        if suffix == ".onnx":
            with file.open("rb") as stream:
                found.update(_external_data(stream, "model", size))
        elif suffix == ".py" and size <= _MAX_TEXT_BYTES:
            for node in ast.walk(ast.parse(file.read_bytes())):
                found.update(_modules(node), _data_paths(node))
        elif suffix == ".toml" and size <= _MAX_TEXT_BYTES:
            warmup = tomllib.loads(file.read_text("utf-8-sig")).get("warmup")
            found.update(_warmup_files(warmup))
        elif file.name == "config.pbtxt":
            found.update(_triton_files(parse_config(file)))
    except (SyntaxError, ValueError, RecursionError, MemoryError, SettingsError):
        pass  # Loading it will tell the user why.
    return frozenset(found)


def _warmup_files(table: object) -> Iterator[str]:
    """Every string in the table, however deep. Those that name no file do no harm."""
    if isinstance(table, str):
        yield table
    elif isinstance(table, dict | list):
        for value in table.values() if isinstance(table, dict) else table:
            yield from _warmup_files(value)


def _triton_files(config: Any) -> Iterator[str]:
    yield from filter(None, (output.label_filename for output in config.output))
    for sample in config.model_warmup:
        files = filter(None, (given.input_data_file for given in sample.inputs.values()))
        yield from (f"warmup/{name}" for name in files)


def _external_data(stream: BinaryIO, message: str, end: int) -> Iterator[str]:
    """Seeks past the weights: reading them costs gigabytes, and a map of a file that is being
    overwritten kills the process."""
    start = stream.tell()
    if end - start <= _SMALL_MESSAGE_BYTES:
        if _LOCATION_KEY not in stream.read(end - start):
            return
        stream.seek(start)
    texts = {}
    for number, size in _sized_fields(stream, end):
        if message == "entry":
            texts[number] = stream.read(min(size, 4096))
        elif inner := _ONNX_FIELDS[message].get(number):
            yield from _external_data(stream, inner, stream.tell() + size)
    if texts.get(1) == b"location":
        yield texts.get(2, b"").decode()


def _sized_fields(stream: BinaryIO, end: int) -> Iterator[tuple[int, int]]:
    """Yields the number and size of each length-delimited field, with `stream` at its start."""
    while stream.tell() < end:
        number, kind = divmod(_varint(stream), 8)
        if not number or kind not in (0, 1, 2, 5):
            raise ValueError("not a protobuf message")
        size = {1: 8, 5: 4}.get(kind) or _varint(stream)
        after = stream.tell() + (size if kind else 0)
        if after > end:
            raise ValueError("cut short")
        if kind == 2:
            yield number, size
        stream.seek(after)


def _varint(stream: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := stream.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError("cut short")


def _modules(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Import):
        above, modules = "", [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        above = "../" * (node.level - 1)
        modules = [f"{node.module or ''}.{alias.name}" for alias in node.names]
    else:
        return
    for module in modules:
        parts = [part for part in module.split(".") if part.isidentifier()]
        for depth in range(1, len(parts) + 1):
            stem = above + "/".join(parts[:depth])
            yield from (f"{stem}.py", f"{stem}/__init__.py")


def _data_paths(node: ast.AST) -> Iterator[str]:
    """Yields a string that looks like a file's name, or that is joined to a path with `/`."""
    match node:
        case ast.BinOp(op=ast.Div(), right=ast.Constant(value=str(text))):
            pass
        case ast.Constant(value=str(text)) if _HAS_SUFFIX.fullmatch(text[:201]):
            pass
        case _:
            return
    if _PATH_LIKE.fullmatch(text):
        yield text
