"""The bodies of a REST inference: JSON, which the binary extension follows with raw tensors."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from carpool_batching import InvalidInput, Result, SessionSpec, TensorSpec
from carpool_batching.core.dtypes import NUMPY_DTYPES, STRING_DTYPES
from carpool_batching.core.layout import (
    MAX_RANK,
    Buffer,
    TensorInfo,
    buffer_of,
    flatten,
    make_layout,
)
from carpool_server.common import json_arrays
from carpool_server.protocols.common import json_body
from carpool_server.protocols.common.buffers import arrange, strings_buffer
from carpool_server.protocols.common.limits import check_decoded_size, check_names
from carpool_server.protocols.common.uploads import upload_feeds
from carpool_server.protocols.kserve import tensors
from carpool_server.protocols.kserve.describe import has_batch_dimension
from carpool_server.protocols.kserve.inference import (
    Inference,
    Parameters,
    Target,
    interpret,
    refuse_shared_memory,
    whole_number,
)
from carpool_server.protocols.kserve.outputs import reply_parameters, requested_outputs
from carpool_server.serving.served import ServedVersion

T = TypeVar("T")

API = "v2/infer"
JSON_LENGTH_HEADER = "Inference-Header-Content-Length"


class RestInference(NamedTuple):
    inference: Inference
    buffers: list[Buffer]
    id: str = ""
    binary_by_default: bool = True
    binary: Mapping[str, bool] = {}
    """By output, for those that are named."""


def json_length(header: str | None, body: bytes) -> int:
    if header is None:
        return len(body)
    if not re.fullmatch("[0-9]{1,19}", header) or int(header) > len(body):
        raise InvalidInput(
            f"{JSON_LENGTH_HEADER} must be a whole number, at most the body's {len(body)} bytes"
        )
    return int(header)


def decode(
    to: Target, body: bytes, length: int, limit: int, is_table: bool = False
) -> RestInference:
    """The first `length` bytes of the body are JSON."""
    request = json_body.parse_object(body[:length])
    if request.get("inputs") is None:
        raise InvalidInput("the request has no `inputs`")
    inputs = _tensor_objects(request, "inputs")
    layout, buffers = arrange(_inputs(inputs, memoryview(body)[length:], limit, is_table))
    parameters = parameters_of(request, "the request")
    outputs = [
        (name, parameters_of(output, f"output {name!r}"))
        for name, output in _tensor_objects(request, "outputs")
    ]
    by_default = member(parameters, "binary_data_output", False, "the request")
    return RestInference(
        interpret(API, to, layout, parameters, outputs),
        buffers,
        member(request, "id", "", "the request"),
        by_default,
        {n: member(given, "binary_data", by_default, f"output {n!r}") for n, given in outputs},
    )


def decode_bare(to: Target, body: bytes, version: ServedVersion) -> RestInference:
    """A body with no JSON is one row of the model's only input."""
    signature = version.signature()
    if len(signature.spec.inputs) != 1:
        raise InvalidInput(
            f"a body with no JSON is one input, and the model has {len(signature.spec.inputs)}"
        )
    [(name, spec)] = signature.spec.inputs.items()
    is_strings = spec.dtype in STRING_DTYPES
    count = 1 if is_strings else len(body) // NUMPY_DTYPES[spec.dtype].itemsize
    tensor = TensorInfo(name, spec.dtype, _bare_shape(name, spec, count, version))
    layout, buffers = arrange([(tensor, strings_buffer([body]) if is_strings else body)])
    return RestInference(interpret(API, to, layout, {}, ()), buffers)


def decode_upload(to: Target, content_type: str, body: bytes, spec: SessionSpec) -> RestInference:
    layout, buffers = flatten(upload_feeds(content_type, body, spec))
    return RestInference(interpret(API, to, layout, {}, ()), buffers, binary_by_default=False)


def encode(request: RestInference, result: Result, version: ServedVersion) -> list[Buffer]:
    """The JSON, then the data of each binary output."""
    outputs, binary = [], []
    for tensor, buffer in requested_outputs(request.inference, result, version):
        name, dtype, shape = tensor
        output = {"name": name, "datatype": tensors.datatype_of(name, dtype), "shape": shape}
        content: dict[str, Any]
        if request.binary.get(name, request.binary_by_default):
            binary.append(tensors.to_raw(tensor, buffer))
            content = {"parameters": {"binary_data_size": len(binary[-1])}}
        else:
            content = {"data": json_arrays.array_json(name, tensor.view(buffer).ravel())}
        outputs.append(output | content)
    reply: dict[str, Any] = {
        "model_name": version.name,
        "model_version": str(version.number),
        "outputs": outputs,
    }
    if result.parameters:
        reply["parameters"] = reply_parameters(result)
    return [json_body.dumps({"id": request.id, **reply} if request.id else reply), *binary]


def member(of: Parameters, key: str, default: T, owner: str) -> T:
    """A member that has the type of its default. Null, which generated clients send, is absent."""
    value: T | None = of.get(key)
    if value is None:
        return default
    if type(value) is not type(default):
        found, wanted = json_arrays.kind_of(value), json_arrays.kind_of(default)
        raise InvalidInput(f"`{key}` of {owner} is {found}, expected {wanted}")
    return value


def parameters_of(of: Parameters, owner: str) -> Parameters:
    parameters: Parameters = member(of, "parameters", {}, owner)
    return {key: value for key, value in parameters.items() if value is not None}


def _tensor_objects(request: Parameters, key: str) -> list[tuple[str, Parameters]]:
    objects: list[Any] = member(request, key, [], "the request")
    check_names(key, objects)
    for index, item in enumerate(objects):
        if not (isinstance(item, dict) and isinstance(item.get("name"), str)):
            raise InvalidInput(f"`{key}[{index}]` must be an object with a `name` that is text")
    return [(item["name"], item) for item in objects]


def _inputs(
    inputs: list[tuple[str, Parameters]], binary: memoryview, limit: int, is_table: bool
) -> list[tuple[TensorInfo, Buffer]]:
    declared = [_declared(name, given) for name, given in inputs]
    check_decoded_size(make_layout(declared), limit)
    buffers = []
    for tensor, (name, given) in zip(declared, inputs, strict=True):
        parameters = parameters_of(given, f"input {name!r}")
        refuse_shared_memory(name, parameters)
        data = given.get("data")
        if (data is None) != ("binary_data_size" in parameters):
            raise InvalidInput(
                f"input {name!r} needs either `data` or the parameter `binary_data_size`"
            )
        size = whole_number(parameters, "binary_data_size")
        if size > len(binary):
            raise InvalidInput(
                f"input {name!r} has a `binary_data_size` of {size}, but {len(binary)} bytes are "
                f"left after the JSON, whose length goes in {JSON_LENGTH_HEADER}"
            )
        raw, binary = binary[:size], binary[size:]
        buffers.append(
            tensors.from_raw(tensor, raw) if data is None else _from_json(tensor, data, is_table)
        )
    if binary:
        raise InvalidInput(f"the body ends with {len(binary)} bytes that belong to no input")
    return list(zip(declared, buffers, strict=True))


def _declared(name: str, given: Parameters) -> TensorInfo:
    shape = given.get("shape")
    if isinstance(shape, list) and len(shape) > MAX_RANK:
        raise InvalidInput(f"input {name!r} has {len(shape)} dimensions; the most is {MAX_RANK}")
    if not isinstance(shape, list) or not all(map(_is_size, shape)):
        raise InvalidInput(f"input {name!r} needs a `shape` that is a list of whole numbers")
    datatype = member(given, "datatype", "", f"input {name!r}")
    return tensors.declared(name, datatype, [*map(int, shape)])


def _is_size(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**63 and value == int(value)


def _from_json(tensor: TensorInfo, data: Any, is_table: bool) -> Buffer:
    # Text stays text, as most models take it. It would be decoded again on the event loop.
    dtype = "string" if tensor.dtype in STRING_DTYPES else tensor.dtype
    array = json_arrays.to_array(tensor.name, data, dtype, is_table)
    tensors.check_count(tensor, array.size)
    nested, wanted = ([n for n in shape if n > 1] for shape in (array.shape, tensor.shape))
    # Such as rows for columns. Data that is flattened, wholly or in part, has fewer dimensions.
    if len(nested) == len(wanted) and nested != wanted:
        raise InvalidInput(
            f"input {tensor.name!r} is nested as {list(array.shape)}, but its `shape` is "
            f"{list(tensor.shape)}"
        )
    return buffer_of(array)


def _bare_shape(name: str, spec: TensorSpec, count: int, version: ServedVersion) -> tuple[int, ...]:
    shape = list((None,) if spec.shape is None else spec.shape)
    if has_batch_dimension(version) and len(shape) > 1:
        shape[0] = 1
    if shape.count(None) > 1:
        raise InvalidInput(f"a body with no JSON cannot give the shape of input {name!r} ({spec})")
    free = count // math.prod(filter(None, shape))
    return tuple(free if size is None else size for size in shape)
