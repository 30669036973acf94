"""The `[inputs]` and `[outputs]` tables, and the rules by which their shapes fit together."""

import math
from typing import Self

from pydantic import Field, StrictBool, model_validator

from carpool_batching.core.dtypes import NUMPY_DTYPES
from carpool_server.settings.fields import Dtype, Shape, Table


class OutputSettings(Table):
    dtype: Dtype | None = Field(
        default=None, description=f"One of {', '.join(f'`{name}`' for name in NUMPY_DTYPES)}."
    )
    shape: Shape | None = Field(
        default=None,
        description="The size of each dimension; -1 is free. A leading -1 says that rows are "
        "independent.",
    )
    reshape: Shape | None = Field(
        default=None,
        description="The shape on the model's side, if it is not the `shape` that callers see. "
        "Their free dimensions pair up in order.",
    )

    @model_validator(mode="after")
    def _reshape_fits_shape(self) -> Self:
        if not reshape_fits(self.shape, self.reshape):
            raise ValueError(
                "reshape needs a shape with as many elements, and as many free dimensions"
            )
        return self


def reshape_fits(shape: Shape | None, reshape: Shape | None) -> bool:
    return reshape is None or (
        shape is not None
        and shape.count(-1) == reshape.count(-1)
        and math.prod(shape) == math.prod(reshape)
    )


class InputSettings(OutputSettings):
    optional: StrictBool = Field(
        default=False,
        description="For TorchScript: the argument has a default, and may be left out.",
    )
    max_shape: Shape | None = Field(
        default=None,
        description="The largest size of each dimension; -1 is unbounded. With `[-1, 512]`, 513 "
        "tokens is the caller's error and never reaches the model.",
    )

    @model_validator(mode="after")
    def _bounds_fit_shape(self) -> Self:
        if not bounds_fit(self.shape, self.max_shape):
            raise ValueError(
                "max_shape needs one entry for each dimension of shape, none below a fixed size"
            )
        return self


def bounds_fit(shape: Shape | None, max_shape: Shape | None) -> bool:
    if shape is None or max_shape is None:
        return True
    return len(shape) == len(max_shape) and all(
        most == -1 or size <= most for size, most in zip(shape, max_shape, strict=True)
    )
