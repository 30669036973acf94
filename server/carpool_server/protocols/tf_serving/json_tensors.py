"""The JSON of the REST API: tensors by row or by column, and examples."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from carpool_batching import InvalidInput, Result
from carpool_batching.core.dtypes import Array
from carpool_server.common.json_arrays import array_json, kind_of, to_array
from carpool_server.common.json_bytes import as_b64, as_text_or_b64, decode_b64
from carpool_server.protocols.common.buffers import encoded_strings
from carpool_server.protocols.common.json_body import parse_object
from carpool_server.protocols.common.json_feeds import feeds_by_column, feeds_by_row, names_given
from carpool_server.protocols.common.limits import too_many
from carpool_server.protocols.common.wire import MAX_FIELDS
from carpool_server.protocols.tf_serving import examples, messages
from carpool_server.serving.served import ServedVersion


def parse_body(body: bytes) -> tuple[dict[str, Any], str]:
    """The request, with each `{"b64": ...}` as bytes, and the signature that it names."""
    request = parse_object(body, decode_b64 if b"b64" in body else None)
    signature = request.get("signature_name", "")
    if not isinstance(signature, str):
        raise InvalidInput(f"'signature_name' is {kind_of(signature)}, expected text")
    return request, signature


def read_feeds(
    request: Mapping[str, Any], version: ServedVersion, signature: str
) -> dict[str, Array]:
    if "instances" in request and "inputs" in request:
        raise InvalidInput("Not formatted correctly: expected 'inputs' or 'instances', not both")
    if "instances" not in request and "inputs" not in request:
        raise InvalidInput("Missing 'inputs' or 'instances' key")
    by_row = "instances" in request
    values = request["instances" if by_row else "inputs"]
    spec = version.signature(version.signature_for(signature, names_given(values, by_row))).spec
    return feeds_by_row(values, spec) if by_row else feeds_by_column(values, spec)


def predictions(result: Result) -> dict[str, Any]:
    """The reply to `instances`: an entry for each row."""
    outputs = _json_ready(result)
    lengths = {array.shape[:1] for array in outputs.values()}
    if len(lengths) != 1 or () in lengths:
        shapes = ", ".join(f"{name!r} is {list(array.shape)}" for name, array in outputs.items())
        raise InvalidInput(
            f"the outputs do not share a first dimension ({shapes}), so they cannot be given by "
            "row; send 'inputs' in place of 'instances'"
        )
    if len(outputs) == 1:
        return {"predictions": array_json(*outputs.popitem())}
    return {
        "predictions": [
            {name: array_json(name, array[row, ...]) for name, array in outputs.items()}
            for row in range(*lengths.pop())
        ]
    }


def named_outputs(result: Result) -> dict[str, Any]:
    """The reply to `inputs`: whole tensors."""
    outputs = {name: array_json(name, array) for name, array in _json_ready(result).items()}
    return {"outputs": outputs.popitem()[1] if len(outputs) == 1 else outputs}


def read_input(request: Mapping[str, Any]) -> Any:
    """The `examples` and `context` of a request, as an `Input`."""
    listed = request.get("examples")
    if not isinstance(listed, list):
        raise InvalidInput("the request needs 'examples', a list of objects of features")
    if len(listed) > MAX_FIELDS:
        raise too_many(MAX_FIELDS, "examples")
    given = messages.Input()
    with_context = given.example_list_with_context
    _read_features("'context'", request.get("context", {}), with_context.context)
    for index, features in enumerate(listed):
        _read_features(f"example {index}", features, with_context.examples.add())
    return given


def classified(rows: int, result: Result) -> dict[str, Any]:
    labels, scores = examples.labels_and_scores(result, rows)
    # By way of text, or each score would have the 17 digits of the nearest float64.
    short = scores.astype(np.dtypes.StringDType()).astype(np.float64)
    return {"results": np.stack([labels, short.astype(object)], axis=-1).tolist()}


def regressed(rows: int, result: Result) -> dict[str, Any]:
    return {"results": array_json("outputs", examples.regressed_values(result, rows))}


def _json_ready(result: Result) -> dict[str, Array]:
    outputs = dict(result)
    for name, array in outputs.items():
        if array.dtype.kind == "c":
            raise InvalidInput(f"JSON cannot hold output {name!r}, of {array.dtype}")
        if array.dtype.kind == "O":
            write = as_b64 if name.endswith("_bytes") else as_text_or_b64
            strings = map(write, encoded_strings(array.ravel()))
            outputs[name] = np.fromiter(strings, object).reshape(array.shape)
    return outputs


def _read_features(what: str, features: Any, example: Any) -> None:
    if not isinstance(features, dict):
        raise InvalidInput(f"{what} is {kind_of(features)}, expected an object of features")
    for name, value in features.items():
        values = value if isinstance(value, list) else [value]
        feature, kinds = example.features.feature[name], set(map(type, values))
        if not kinds:
            continue
        if kinds == {int}:
            feature.int64_list.value.extend(to_array(name, values, "int64").tolist())
        elif kinds <= {int, float}:
            feature.float_list.value.extend(to_array(name, values, "float32").tolist())
        elif kinds <= {str, bytes}:
            feature.bytes_list.value.extend(to_array(name, values, "bytes").tolist())
        else:
            found = " and ".join(sorted(set(map(kind_of, values))))
            raise InvalidInput(
                f"feature {name!r} of {what} holds {found}, expected only numbers or only text"
            )
