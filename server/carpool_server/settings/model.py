"""The settings of one model. To add a key, add a field with a description."""

import math
import re
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StrictBool,
    model_validator,
)

from carpool_batching.dtypes import NUMPY_DTYPES
from carpool_batching.pool import DEFAULT_POOL
from carpool_server.settings.fields import (
    MIB,
    ONE_OR_MANY,
    Bytes,
    Count,
    Dtype,
    Duration,
    LocalPath,
    Name,
    Shape,
    Table,
    Text,
    Texts,
    Version,
)
from carpool_server.settings.graph import GraphSettings

DEFAULT_MAX_BATCH_SIZE = 256
SAMPLE_SUFFIXES = (".npz", ".npy", ".json")


def _rising(sizes: tuple[int, ...]) -> tuple[int, ...]:
    if any(smaller >= larger for smaller, larger in pairwise(sizes)):
        raise ValueError(f"each size must be larger than the one before, got {list(sizes)}")
    return sizes


def _scalar(value: Any) -> Any:
    if not isinstance(value, bool | int | float | str):
        raise ValueError(
            "expected a number, a boolean or a string; a name with dots needs quotes around it"
        )
    return value


def _devices(value: Any) -> Any:
    devices = value if isinstance(value, list | tuple) and value else [value]
    for device in devices:
        if not isinstance(device, str) or not re.fullmatch(r"cpu|cuda(:[0-9]{1,4})?", device):
            raise ValueError(f'expected "cpu", "cuda", "cuda:N" or a list of them, got {device!r}')
    if len(set(devices)) < len(devices):
        raise ValueError("a device is listed twice; `instances` runs several copies on one")
    return value


def _label(text: str) -> str:
    if text.isdigit():
        raise ValueError("a label cannot be a number, which would be taken for a version")
    return text


def _file_name(name: str) -> str:
    if not re.fullmatch(r"[^/\\\0]+", name) or name in (".", ".."):
        raise ValueError(f"expected the name of a file in the version's folder, got {name!r}")
    return name


def _sample_file(path: Path) -> Path:
    if path.suffix.lower() not in SAMPLE_SUFFIXES:
        raise ValueError(f"expected a {', '.join(SAMPLE_SUFFIXES)} file, got {path.name!r}")
    return path


def _largest_allowed(keys: dict[str, Any]) -> int:
    return max(keys.get("allowed_batch_sizes", ()), default=DEFAULT_MAX_BATCH_SIZE)


class BatchingSettings(Table):
    mode: Literal["auto", "batch", "map", "off"] = Field(
        default="auto",
        description="`auto` merges requests where the model declares that its rows are "
        "independent, `batch` always merges, `map` runs the model once per row, and `off` runs "
        "each request as it came.",
    )
    allowed_batch_sizes: Annotated[tuple[Count, ...], AfterValidator(_rising)] = Field(
        default=(),
        description="If given, each batch is padded up to one of these sizes. They must rise, "
        "and end at `max_batch_size`.",
    )
    max_batch_size: Count = Field(
        default_factory=_largest_allowed,
        description="The most rows in one model run; larger requests are split. Where only "
        "`allowed_batch_sizes` is given, it is the largest of those.",
    )
    batch_timeout_ms: Duration | None = Field(
        default=None,
        description="The longest that a request waits for others to join it. Setting it picks "
        "the fixed policy; leave it out for the learned one.",
    )
    max_batch_bytes: Bytes = Field(
        default=64 * MIB, description="The most input in one merged batch."
    )
    max_queued_rows: Count = Field(
        default=4096,
        description="Past this many waiting rows, requests are refused as UNAVAILABLE.",
    )
    max_queued_bytes: Bytes = Field(
        default=512 * MIB,
        description="Past this much waiting input, requests are refused as UNAVAILABLE.",
    )
    pad: dict[str, Annotated[bool | int | float | str, BeforeValidator(_scalar)]] = Field(
        default={},
        description="Inputs whose free dimensions may be padded, and with what: `ids = 0`.",
    )
    trim: dict[str, Text] = Field(
        default={},
        description="Outputs to cut back to the caller's own length of an input: "
        '`hidden = "ids"`.',
    )
    rerun_failed: StrictBool = Field(
        default=True,
        description="When a merged batch fails, run its requests again apart, so that only the "
        "one at fault fails.",
    )
    safety_check: StrictBool = Field(
        default=True,
        description="On loading, [check](batch-safety.md) that a row's answer is the same alone "
        "and in a batch.",
    )
    shared_inputs: Texts = Field(
        default=(), description="In `map` mode, inputs that go whole to every run, not row by row."
    )
    max_rows_in_flight: Count | None = Field(
        default=None, description="In `map` mode, the most rows of one request that run at once."
    )

    @model_validator(mode="after")
    def _ends_at_max_batch_size(self) -> Self:
        if self.allowed_batch_sizes and self.allowed_batch_sizes[-1] != self.max_batch_size:
            raise ValueError(
                f"allowed_batch_sizes must end at max_batch_size ({self.max_batch_size}), "
                f"got {list(self.allowed_batch_sizes)}"
            )
        return self


class ExecutionSettings(Table):
    pool: Name = Field(
        default=DEFAULT_POOL,
        description="The thread pool: `default`, or one of the server's `pools`.",
    )
    instances: Count | None = Field(
        default=None,
        description="The most runs at once, per version and device. Left out, it is chosen to "
        "suit the model and the machine.",
    )
    isolation: Literal["thread", "process"] | None = Field(
        default=None,
        description="Whether the model runs in the server's process or in a child. Left out, it "
        "is `process` for Python models and `thread` for others.",
    )
    device: Annotated[str | tuple[str, ...], BeforeValidator(_devices)] = Field(
        default="cpu", description="`cpu`, `cuda`, `cuda:N`, or a list of these to share one queue."
    )
    intra_op_threads: Count | None = Field(
        default=None,
        description="The most threads that one run may use, up to the pool's own "
        "`intra_op_threads` if it gives one. Left out, the pool decides.",
    )
    run_timeout_s: Annotated[Duration, Field(gt=0)] = Field(
        default=300.0,
        description="A run that takes longer than this counts as hung. A child process is then "
        "replaced; a hung thread cannot be, so the server stops reporting that it is live.",
    )
    imports: Texts = Field(
        default=(),
        description="Modules to import first, for the custom operators that they register.",
    )
    tags: Annotated[Texts, Field(min_length=1)] = Field(
        default=("serve",), description="Which graph of a SavedModel to load."
    )
    signature: Text | None = Field(
        default=None, description="Serve only this one of a SavedModel's signatures."
    )
    file: Annotated[Text, AfterValidator(_file_name)] | None = Field(
        default=None, description="The model's file, where a version's folder has several."
    )
    declared_outputs_only: StrictBool = Field(
        default=False, description="Serve only the outputs that are listed under `[outputs]`."
    )

    @property
    def devices(self) -> tuple[str, ...]:
        return (self.device,) if isinstance(self.device, str) else self.device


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


class VersionSettings(Table):
    latest: Count = Field(
        default=1, description="Serve this many of the newest versions that load."
    )
    all: StrictBool = Field(default=False, description="Serve every version.")
    specific: Annotated[tuple[Version, ...], Field(min_length=1)] = Field(
        default=(), description="Serve these versions."
    )
    labels: dict[Annotated[Name, AfterValidator(_label)], Version] = Field(
        default={},
        description="Names for versions: `stable = 3`. A labelled version is served whatever the "
        "policy.",
    )

    @model_validator(mode="after")
    def _one_policy(self) -> Self:
        given = [key for key in VERSION_POLICIES if key in self.model_fields_set]
        if len(chosen := [key for key in given if getattr(self, key)]) > 1:
            raise ValueError(f"give only one of {' and '.join(chosen)}")
        return self


VERSION_POLICIES = ("latest", "all", "specific")


class WarmupInput(Table):
    shape: tuple[Count, ...] = Field(default=(), description="The size of each dimension.")
    data: Literal["zeros", "random"] = Field(
        default="zeros", description="`zeros`, or `random` for made-up values."
    )
    file: LocalPath | None = Field(
        default=None,
        description="In place of `data`: raw little-endian values, repeated to fill the shape. "
        "Each string follows its length in four bytes.",
    )


class WarmupRequest(Table):
    count: Count = Field(default=1, description="How many times to run it.")
    inputs: dict[str, WarmupInput] = Field(default={}, description="One input of that request.")


class WarmupSettings(Table):
    enabled: StrictBool = Field(default=True, description="Whether to warm the model up.")
    timeout_s: Annotated[Duration, Field(gt=0)] = Field(
        default=15.0,
        description="If a run on made-up inputs takes longer than this, or than `run_timeout_s`, "
        "the model is loaded afresh and served without them.",
    )
    requests: tuple[WarmupRequest, ...] = Field(
        default=(),
        description="Warm-up requests given by their shapes, each under a `[[warmup.requests]]`.",
    )
    samples: Annotated[
        tuple[Annotated[LocalPath, AfterValidator(_sample_file)], ...], ONE_OR_MANY
    ] = Field(
        default=(),
        description="`.npz`, `.npy` or `.json` files of requests to use in place of made-up "
        "ones, relative to the settings file.",
    )


class ModelSettings(Table):
    """The keys of `carpool.toml`."""

    attrs: dict[str, Any] = Field(
        default={},
        description="The arguments of a Python model's constructor, or a pipeline's constants.",
    )
    batching: BatchingSettings = Field(
        default=BatchingSettings(), description="How requests are queued and merged."
    )
    class_names: dict[str, tuple[str, ...]] = Field(
        default={},
        description="The name of each class of an output, for [Triton's classification]"
        '(triton.md#parameters): `scores = ["cat", "dog"]`.',
    )
    execution: ExecutionSettings = Field(
        default=ExecutionSettings(), description="Where and how the model runs."
    )
    graph: GraphSettings | None = Field(
        default=None,
        description="Makes this a [pipeline](pipelines.md) of other served models, with no model "
        "file of its own.",
    )
    inputs: dict[str, InputSettings] = Field(
        default={},
        description="Bounds, narrows or reshapes an input, or declares it for TorchScript.",
    )
    outputs: dict[str, OutputSettings] = Field(
        default={}, description="Corrects or reshapes an output, or declares it for TorchScript."
    )
    versions: VersionSettings = Field(
        default=VersionSettings(),
        description="Which versions are served. Give at most one of `latest`, `all` and "
        "`specific`.",
    )
    warmup: WarmupSettings = Field(
        default=WarmupSettings(), description="Runs made before a version takes traffic."
    )
