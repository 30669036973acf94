"""Works out a TorchScript model's signature by running it on made-up inputs.

A traced model remembers the dtypes and shapes that it was traced with. For a scripted one they
are guessed from its first weights; the guessed shape is never declared, so it refuses nothing.
"""

import zlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

from carpool_batching import SessionSpec, TensorSpec
from carpool_batching.core.dtypes import NUMPY_DTYPES, STRING_DTYPES
from carpool_server.backends.options import LoadError, LoadOptions
from carpool_server.backends.torch.session import (
    Forward,
    device_for,
    dtype_of,
    last_line,
    to_torch,
)

# The dtype and shape of each made-up input.
_Example: TypeAlias = dict[str, tuple[str, tuple[int, ...]]]

# Tried in turn for a free dimension: enough for a sequence, then for a network that halves images.
_FREE_SIZES = (8, 224)


class _Trials:
    def __init__(self, forward: Forward, device: Any) -> None:
        self._forward = forward
        self._device = device
        self.first_error = ""

    def run(self, example: _Example) -> Mapping[str, Any] | None:
        """Returns the outputs, or `None` if the model refuses inputs like these."""
        feeds = {}
        for name, (dtype, shape) in example.items():
            array = np.full(shape, "a" if dtype in STRING_DTYPES else 1, NUMPY_DTYPES[dtype])
            feeds[name] = to_torch(array, self._device)
        try:
            with torch.inference_mode():
                return self._forward(feeds)
        except (RuntimeError, torch.jit.Error) as error:
            self.first_error = self.first_error or last_line(error)
            return None

    def find_working(self, examples: Iterator[_Example]) -> tuple[_Example, Mapping[str, Any]]:
        for example in examples:
            if (results := self.run(example)) is not None:
                return example, results
        raise LoadError(
            "TorchScript declares no dtypes or shapes, and made-up inputs failed "
            f"({self.first_error}); set dtype and shape under [inputs.NAME] and [outputs.NAME]"
        )

    def keeps_rows(self, example: _Example, results: Mapping[str, Any]) -> bool:
        """Whether each output has one row for each row of the inputs."""
        if not all(shape for _, shape in example.values()):
            return False
        for rows in (1, 3):
            resized = self.run({n: (t, (rows, *shape[1:])) for n, (t, shape) in example.items()})
            if resized is None or resized.keys() != results.keys():
                return False
            for name, value in resized.items():
                if _shape(value)[:1] != (rows,) or len(_shape(value)) != len(_shape(results[name])):
                    return False
        return True

    def free_sizes(self, example: _Example) -> set[tuple[int, int]]:
        """Each (axis, size) that can change, in all the inputs that have it at once."""
        sizes = {pair for _, shape in example.values() for pair in enumerate(shape) if pair[0]}
        return {
            (axis, size)
            for axis, size in sizes
            if any(
                self.run(_resized(example, axis, size, other)) is not None
                for other in (size * 2, size // 2)
                if other
            )
        }


def infer_spec(
    module: Any, forward: Forward, known: Mapping[str, TensorSpec | None], options: LoadOptions
) -> SessionSpec:
    """Fills in the inputs that are `None`, and the outputs unless `options` declares them."""
    trials = _Trials(forward, device_for(options))
    state = _state(module)
    traced = _traced_inputs(module)
    example, results = trials.find_working(_examples(module, known, traced))
    stateful = options.stateful or _state(module) != state
    keeps_rows = trials.keeps_rows(example, results)
    free = trials.free_sizes(example) if keeps_rows and traced and not options.inputs else set()

    def input_spec(name: str) -> TensorSpec:
        dtype, shape = example[name]
        if not keeps_rows or name not in traced:
            return TensorSpec(dtype, None)
        dims = [None if (axis, size) in free else size for axis, size in enumerate(shape)]
        return TensorSpec(dtype, [None, *dims[1:]])

    inputs = {name: spec or input_spec(name) for name, spec in known.items()}
    ranked = keeps_rows and all(spec.shape is not None for spec in inputs.values())
    # An output's sizes may depend on the values of the inputs, so only its rank is declared.
    outputs = options.outputs or {
        name: TensorSpec(dtype_of(name, value), [None] * len(_shape(value)) if ranked else None)
        for name, value in results.items()
    }
    return SessionSpec(inputs, outputs, stateful=stateful)


def keeps_state(module: Any, forward: Forward, options: LoadOptions) -> bool:
    """Whether a run on the declared inputs changes `module`, which is of no use afterwards."""
    trials, state = _Trials(forward, device_for(options)), _state(module)
    examples = _examples(module, options.inputs, {})
    if any(trials.run(example) is not None for example in examples):
        return _state(module) != state
    # No run got to the end, so the code has to speak for the rest.
    return _state(module) != state or bool(module.inlined_graph.findAllNodes("prim::SetAttr"))


def _state(module: Any) -> object:
    """A digest of every attribute. `state_dict` has no numbers, lists or plain tensors."""
    attributes = torch._C._jit_debug_module_iterators(module._c)["named_attributes_r"]
    return _digest(attributes)


def _digest(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        dense = value.dequantize() if value.is_quantized else value.detach().to_dense()
        flat = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.reshape(-1))
        return tuple(value.shape), zlib.crc32(flat.view(torch.uint8).numpy().data)
    if isinstance(value, dict):
        return _digest(list(value.items()))
    if isinstance(value, list | tuple):
        return [_digest(item) for item in value]
    return repr(value) if isinstance(value, int | float | str) else type(value)


def _traced_inputs(module: Any) -> _Example:
    names = [argument.name for argument in module.forward.schema.arguments]
    kinds = [value.type() for value in module.graph.inputs()]
    return {
        name: (dtype_of(name, torch.empty(0, dtype=kind.dtype())), tuple(kind.sizes()))
        for name, kind in zip(names, kinds, strict=True)
        if isinstance(kind, torch.TensorType) and kind.sizes() is not None
    }


def _examples(
    module: Any, known: Mapping[str, TensorSpec | None], traced: _Example
) -> Iterator[_Example]:
    """Inputs to try, likeliest first."""
    weights = next((p for p in module.parameters() if p.dim() > 1), torch.empty(1, 8))
    for free in _FREE_SIZES:
        # A linear layer's or a convolution's weights are [out, in, *kernel].
        layer = (dtype_of("weights", weights), (2, weights.shape[1], *[free] * (weights.dim() - 2)))
        for guess in (layer, ("int64", (2, free))):
            yield {
                name: (spec.dtype, _filled(spec, free)) if spec else traced.get(name, guess)
                for name, spec in known.items()
                if not (spec and spec.optional)
            }


def _filled(spec: TensorSpec, free: int) -> tuple[int, ...]:
    shape = (None, None) if spec.shape is None else spec.shape
    return tuple(size or (free if axis else 2) for axis, size in enumerate(shape))


def _resized(example: _Example, axis: int, old: int, new: int) -> _Example:
    return {
        name: (dtype, tuple(new if pair == (axis, old) else pair[1] for pair in enumerate(shape)))
        for name, (dtype, shape) in example.items()
    }


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(np.shape(value))
