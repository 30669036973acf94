"""The ways in, and how a request names its model."""

from typing import Any

from carpool_batching import InvalidInput
from carpool_server.serving.gateway import Header

# The `api` of a header. TF Serving's own metrics tell gRPC from REST by the same change of case.
PREDICT, CLASSIFY, REGRESS, MULTI_INFERENCE = "Predict", "Classify", "Regress", "MultiInference"
METADATA, STATUS = "GetModelMetadata", "GetModelStatus"
PREDICT_METHOD = "tensorflow/serving/predict"
CLASSIFY_METHOD = "tensorflow/serving/classify"
REGRESS_METHOD = "tensorflow/serving/regress"


def unnamed(api: str) -> Header:
    """Stands for a request whose model is not known yet."""
    return Header(api, "", ())


def header_for(api: str, message: Any) -> Header:
    """The header, as yet without tensors, of a message that has a `model_spec`."""
    if not message.HasField("model_spec"):
        raise InvalidInput("Missing ModelSpec")
    spec = message.model_spec
    if not spec.name:
        raise InvalidInput("ModelSpec has no name specified.")
    version = spec.version.value if spec.HasField("version") else None
    return Header(api, spec.name, (), version, spec.version_label, spec.signature_name)


def model_spec(model: str, version: int, signature: str | None = None) -> dict[str, Any]:
    """The `model_spec` of a reply, which says what the request left to the server."""
    return {"name": model, "version": {"value": version}, "signature_name": signature}
