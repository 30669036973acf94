"""The settings of one model. To add a key, add a field with a description."""

import re
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool, model_validator

from carpool_batching import BatchingOptions
from carpool_batching.core.options import DEFAULT_POOL
from carpool_server.settings.fields import (
    Bytes,
    Count,
    Duration,
    Name,
    Table,
    Text,
    Texts,
    Version,
)
from carpool_server.settings.graph import GraphSettings
from carpool_server.settings.sequence import SequenceSettings
from carpool_server.settings.tensors import InputSettings, OutputSettings
from carpool_server.settings.text import TextSettings
from carpool_server.settings.triton import TritonModelSettings
from carpool_server.settings.warmup import WarmupSettings

# A batching key that is only passed on has the default of the option that it becomes.
_BATCHING = BatchingOptions()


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


_Scalar = Annotated[bool | int | float | str, BeforeValidator(_scalar)]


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


def _some_weight(weights: dict[str, float]) -> dict[str, float]:
    if weights and not any(weights.values()):
        raise ValueError("at least one weight must be above 0")
    return weights


_Weight = Annotated[float, Field(strict=True, ge=0, le=10**9, allow_inf_nan=False)]


def _file_name(name: str) -> str:
    if not re.fullmatch(r"[^/\\\0]+", name) or name in (".", ".."):
        raise ValueError(f"expected the name of a file in the version's folder, got {name!r}")
    return name


def _largest_allowed(keys: dict[str, Any]) -> int:
    return max(keys.get("allowed_batch_sizes", ()), default=_BATCHING.max_batch_size)


class BatchingSettings(Table):
    mode: Literal["auto", "prefer_batch", "batch", "map", "off"] = Field(
        default="auto",
        description="`auto` merges requests once a [check](batch-safety.md) has shown that to be "
        "safe, `prefer_batch` unless a check has shown it to be unsafe, and `batch` always. `map` "
        "runs the model once per row, and `off` runs each request as it came.",
    )
    allowed_batch_sizes: Annotated[tuple[Count, ...], AfterValidator(_rising)] = Field(
        default=(),
        description="If given, each batch is padded up to one of these sizes. They must rise, "
        "and end at `max_batch_size`.",
    )
    max_batch_size: Count = Field(
        default_factory=_largest_allowed,
        description="The most rows in one model run; larger requests are split. Where only "
        "`allowed_batch_sizes` is given, it is the largest of those. For a tabular model the "
        "default is 8192.",
    )
    batch_timeout_ms: Duration | None = Field(
        default=None,
        description="The longest that a request waits for others to join it. Setting it picks "
        "the fixed policy; leave it out for the learned one.",
    )
    max_batch_bytes: Bytes = Field(
        default=_BATCHING.max_batch_bytes, description="The most input in one merged batch."
    )
    max_queued_rows: Count = Field(
        default=_BATCHING.max_queued_rows,
        description="Past this many waiting rows, requests are refused as UNAVAILABLE. For a "
        "tabular model the default is 65536.",
    )
    max_queued_bytes: Bytes = Field(
        default=_BATCHING.max_queued_bytes,
        description="Past this much waiting input, requests are refused as UNAVAILABLE.",
    )
    queue_timeout_ms: Annotated[Duration, Field(gt=0)] | None = Field(
        default=None,
        description="A request that has waited this long without starting to run is refused as "
        "UNAVAILABLE.",
    )
    pad: dict[str, _Scalar] = Field(
        default={},
        description="Inputs whose free dimensions may be padded, and with what: `ids = 0`.",
    )
    pad_all: StrictBool = Field(
        default=False,
        description="With no `pad`: pad every input with zeros and trim the outputs, if the check "
        "shows that this changes no answer.",
    )
    trim: dict[str, Text] = Field(
        default={},
        description="Outputs to cut back to the caller's own length of an input: "
        '`hidden = "ids"`.',
    )
    rerun_failed: StrictBool = Field(
        default=_BATCHING.rerun_failed,
        description="When a merged batch fails, run its requests again apart, so that only the "
        "one at fault fails.",
    )
    safety_check: StrictBool = Field(
        default=True,
        description="[Check](batch-safety.md) that a row's answer is the same alone and in a "
        "batch. Turning it off is your word that it is, wherever the shapes allow merging.",
    )
    shared_inputs: Texts = Field(
        default=(),
        description="Inputs that go whole to every run, not row by row, such as a threshold. "
        "Requests are merged only if theirs are equal.",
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
        "is `process` for Python models and pickles, and `thread` for others.",
    )
    stateful: StrictBool | None = Field(
        default=None,
        description="A run has effects, so each request [runs once](batch-safety.md#state), "
        "alone and whole, and nothing is made up. The same as `stateful = True` on a Python Model. "
        "Left out, a Python model whose identical runs differ is taken to be stateful.",
    )
    device: Annotated[str | tuple[str, ...], BeforeValidator(_devices)] = Field(
        default="cpu",
        description="`cpu`, `cuda`, `cuda:N`, or a list of these to share one queue.",
    )
    intra_op_threads: Count | None = Field(
        default=None,
        description="The most threads that one run may use, up to the pool's own "
        "`intra_op_threads` if it gives one. Left out, the pool decides.",
    )
    memory_arena: StrictBool = Field(
        default=True,
        description="Whether ONNX Runtime keeps the CPU memory of its largest run for later ones. "
        "Without it, each run allocates and frees its own.",
    )
    providers: dict[Text, dict[Text, _Scalar]] = Field(
        default={},
        description="ONNX Runtime's execution providers in order of preference, each with its "
        "options: `TensorRT = { trt_fp16_enable = true }`. The device's own follows them.",
    )
    run_timeout_s: Annotated[Duration, Field(gt=0)] = Field(
        default=300.0,
        description="A run that takes longer than this counts as hung. A child process is then "
        "replaced; a hung thread cannot be, so the server stops reporting that it is live.",
    )
    max_streams: Count = Field(
        default=1024,
        description="For a model that [streams its replies](../guides/streams-and-state.md): past "
        "this many streams at once, new ones are refused as UNAVAILABLE.",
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
    backend: Literal["onnx", "pytorch", "tensorflow", "python", "tabular"] | None = Field(
        default=None,
        description="Load only a file of this format, whatever lies beside it, "
        "unless `file` names one.",
    )
    declared_outputs_only: StrictBool = Field(
        default=False, description="Serve only the outputs that are listed under `[outputs]`."
    )

    @property
    def devices(self) -> tuple[str, ...]:
        return (self.device,) if isinstance(self.device, str) else self.device

    @property
    def is_on_cpu(self) -> bool:
        """Another provider may use any device, and compute in fewer digits."""
        others = (name for name in self.providers if not name.lower().startswith("cpu"))
        return self.devices == ("cpu",) and not any(others)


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
        "policy. With no policy, one that is labelled only `canary` gets no other requests.",
    )
    traffic: Annotated[dict[Name, _Weight], AfterValidator(_some_weight)] = Field(
        default={},
        description="[Shares out](../guides/rollouts.md) the requests that name no version, by "
        "weight, among labels or version numbers: `stable = 90`.",
    )
    load: Literal["at_start", "on_demand"] = Field(
        default="at_start",
        description="`on_demand` [loads the model](../guides/many-models.md) at its first request, "
        "and lets the server's `memory_budget` unload it.",
    )
    idle_unload_s: Annotated[Duration, Field(gt=0)] | None = Field(
        default=None,
        description="A version that has had no request for this long is unloaded until the next. "
        "The server's `memory_budget` may unload it sooner.",
    )

    @property
    def may_sleep(self) -> bool:
        return self.load == "on_demand" or self.idle_unload_s is not None

    def version_for(self, key: str) -> int | None:
        """The one that a key of `traffic` asks for."""
        return int(key) if key.isdecimal() else self.labels.get(key)

    @property
    def weights(self) -> dict[int, float]:
        """`traffic` by version."""
        weights: dict[int, float] = {}
        for key, weight in self.traffic.items():
            if (number := self.version_for(key)) is not None:
                weights[number] = weights.get(number, 0) + weight
        return weights

    @property
    def has_policy(self) -> bool:
        return any(getattr(self, k) for k in self.model_fields_set.intersection(VERSION_POLICIES))

    @property
    def held_back(self) -> set[int]:
        """The canary, which is not the newest version for the purposes of the default policy."""
        if self.has_policy:
            return set()
        others = {version for label, version in self.labels.items() if label.lower() != "canary"}
        return set(self.labels.values()) - others

    @model_validator(mode="after")
    def _one_policy(self) -> Self:
        given = [key for key in VERSION_POLICIES if key in self.model_fields_set]
        if len(chosen := [key for key in given if getattr(self, key)]) > 1:
            raise ValueError(f"give only one of {' and '.join(chosen)}")
        return self


VERSION_POLICIES = ("latest", "all", "specific")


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
        description="Makes this a [pipeline](../guides/pipelines.md) of other served models, with "
        "no model file of its own.",
    )
    inputs: dict[str, InputSettings] = Field(
        default={},
        description="Bounds, narrows or reshapes an input, or declares it for TorchScript.",
    )
    outputs: dict[str, OutputSettings] = Field(
        default={}, description="Corrects or reshapes an output, or declares it for TorchScript."
    )
    sequence: SequenceSettings | None = Field(
        default=None,
        description="Makes each request a step of a [sequence](../guides/streams-and-state.md), "
        "whose state is kept from one step to the next.",
    )
    text: TextSettings | None = Field(
        default=None,
        description="What a [text model's](../guides/text.md) repository does not say. With this "
        "table, an ONNX file takes text in place of token ids.",
    )
    triton: TritonModelSettings = Field(
        default=TritonModelSettings(), description="What Triton's clients are told of the model."
    )
    trust_remote_code: StrictBool = Field(
        default=False,
        description="Lets [downloaded code](../guides/remote-models.md#code-from-a-url) run: a "
        "hub repository's, or what is added to a store that had none. It counts only under "
        "`[models.NAME]`.",
    )
    versions: VersionSettings = Field(
        default=VersionSettings(),
        description="Which versions are served. Give at most one of `latest`, `all` and "
        "`specific`.",
    )
    warmup: WarmupSettings = Field(
        default=WarmupSettings(), description="Runs made before a version takes traffic."
    )
