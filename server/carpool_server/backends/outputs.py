"""Holds what a model returned to what it declared, where no framework does."""

import numpy as np

from carpool_batching import Code, InvalidInput, SessionError, TensorSpec
from carpool_batching.core.dtypes import NUMPY_DTYPES, STRING_DTYPES, Array, as_strings


def model_fault(message: str) -> SessionError:
    return SessionError(Code.INTERNAL, message)


def conform_output(name: str, value: object, spec: TensorSpec) -> Array:
    """Returns `value` as an array of the declared dtype, if that loses no meaning."""
    try:
        if spec.dtype in STRING_DTYPES:
            array = as_strings(name, np.asarray(value, object), spec.dtype)
        else:
            array = np.asarray(value)
            if array.dtype != NUMPY_DTYPES[spec.dtype]:
                array = _cast(array, spec.dtype)
    except (InvalidInput, TypeError, ValueError) as error:
        raise model_fault(f"the model's output {name!r} is not {spec}: {error}") from None
    if not spec.accepts_shape(array.shape):
        raise model_fault(
            f"the model's output {name!r} has shape {list(array.shape)}, "
            f"but is declared as {spec.shape_text()}"
        )
    return array


def _cast(array: Array, dtype: str) -> Array:
    """Floating-point types may round; anything else must keep its value."""
    if not np.can_cast(array.dtype, complex if dtype.startswith("complex") else float, "same_kind"):
        found = type(array.flat[0]).__name__ if array.size else array.dtype
        raise TypeError(f"it holds {found}")
    with np.errstate(all="ignore"):
        cast = array.astype(NUMPY_DTYPES[dtype])
        exact = cast.dtype.kind in "biu"
        changed = cast != array if exact else np.isfinite(cast) != np.isfinite(array)
    if changed.any():
        raise ValueError(f"it holds the {array.dtype} value {array[changed].flat[0]}")
    return cast
