"""The signatures of a version, and the states of a model's versions."""

from typing import Any

from carpool_batching import Code, InvalidInput, SessionError, TensorSpec
from carpool_server.backends.graph_spec import GraphTensorSpec
from carpool_server.common.text import bounded_text
from carpool_server.protocols.tf_serving import messages
from carpool_server.protocols.tf_serving.apis import PREDICT_METHOD, model_spec
from carpool_server.protocols.tf_serving.tensors import data_type
from carpool_server.serving.registry import ModelEntry, Registry, State, UnknownModel
from carpool_server.serving.served import ServedVersion

SIGNATURE_DEF = "signature_def"
_STATES = {
    State.LOADING: "LOADING",
    State.READY: "AVAILABLE",
    State.SLEEPING: "AVAILABLE",
    State.UNLOADING: "UNLOADING",
    State.UNLOADED: "END",
    State.FAILED: "END",
}


def signature_defs(version: ServedVersion) -> Any:
    """A `SignatureDefMap`. A model without a graph has its tensors' own names as graph names."""
    described = messages.SignatureDefMap()
    for name, signature in version.signatures.items():
        definition, spec = described.signature_def[name], signature.spec
        definition.method_name = spec.method or PREDICT_METHOD
        for alias, tensor in spec.outputs.items():
            _describe_tensor(definition.outputs[alias], alias, tensor)
        for alias, tensor in spec.inputs.items():
            _describe_tensor(definition.inputs[alias], alias, tensor)
            if isinstance(tensor, GraphTensorSpec) and tensor.default is not None:
                definition.defaults[alias].ParseFromString(tensor.default)
    return described


def model_metadata(version: ServedVersion, fields: list[str]) -> Any:
    if set(fields) != {SIGNATURE_DEF}:
        raise InvalidInput(f"metadata_field must be [{SIGNATURE_DEF!r}], and is {fields[:9]}")
    spec = model_spec(version.name, version.number)
    response = messages.GetModelMetadataResponse(model_spec=spec)
    response.metadata[SIGNATURE_DEF].Pack(signature_defs(version))
    return response


def model_status(registry: Registry, model: str, number: int | None) -> Any:
    try:
        entry = registry.entry(model)
    except UnknownModel as error:
        raise _no_versions(model, error.message) from None
    if number is not None and number not in entry.statuses:
        raise SessionError(Code.NOT_FOUND, f"Could not find version {number} of model {model}")
    if not entry.statuses:
        raise _no_versions(model, entry.error or "none has been found yet")
    return version_statuses(entry, number)


def version_statuses(entry: ModelEntry, only: int | None = None) -> Any:
    response = messages.GetModelStatusResponse()
    for number, status in sorted(entry.statuses_now().items(), reverse=True):
        if only in (None, number):
            failure = {"error_code": "UNKNOWN", "error_message": bounded_text(status.error)}
            response.model_version_status.add(
                version=number,
                state=_STATES[status.state],
                status=failure if status.state is State.FAILED else {},
            )
    return response


def _no_versions(model: str, reason: str) -> SessionError:
    return SessionError(Code.NOT_FOUND, f"Could not find any versions of model {model} ({reason})")


def _describe_tensor(info: Any, alias: str, tensor: TensorSpec) -> None:
    info.name = tensor.graph_name if isinstance(tensor, GraphTensorSpec) else alias
    info.dtype = data_type(tensor.dtype)
    info.tensor_shape.unknown_rank = tensor.shape is None
    for size in tensor.shape or ():
        info.tensor_shape.dim.add(size=-1 if size is None else size)
