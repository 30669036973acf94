"""Archives from `torch.export.save`, which declare their dtypes and shapes."""

import json
import re
import threading
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import SERIALIZED_TYPE_TO_PYTHON_TYPE

from carpool_batching import Session, SessionSpec, TensorSpec
from carpool_server.backends.options import DEFAULT_SIGNATURE, LoadError, LoadOptions
from carpool_server.backends.torch.session import (
    TorchSession,
    device_for,
    dtype_of,
    name_outputs,
    read_archive_names,
)

# PyTorch keeps the archive that it is reading in a global.
_reading = threading.Lock()


class _Forward:
    """Puts feeds back into the structure that the program was exported with."""

    def __init__(self, program: Any) -> None:
        self._module = program.module()
        self._structure = program.call_spec.in_spec
        self._arguments = _user_inputs(program)
        values = _values(program)
        self._numbers = {
            arg.name for arg in self._arguments if not isinstance(values[arg.name], torch.Tensor)
        }

    def __call__(self, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        args, kwargs = self._structure.unflatten([self._value(a, feeds) for a in self._arguments])
        return name_outputs(self._module(*args, **kwargs))

    def _value(self, argument: Any, feeds: Mapping[str, Any]) -> Any:
        if isinstance(argument, ConstantArgument):
            return argument.value
        feed = feeds[argument.name]
        return feed.item() if argument.name in self._numbers else feed


def load(path: Path, options: LoadOptions) -> dict[str, Session]:
    device = device_for(options)
    read_archive_names(path)
    with _reading, path.open("rb") as file:
        try:
            program = torch.export.load(file)
        except Exception as error:
            if missing := _unregistered(path):
                modules = json.dumps(sorted(set(missing.values())))
                raise LoadError(
                    f"{path.name} uses {', '.join(sorted(missing))}, which nothing has registered; "
                    f"set imports = {modules} under [execution]"
                ) from error
            raise LoadError(
                f"PyTorch {torch.__version__} cannot read {path.name}; export it with this "
                f"version, and list modules with custom types or operators in `imports` ({error})"
            ) from error
        program = move_to_device_pass(program, device)
        forward = _Forward(program)
    return {DEFAULT_SIGNATURE: TorchSession(forward, _session_spec(program), options)}


def _unregistered(path: Path) -> dict[str, str]:
    """The types and operators of a program that PyTorch does not know, and their likely modules."""
    with zipfile.ZipFile(path) as archive:
        programs = [n for n in archive.namelist() if re.search(r"(models/.*|program)\.json$", n)]
        # The structures of inputs and outputs are JSON inside JSON.
        text = "".join(archive.read(name).decode() for name in programs).replace("\\", "")
    types = re.findall(r'"type": ?"(([\w.]+)\.\w+)"', text)
    operators = re.findall(r'"target": ?"torch\.ops\.(\w+)\.(\w+)', text)
    return {
        name: module for name, module in types if name not in SERIALIZED_TYPE_TO_PYTHON_TYPE
    } | {
        f"{space}::{name}": space
        for space, name in operators
        if space != "aten" and not hasattr(getattr(torch.ops, space), name)
    }


def _session_spec(program: Any) -> SessionSpec:
    values = _values(program)
    inputs = {
        arg.name: _tensor_spec(arg.name, values[arg.name], program.range_constraints)
        for arg in _user_inputs(program)
        if not isinstance(arg, ConstantArgument)
    }
    results = [
        spec.arg.value if isinstance(spec.arg, ConstantArgument) else values[spec.arg.name]
        for spec in program.graph_signature.output_specs
        if spec.kind == OutputKind.USER_OUTPUT
    ]
    named = name_outputs(program.call_spec.out_spec.unflatten(results))
    outputs = {name: _tensor_spec(name, value, {}) for name, value in named.items()}
    return SessionSpec(inputs, outputs, stateful=_writes_state(program))


def _user_inputs(program: Any) -> list[Any]:
    specs = program.graph_signature.input_specs
    return [spec.arg for spec in specs if spec.kind == InputKind.USER_INPUT]


def _values(program: Any) -> dict[str, Any]:
    """A stand-in for each node's result, with its dtype and symbolic shape."""
    return {node.name: node.meta.get("val") for node in program.graph.nodes}


def _tensor_spec(name: str, value: Any, ranges: Mapping[Any, Any]) -> TensorSpec:
    sizes = value.shape if isinstance(value, torch.Tensor) else ()
    dims = [int(text) if text.isdigit() else text for text in map(str, sizes)]
    limits = {str(dim): int(span.upper) for dim, span in ranges.items() if span.upper.is_Integer}
    most = [limits.get(dim) if isinstance(dim, str) else None for dim in dims]
    return TensorSpec(dtype_of(name, value), dims, max_shape=most if any(most) else None)


def _writes_state(program: Any) -> bool:
    """Whether a run changes a buffer, directly or through a view of it."""
    signature = program.graph_signature
    if signature.buffers_to_mutate:
        return True
    state = {spec.arg.name for spec in signature.input_specs if spec.kind != InputKind.USER_INPUT}
    for node in program.graph.nodes:
        schema = getattr(node.target, "_schema", None)
        for declared, given in zip(schema.arguments if schema else (), node.args, strict=False):
            if declared.alias_info and getattr(given, "name", None) in state:
                if declared.alias_info.is_write:
                    return True
                state.add(node.name)
    return False
