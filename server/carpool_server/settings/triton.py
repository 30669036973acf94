"""A model's `[triton]` table, which a `config.pbtxt` fills."""

from typing import Literal

from pydantic import Field, StrictBool

from carpool_server.settings.fields import Table


class TritonModelSettings(Table):
    batch_dimension: StrictBool = Field(
        default=True,
        description="Whether a free leading dimension is reported as rows. Without it, "
        "`max_batch_size` is reported as 0, and an output is classified as a whole.",
    )
    formats: dict[str, Literal["NCHW", "NHWC"]] = Field(
        default={}, description='The `format` to report for an input: `image = "NCHW"`.'
    )
    label_filenames: dict[str, str] = Field(
        default={}, description="The `label_filename` to report for an output."
    )
    parameters: dict[str, str] = Field(default={}, description="The `parameters` to report.")
    state_outputs: tuple[str, ...] = Field(
        default=(), description="Those under `[outputs]` that only feed a sequence's state."
    )
    config: str = Field(
        default="", description="The configuration that a `TritonPythonModel` is given, as JSON."
    )
