"""One signature of a SavedModel as a session. All of a model's signatures share its variables."""

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import config_pb2

from carpool_batching import (
    DEFAULT_OPTIONS,
    Code,
    InvalidInput,
    RunOptions,
    Session,
    SessionClosed,
    SessionError,
    SessionSpec,
    Tensors,
    TensorSpec,
)
from carpool_batching.core.dtypes import NUMPY_DTYPES
from carpool_server.backends.graph_spec import GraphTensorSpec
from carpool_server.backends.options import LoadError
from carpool_server.backends.tensorflow.graph import GraphIndex

# Callers choose the combinations of feeds, fetches and targets, and each is compiled.
_MAX_CALLABLES = 128


class LoadedGraph:
    """Closes when the last signature, and the last run, has let go of it."""

    def __init__(self, runtime: Any, index: GraphIndex) -> None:
        self.index = index
        self._callable_for = functools.lru_cache(_MAX_CALLABLES)(
            functools.partial(_make_callable, runtime, index)
        )
        weakref.finalize(self, runtime.close)

    def evaluate(self, feeds: Tensors, fetches: Iterable[str], targets: Sequence[str]) -> Tensors:
        """Takes and gives tensors by their names in the graph. The feeds are given back too."""
        # TensorFlow refuses to fetch a tensor that is also fed.
        computed = tuple(sorted(set(fetches) - feeds.keys()))
        if not computed and not targets:
            return feeds
        try:
            results = self._callable_for(tuple(feeds), computed, tuple(targets))(*feeds.values())
        except tf.errors.InvalidArgumentError as error:
            raise InvalidInput(error.message) from None
        except UnicodeDecodeError as error:
            # An error that quotes a binary input breaks TensorFlow's own conversion of it.
            raise InvalidInput(error.object.decode(errors="backslashreplace")) from None
        return {**feeds, **dict(zip(computed, results, strict=True))}


class SignatureSession(Session):
    spec: SessionSpec
    shares_memory = False

    def __init__(self, graph: LoadedGraph, signature: Any) -> None:
        self._graph: LoadedGraph | None = graph
        self._inputs = {name: info.name for name, info in signature.inputs.items()}
        self._outputs = {name: info.name for name, info in signature.outputs.items()}
        self._defaults = {name: tf.make_ndarray(x) for name, x in signature.defaults.items()}
        self.spec = SessionSpec(
            {
                name: _tensor_spec(name, info, signature.defaults.get(name))
                for name, info in sorted(signature.inputs.items())
            },
            {name: _tensor_spec(name, info) for name, info in sorted(signature.outputs.items())},
            strict_shapes=False,
            stateful=graph.index.writes_state(self._outputs.values(), self._inputs.values()),
            method=signature.method_name,
        )

    def run(
        self,
        feeds: Tensors,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Tensors:
        if (graph := self._graph) is None:
            raise SessionClosed
        # A variable that is assigned a feed keeps the feed's memory.
        may_keep = self.spec.stateful or targets
        fed = {
            self._inputs[name]: x.copy() if may_keep else x
            for name, x in sorted({**self._defaults, **feeds}.items())
        }
        wanted = {name: self._outputs[name] for name in fetches or self.spec.outputs}
        values = graph.evaluate(fed, wanted.values(), targets)
        # Copied, since a result can be a view of a feed, a constant or a variable.
        return {
            name: np.array(values[tensor], NUMPY_DTYPES[self.spec.outputs[name].dtype])
            for name, tensor in wanted.items()
        }

    def close(self) -> None:
        self._graph = None


def _make_callable(
    runtime: Any,
    index: GraphIndex,
    feeds: Sequence[str],
    fetches: Sequence[str],
    targets: Sequence[str],
) -> Any:
    for target in targets:
        if target not in index:
            raise InvalidInput(f"unknown target {target!r}; the graph has no node of that name")
        if index.uses_checkpoints(target):
            raise SessionError(
                Code.PERMISSION_DENIED, f"target {target!r} would read or write a checkpoint"
            )
    # The public `run` holds feeds to their placeholders' shapes, which TF Serving does not.
    return runtime._make_callable_from_options(
        config_pb2.CallableOptions(feed=feeds, fetch=fetches, target=targets)
    )


def _tensor_spec(name: str, info: Any, default: Any = None) -> TensorSpec:
    if not info.name or not info.dtype:
        raise LoadError(f"{name!r} is not a dense tensor")
    dtype = tf.as_dtype(info.dtype).base_dtype.name
    if dtype not in NUMPY_DTYPES:
        raise LoadError(f"{name!r} has dtype {dtype}")
    shape = None if info.tensor_shape.unknown_rank else [dim.size for dim in info.tensor_shape.dim]
    serialized = None if default is None else default.SerializeToString()
    return GraphTensorSpec("bytes" if dtype == "string" else dtype, shape, info.name, serialized)
