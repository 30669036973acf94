"""The files that a file names: ONNX external data, a script's modules and data, warm-up samples."""

import ast
import re
import threading
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from carpool_server.backends.onnx.external import external_files
from carpool_server.backends.text.files import MODULES
from carpool_server.models.discovery.settings_files import TRITON_CONFIG, meant_name
from carpool_server.models.discovery.text_files import step_folders
from carpool_server.settings import Layer

_MAX_TEXT_BYTES = 2**20
# Python 3.11's parser shares its depth among threads, and raises SystemError if two are in it.
_parsing = threading.Lock()
_PATH_LIKE = re.compile(r"[\w./ -]{1,200}")
_HAS_SUFFIX = re.compile(r".+\.[A-Za-z]\w*")


class TritonReader(NamedTuple):
    """All that is known here of a `config.pbtxt`. A damaged one names no files."""

    translate: Callable[[Path, str], Layer | None] = lambda path, model: None
    """Raises `SettingsError`."""
    label_files: Callable[[Path], frozenset[str]] = lambda path: frozenset()
    warmup_files: Callable[[Path], frozenset[str]] = lambda path: frozenset()


NO_TRITON = TritonReader()


def references(file: Path, triton: TritonReader = NO_TRITON) -> frozenset[str]:
    """Returns relative paths, which need not exist. A damaged file names what it can."""
    found: set[str] = set()
    suffix, size = file.suffix.lower(), file.stat().st_size
    try:
        if suffix == ".onnx":
            with file.open("rb") as stream:
                found.update(external_files(stream, size))
        elif file.name == MODULES and size <= _MAX_TEXT_BYTES:
            found.update(step_folders(file))
        elif suffix == ".py" and size <= _MAX_TEXT_BYTES:
            source = file.read_bytes()
            with _parsing:
                tree = ast.parse(source)
            for node in ast.walk(tree):
                found.update(_modules(node), _data_paths(node))
        elif meant_name(file.name).lower().endswith(".toml") and size <= _MAX_TEXT_BYTES:
            settings = tomllib.loads(file.read_text("utf-8-sig"))
            found.update(_warmup_files([settings.get("warmup"), settings.get("sequence")]))
        elif meant_name(file.name) == TRITON_CONFIG:
            found.update(triton.label_files(file), triton.warmup_files(file))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        pass  # Loading it will tell the user why.
    return frozenset(found)


def _warmup_files(table: object) -> Iterator[str]:
    """Every string in the table, however deep. Those that name no file do no harm."""
    if isinstance(table, str):
        yield table
    elif isinstance(table, dict | list):
        for value in table.values() if isinstance(table, dict) else table:
            yield from _warmup_files(value)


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
