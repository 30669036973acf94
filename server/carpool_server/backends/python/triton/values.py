"""The tensors, responses and errors of `triton_python_backend_utils`."""

import json
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from carpool_batching import Code, SessionError
from carpool_batching.core.dtypes import Array

_CODES = (
    *(Code.UNKNOWN, Code.INTERNAL, Code.NOT_FOUND, Code.INVALID_ARGUMENT, Code.UNAVAILABLE),
    *(Code.UNIMPLEMENTED, Code.ALREADY_EXISTS, Code.CANCELLED),
)


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


def unsupported(name: str) -> TritonModelException:
    return TritonModelException(f"{name} of Triton's Python backend is not supported by Carpool")


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG = range(4)
    UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = range(4, 8)

    def __init__(self, message: str, code: int = INTERNAL) -> None:
        self._message, self._code = str(message), code

    def message(self) -> str:
        return self._message

    def code(self) -> int:
        return self._code

    def told(self) -> SessionError:
        return SessionError(_CODES[self._code], self._message)


class Tensor:
    __slots__ = ("_array", "_name")

    def __init__(self, name: str, numpy_array: Array) -> None:
        if not isinstance(numpy_array, np.ndarray):
            if not isinstance(numpy_array, np.generic):
                raise TypeError(f"tensor {name!r} needs a numpy array, not {type(numpy_array)}")
            numpy_array = np.asarray(numpy_array)
        if not name:
            raise TritonModelException("Tensor name cannot be an empty string.")
        self._name, self._array = name, numpy_array

    @classmethod
    def from_dlpack(cls, name: str, source: Any) -> Self:
        """In the CPU's memory."""
        source = source if hasattr(source, "__dlpack__") else _Capsule(source)
        try:
            return cls(name, np.from_dlpack(source))
        except (BufferError, RuntimeError) as error:
            raise unsupported(f"Tensor.from_dlpack on what numpy cannot hold ({error})") from None

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def is_cpu(self) -> bool:
        return True

    def to_dlpack(self) -> Any:
        return self._array.__dlpack__()

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()


class _Capsule:
    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule


class InferenceResponse:
    __slots__ = ("_error", "_parameters", "_tensors")

    def __init__(
        self,
        output_tensors: Sequence[Tensor] = (),
        error: TritonError | None = None,
        parameters: object = None,
    ) -> None:
        self._parameters = as_json(parameters) if parameters else ""
        self._tensors = list(output_tensors)
        self._error = TritonError(error) if isinstance(error, str) else error

    def output_tensors(self) -> list[Tensor]:
        return self._tensors

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return self._parameters


def as_json(parameters: object) -> str:
    if not isinstance(parameters, dict) or not all(
        isinstance(key, str) and isinstance(value, str | int | float)
        for key, value in parameters.items()
    ):
        raise TritonModelException("parameters must be a dict of text, numbers and booleans")
    if any(
        isinstance(value, int) and not -(2**63) <= value < 2**63 for value in parameters.values()
    ):
        raise TritonModelException("a whole number among parameters must fit in 64 bits")
    return json.dumps(parameters, separators=(",", ":"))


def arrays_of(tensors: Sequence[Tensor]) -> dict[str, Array]:
    return {
        tensor._name: _as_bytes(array) if (array := tensor._array).dtype.kind in "OSU" else array
        for tensor in tensors
    }


def _as_bytes(array: Array) -> Array:
    items = (x if isinstance(x, bytes) else str(x).encode() for x in array.ravel().tolist())
    return np.fromiter(items, object, array.size).reshape(array.shape)
