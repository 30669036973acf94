"""What both PyTorch formats share: devices, threads, and tensors to and from numpy."""

import contextlib
import threading
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils import _pytree as pytree

from carpool_batching import (
    DEFAULT_OPTIONS,
    InvalidInput,
    RunOptions,
    Session,
    SessionClosed,
    SessionSpec,
    Tensors,
)
from carpool_batching.core.dtypes import NUMPY_DTYPES, Array
from carpool_batching.core.session import refuse_targets
from carpool_server.backends.options import LoadError, LoadOptions
from carpool_server.backends.outputs import conform_output, model_fault

# Takes feeds as torch tensors (strings stay numpy arrays), and returns outputs by name.
Forward: TypeAlias = Callable[[Mapping[str, Any]], Mapping[str, Any]]

PLAIN_DTYPES = {"bool": "bool", "int": "int64", "float": "float64", "str": "string"}

_BFLOAT16 = NUMPY_DTYPES["bfloat16"]
# PyTorch has no exception type for bad input, and TorchScript makes every type a RuntimeError.
# A test has PyTorch itself say each of these, so a release that rewords one is noticed.
_BLAMES_INPUT = (
    "index out of range",
    "is out of bounds for dimension",
    "shapes cannot be multiplied",
    "must match the size of tensor",
    "channels, but got",
    "Runtime assertion failed",
    "Guard failed",
    "Expected input at",  # What older releases say for a guard, and so the one that is not tested.
)


class TorchSession(Session):
    spec: SessionSpec

    def __init__(self, forward: Forward, spec: SessionSpec, options: LoadOptions) -> None:
        self.spec = spec
        self._forward: Forward | None = forward
        self._device = device_for(options)
        self._threads = options.intra_op_threads
        self._state_lock = threading.Lock() if spec.stateful else contextlib.nullcontext()
        self._idle_streams: list[Any] = []
        self._on_cuda = self._device.type == "cuda"
        # On the CPU, tensors are views of the feeds, and an output can be a view of a weight.
        self.shares_memory = not self._on_cuda
        if self._on_cuda:
            # The weights were copied on the default stream, which ours do not wait for.
            torch.cuda.synchronize(self._device)

    def run(
        self,
        feeds: Tensors,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Tensors:
        refuse_targets(targets)
        if (forward := self._forward) is None:
            raise SessionClosed
        if torch.get_num_threads() != self._threads:  # Each thread has its own limit.
            torch.set_num_threads(self._threads)
        stream = self._own_stream() if self._on_cuda else contextlib.nullcontext()
        with self._state_lock, stream, torch.inference_mode():
            try:
                returned = forward({name: to_torch(x, self._device) for name, x in feeds.items()})
            except (AssertionError, IndexError, RuntimeError) as error:
                reason = last_line(error)
                if any(phrase in reason for phrase in _BLAMES_INPUT):
                    raise InvalidInput(reason) from None
                raise
            return {name: self._output(name, returned) for name in fetches or self.spec.outputs}

    def close(self) -> None:
        self._forward = None
        if self._on_cuda:
            torch.cuda.empty_cache()

    def _output(self, name: str, returned: Mapping[str, Any]) -> Array:
        if name not in returned:
            raise model_fault(f"the model returned no output {name!r}, only {list(returned)}")
        array = conform_output(name, to_numpy(returned[name]), self.spec.outputs[name])
        # It may be a view of state, which the next run changes as soon as the lock is free.
        return array.copy() if self.spec.stateful else array

    @contextlib.contextmanager
    def _own_stream(self) -> Iterator[None]:
        """No two runs share a stream, so one's copies overlap another's kernels."""
        try:
            stream = self._idle_streams.pop()
        except IndexError:
            stream = torch.cuda.Stream(self._device)
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            self._idle_streams.append(stream)


def read_archive_names(path: Path) -> set[str]:
    """Also checks the suffix, since people give either one to every kind of PyTorch file."""
    if not zipfile.is_zipfile(path):
        raise LoadError(f"{path.name} is not a whole file from torch.export.save or torch.jit.save")
    with zipfile.ZipFile(path) as archive:
        names = {name.rpartition("/")[2] for name in archive.namelist()}
    if names & {"archive_format", "serialized_exported_program.json"}:
        source, suffix = "torch.export.save", ".pt2"
    elif "constants.pkl" in names:
        source, suffix = "torch.jit.save", ".pt"
    else:
        raise LoadError(
            f"{path.name} holds no program, like a checkpoint from torch.save; "
            "save the model with torch.export.save or torch.jit.save"
        )
    if path.suffix.lower() != suffix:
        raise LoadError(f"{path.name} is from {source}; rename it to end in {suffix}")
    return names


def device_for(options: LoadOptions) -> Any:
    index = options.cuda_index()
    if index is None:
        return torch.device("cpu")
    if index >= (count := torch.cuda.device_count()):
        raise options.missing_device(f"PyTorch {torch.__version__} sees {count} GPUs")
    return torch.device("cuda", index)


def to_torch(array: Array, device: Any) -> Any:
    if array.dtype.kind == "O":
        return array
    if not array.flags.carray:  # Contiguous, aligned and writable, as PyTorch assumes.
        array = array.copy()
    if array.dtype == _BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def to_numpy(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype == torch.bfloat16:
        return value.view(torch.int16).numpy(force=True).view(_BFLOAT16)
    return value.numpy(force=True)


def dtype_of(name: str, value: Any) -> str:
    """Names the dtype of a tensor, a number (symbolic or not), or text."""
    if isinstance(value, torch.Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
    else:
        kind = type(value).__name__.removeprefix("Sym").lower()
        dtype = "string" if _is_texts(value) else PLAIN_DTYPES.get(kind, kind)
    if dtype not in NUMPY_DTYPES:
        raise LoadError(f"{name!r} has type {dtype}, which cannot be sent as a tensor")
    return dtype


def name_outputs(returned: Any) -> dict[str, Any]:
    """Flattens what a model returned: `output`, `output_0`, a dict's keys, `hidden_0`..."""
    if isinstance(returned, torch.Tensor):
        return {"output": returned}
    named = {}
    leaves, _ = pytree.tree_flatten_with_path(returned, is_leaf=_is_texts)
    for path, value in leaves:
        parts = [str(step).strip("[]'.") for step in path]
        if not path or isinstance(path[0], pytree.SequenceKey):
            parts.insert(0, "output")
        if value is not None:
            named["_".join(parts)] = value
    return named


def last_line(error: BaseException) -> str:
    """The cause, without the trace that TorchScript puts before it."""
    return str(error).strip().rpartition("\n")[2].removeprefix("RuntimeError: ")


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)
