"""The JSON of the REST API: tensors by row or by column, and examples."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from carpool_batching import Code, InvalidInput, Result, SessionError, SessionSpec, TensorSpec
from carpool_batching.core.dtypes import Array
from carpool_server.common.json_arrays import array_json, kind_of, to_array
from carpool_server.common.json_bytes import as_b64, as_text_or_b64, decode_b64
from carpool_server.protocols.common.buffers import encoded_strings
from carpool_server.protocols.common.json_body import parse_object
from carpool_server.protocols.common.limits import too_many
from carpool_server.protocols.common.wire import MAX_FIELDS
from carpool_server.protocols.tf_serving import examples, messages


def parse_body(body: bytes) -> tuple[dict[str, Any], str]:
    """The request, with each `{"b64": ...}` as bytes, and the signature that it names."""
    request = parse_object(body, decode_b64 if b"b64" in body else None)
    signature = request.get("signature_name", "")
    if not isinstance(signature, str):
        raise InvalidInput(f"'signature_name' is {kind_of(signature)}, expected text")
    return request, signature


def read_feeds(request: Mapping[str, Any], spec: SessionSpec) -> dict[str, Array]:
    if "instances" in request and "inputs" in request:
        raise InvalidInput("Not formatted correctly: expected 'inputs' or 'instances', not both")
    if "instances" not in request and "inputs" not in request:
        raise InvalidInput("Missing 'inputs' or 'instances' key")
    by_row = "instances" in request
    values = _rows(request["instances"], spec) if by_row else _columns(request["inputs"], spec)
    return {name: _feed(name, value, spec, by_row) for name, value in values.items()}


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


def _rows(instances: Any, spec: SessionSpec) -> dict[str, Any]:
    if not isinstance(instances, list):
        raise InvalidInput(f"'instances' is {kind_of(instances)}, expected a list")
    if not instances:
        raise InvalidInput("No values in 'instances' array")
    if not isinstance(first := instances[0], dict):
        return {_only_input(spec, "each of 'instances'"): instances}
    if unknown := first.keys() - spec.inputs.keys():
        raise InvalidInput(f"unknown input {min(unknown)!r}; expected {list(spec.inputs)}")
    for index, instance in enumerate(instances):
        if not isinstance(instance, dict) or instance.keys() != first.keys():
            raise InvalidInput(
                f"instance {index} is not an object of the inputs {list(first)}, as the first is"
            )
    return {name: [instance[name] for instance in instances] for name in first}


def _columns(inputs: Any, spec: SessionSpec) -> dict[str, Any]:
    if not isinstance(inputs, dict):
        return {_only_input(spec, "'inputs'"): inputs}
    return {name: inputs[name] for name in spec.inputs if name in inputs}


def _only_input(spec: SessionSpec, what: str) -> str:
    names = [name for name, x in spec.inputs.items() if not x.optional] or list(spec.inputs)
    if len(names) != 1:
        raise InvalidInput(f"{what} must be an object, since the model's inputs are {names}")
    return names[0]


def _feed(name: str, value: Any, spec: SessionSpec, by_row: bool) -> Array:
    wanted = spec.inputs[name]
    if wanted.dtype.startswith("complex"):
        raise SessionError(Code.UNIMPLEMENTED, f"JSON cannot hold input {name!r}, of {wanted}")
    array = to_array(name, value, wanted.dtype)
    return _unflattened(array, wanted, by_row) if spec.strict_shapes else array


def _unflattened(array: Array, wanted: TensorSpec, by_row: bool) -> Array:
    """Gives a flat tensor, or flat rows, the model's shape, if they can take only one."""
    kept = array.shape[:by_row]
    if wanted.shape is None or array.ndim >= len(wanted.shape) or array.ndim > len(kept) + 1:
        return array
    rest = wanted.shape[len(kept) :]
    size, fixed = math.prod(array.shape[len(kept) :]), math.prod(filter(None, rest))
    shape = (*kept, *(size // fixed if dim is None else dim for dim in rest))
    fits = rest.count(None) <= 1 and math.prod(shape) == array.size
    return array.reshape(shape) if fits else array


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
