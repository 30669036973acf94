"""TorchScript files, which name their arguments but declare no dtypes or shapes."""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from carpool_batching import Session, SessionSpec, TensorSpec
from carpool_server.backends.options import DEFAULT_SIGNATURE, LoadError, LoadOptions
from carpool_server.backends.torch.probe import infer_spec, keeps_state
from carpool_server.backends.torch.session import (
    PLAIN_DTYPES,
    TorchSession,
    device_for,
    name_outputs,
    read_archive_names,
)

# The notice is for a model's author, and says nothing about the model that is being loaded.
warnings.filterwarnings("ignore", "`torch.jit.load` is deprecated")

_TENSOR_DICT = "Dict[str, Tensor]"
_TRITON_NAME = re.compile(r".*__([0-9]+)")


class _Forward:
    """Maps the names that callers use to the arguments and results of `forward`."""

    def __init__(self, module: Any, options: LoadOptions) -> None:
        self._module = module
        arguments = _arguments(module)
        self._takes_dict = [_kind(argument) for argument in arguments] == [_TENSOR_DICT]
        self._targets = {} if self._takes_dict else _match_inputs(arguments, options.inputs)
        self._output_positions = {
            name: _position(name, index) for index, name in enumerate(options.outputs)
        }

    def __call__(self, feeds: Mapping[str, Any]) -> Mapping[str, Any]:
        if self._takes_dict:
            return self._select(self._module(dict(feeds)))
        keywords = {}
        for name, feed in feeds.items():
            argument, kind = self._targets[name]
            if kind == "List[str]":
                feed = feed.ravel().tolist()
            keywords[argument] = feed.item() if kind in PLAIN_DTYPES else feed
        return self._select(self._module(**keywords))

    def _select(self, returned: Any) -> Mapping[str, Any]:
        named = name_outputs(returned)
        if isinstance(returned, dict) or self._output_positions.keys() <= named.keys():
            return named
        values = list(named.values())
        return {n: values[at] for n, at in self._output_positions.items() if at < len(values)}


def load(path: Path, options: LoadOptions) -> dict[str, Session]:
    device = device_for(options)
    is_traced = "traced_inputs.pkl" in read_archive_names(path)
    # Trial runs may change a model's state, so they get a copy of their own.
    if options.inputs and options.outputs:
        stateful = options.stateful or _keeps_state(_read(path, device), options)
        spec = SessionSpec(options.inputs, options.outputs, stateful=stateful)
    else:
        trial = _read(path, device, traced_shapes=is_traced)
        known = options.inputs or _plain_inputs(trial)
        spec = infer_spec(trial, _Forward(trial, options), known, options)
        del trial
    forward = _Forward(_read(path, device), options)
    return {DEFAULT_SIGNATURE: TorchSession(forward, spec, options)}


def _keeps_state(spare: Any, options: LoadOptions) -> bool:
    return keeps_state(spare, _Forward(spare, options), options)


def _read(path: Path, device: Any, *, traced_shapes: bool = False) -> Any:
    return torch.jit.load(path, map_location=device, _restore_shapes=traced_shapes).eval()


def _arguments(module: Any) -> list[Any]:
    if not hasattr(module, "forward"):
        raise LoadError("the module has no `forward`; wrap it in one that has, and save that")
    return list(module.forward.schema.arguments[1:])


def _kind(argument: Any) -> str:
    return re.sub(r"^Optional\[(.*)\]$", r"\1", argument.type.annotation_str)


def _plain_inputs(module: Any) -> dict[str, TensorSpec | None]:
    """Each argument as an input. Those that are `None` are tensors, still to be worked out."""
    inputs: dict[str, TensorSpec | None] = {}
    for argument in _arguments(module):
        kind, optional = _kind(argument), argument.has_default_value()
        if kind in PLAIN_DTYPES:
            inputs[argument.name] = TensorSpec(PLAIN_DTYPES[kind], (), optional=optional)
        elif kind == "List[str]":
            inputs[argument.name] = TensorSpec("string", (None,), optional=optional)
        elif not optional:
            if kind != "Tensor":
                raise _unsupported(argument)
            inputs[argument.name] = None
    return inputs


def _match_inputs(
    arguments: list[Any], declared: Mapping[str, TensorSpec]
) -> dict[str, tuple[str, str]]:
    """Finds each input's argument and its kind: by name, by `NAME__INDEX`, or else in order."""
    by_name = {argument.name: argument for argument in arguments}
    if not declared:
        return {name: (name, _kind(argument)) for name, argument in by_name.items()}
    if declared.keys() <= by_name.keys():
        matched = {name: by_name[name] for name in declared}
    else:
        positions = {name: _position(name, index) for index, name in enumerate(declared)}
        matched = {name: arguments[at] for name, at in positions.items() if at < len(arguments)}
    covered = {argument.name for argument in matched.values()}
    required = {argument.name for argument in arguments if not argument.has_default_value()}
    misplaced = any(name in by_name and name != arg.name for name, arg in matched.items())
    if misplaced or len(covered) < len(declared) or not required <= covered:
        raise LoadError(
            f"the declared inputs {list(declared)} do not match forward({', '.join(by_name)})"
        )
    for argument in matched.values():
        if _kind(argument) not in ("Tensor", "List[str]", *PLAIN_DTYPES):
            raise _unsupported(argument)
    return {name: (argument.name, _kind(argument)) for name, argument in matched.items()}


def _position(name: str, default: int) -> int:
    match = _TRITON_NAME.fullmatch(name)
    return int(match[1]) if match else default


def _unsupported(argument: Any) -> LoadError:
    return LoadError(
        f"forward takes {argument.name!r} as {_kind(argument)}; arguments must be tensors, numbers "
        f"or text, or one {_TENSOR_DICT} whose keys are declared under [inputs.NAME]"
    )
