"""What calls return."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from carpool_batching import CloseReason, RunMetadata, SessionSpec, TensorSpec
from carpool_batching.core.dtypes import Array
from carpool_protos.tensors import DTYPE_NAMES, from_tensor
from carpool_protos.v1 import inference_pb2 as pb


class Outputs(dict[str, Array]):
    """A request's outputs by name, with the `version` that gave them and its `metadata`."""

    version: int
    metadata: RunMetadata


@dataclass(frozen=True)
class SignatureInfo:
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    batching_mode: str
    """`batch`, `map` or `off`."""
    batching_note: str
    stateful: bool = False
    """Whether a run changes what later runs answer."""
    spec: SessionSpec = field(default_factory=lambda: SessionSpec({}, {}), repr=False)
    """The inputs and outputs, with all else that the model declares, such as `class_names`."""


@dataclass(frozen=True)
class ModelInfo:
    name: str
    version: int
    backend: str
    signatures: Mapping[str, SignatureInfo]
    default_signature: str
    """Empty if a request must name one."""
    max_request_bytes: int
    revision: int = 0
    """Changes when the version is loaded again, or a pipeline comes to call other versions."""
    server_id: int = 0
    """Revisions can be compared only where this is the same."""

    @property
    def text_signature(self) -> str | None:
        """The one that takes text, of a model whose default takes token ids."""
        default = self.signatures.get(self.default_signature)
        if default is None or "input_ids" not in default.inputs:
            return None
        names = (name for name in ("embed", "rerank", "classify") if name in self.signatures)
        return next((name for name in names if self.signatures[name].spec.examples), None)


@dataclass(frozen=True)
class VersionStatus:
    state: str
    """`loading`, `ready`, `sleeping`, `unloading`, `unloaded` or `failed`."""
    error: str


@dataclass(frozen=True)
class ModelStatus:
    versions: Mapping[int, VersionStatus]
    labels: Mapping[str, int]
    error: str


_REASONS = {reason.value: reason for reason in CloseReason}
_STATES = {n: name.removeprefix("VERSION_STATE_").lower() for name, n in pb.VersionState.items()}


def read_outputs(response: pb.RunResponse) -> Outputs:
    outputs = Outputs({tensor.name: from_tensor(tensor) for tensor in response.outputs})
    run = response.metadata
    outputs.version = response.version
    outputs.metadata = RunMetadata(
        run.queue_seconds,
        run.compute_seconds,
        run.cost_seconds,
        run.batch_size,
        run.padding_rows,
        run.reruns,
        # A newer server may have reasons that this client has not heard of.
        _REASONS.get(run.close_reason, CloseReason.IDLE),
    )
    return outputs


def read_model(response: pb.DescribeModelResponse) -> ModelInfo:
    return ModelInfo(
        response.name,
        response.version,
        response.backend,
        {signature.name: _signature(signature) for signature in response.signatures},
        response.default_signature,
        response.max_request_bytes,
        response.revision,
        response.server_id,
    )


def read_statuses(response: pb.ListModelsResponse) -> dict[str, ModelStatus]:
    return {
        model.name: ModelStatus(
            {v.version: VersionStatus(_STATES.get(v.state, ""), v.error) for v in model.versions},
            dict(model.labels),
            model.error,
        )
        for model in response.models
    }


def _signature(s: pb.SignatureDescription) -> SignatureInfo:
    spec = SessionSpec(
        _specs(s.inputs),
        _specs(s.outputs),
        strict_shapes=not s.loose_shapes,
        stateful=s.stateful,
        streams=s.streams,
        is_table=s.is_table,
        examples={tensor.name: from_tensor(tensor).tolist() for tensor in s.examples},
        class_names={t.name: list(t.class_names) for t in s.outputs if t.class_names},
    )
    return SignatureInfo(
        spec.inputs, spec.outputs, s.batching_mode, s.batching_note, s.stateful, spec
    )


def _specs(tensors: Iterable[pb.TensorDescription]) -> dict[str, TensorSpec]:
    return {
        t.name: TensorSpec(
            DTYPE_NAMES[t.dtype], None if t.any_rank else t.shape, optional=t.optional
        )
        for t in tensors
    }
