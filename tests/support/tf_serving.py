"""TF Serving's API through Carpool's own message classes, and models to try it on."""

import contextlib
from dataclasses import replace
from pathlib import Path

import grpc
import numpy as np
import pytest
from google.protobuf.message_factory import GetMessageClass

from carpool_batching.core.dtypes import NUMPY_DTYPES
from carpool_protos import foreign
from carpool_server.dropin.tf_serving.flags import parse_flags
from carpool_server.dropin.tf_serving.setup import work_out
from carpool_server.dropin.tf_serving.stand_in import StandIn
from carpool_server.protocols.tf_serving import messages as pb
from carpool_server.server import Server
from carpool_server.serving.registry import ModelEntry
from support import models
from support.kserve import python_model
from support.tensors import echo_models

TESTDATA = Path(__file__).parents[3] / "shared" / "testdata" / "tf-serving"
Example = foreign.message_class("tf_serving", "tensorflow.Example")

# For each dtype: its DataType, its typed field, and what that field's values are.
WIRE_TYPES = {
    "bool": ("DT_BOOL", "bool_val", "bool"),
    **{t: (f"DT_{t.upper()}", "int_val", t) for t in ("int8", "int16", "int32", "uint8", "uint16")},
    **{t: (f"DT_{t.upper()}", f"{t}_val", t) for t in ("int64", "uint32", "uint64")},
    "float16": ("DT_HALF", "half_val", "uint16"),
    "bfloat16": ("DT_BFLOAT16", "half_val", "uint16"),
    "float32": ("DT_FLOAT", "float_val", "float32"),
    "float64": ("DT_DOUBLE", "double_val", "float64"),
    "complex64": ("DT_COMPLEX64", "scomplex_val", "float32"),
    "complex128": ("DT_COMPLEX128", "dcomplex_val", "float64"),
    "bytes": ("DT_STRING", "string_val", "object"),
}

_ON_EXAMPLES = """
import numpy as np
from carpool_server import TensorSpec
from support.tf_serving import feature_sums

class Model:
    inputs = {{"inputs": TensorSpec("bytes", (None,))}}
    outputs = {{{outputs}}}

    def run(self, inputs):
        y = feature_sums(inputs) / 2 + 2
        return {{{values}}}
"""
_CLASSES = '"classes": TensorSpec("string", (None, 2))'
_LABELS = '"classes": np.array([["cat", "dög"]] * len(y), object)'
EXAMPLE_MODELS = {
    "regressor": ('"outputs": TensorSpec("float32", (None, 1))', '"outputs": y[:, None]'),
    "classifier": (
        f'{_CLASSES}, "scores": TensorSpec("float32", (None, 2))',
        f'{_LABELS}, "scores": np.stack([y, -y], 1)',
    ),
    "labeller": (_CLASSES, _LABELS),
    "scorer": ('"scores": TensorSpec("float32", (None, 1))', '"scores": y[:, None]'),
    "misshapen": (
        '"scores": TensorSpec("float32", (None,)), "outputs": TensorSpec("float64", (None,))',
        '"scores": y, "outputs": y.astype(float)',
    ),
}
_PAIR = """
import numpy as np
from carpool_server import TensorSpec

class Model:
    inputs = {"a": TensorSpec("int64", (None, 2)), "b": TensorSpec("bytes", (None,))}
    outputs = {
        "sum": TensorSpec("int64", (None,)),
        "text": TensorSpec("bytes", (None,)),
        "text_bytes": TensorSpec("bytes", (None,)),
    }

    def run(self, a, b):
        if (a == 13).any():
            raise ValueError("unlucky")
        return {"sum": a.sum(1), "text": b, "text_bytes": b}
"""


def feature_sums(serialized):
    """For each example, its floats, plus 100 for each integer and 1000 for each byte."""
    return np.float32(
        [
            sum(
                sum(f.float_list.value)
                + 100 * sum(f.int64_list.value)
                + 1000 * sum(map(len, f.bytes_list.value))
                for f in Example.FromString(example).features.feature.values()
            )
            for example in serialized
        ]
    )


def example_model(folder, name):
    outputs, values = EXAMPLE_MODELS[name]
    source = _ON_EXAMPLES.format(outputs=outputs, values=values)
    return python_model(folder / name, source, "batching.safety_check = false")


def repository(root):
    """An echo for each dtype, the example models, `pair`, `half` in two versions, and `broken`."""
    echo_models(root)
    for name in EXAMPLE_MODELS:
        example_model(root, name)
    python_model(root / "pair", _PAIR)
    python_model(root / "broken", "raise RuntimeError('no weights')")
    models.half_plus_two(root / "half/1/model.onnx", width=2, scale=0.5)
    models.half_plus_two(root / "half/2/model.onnx", width=2, scale=2)
    (root / "half/carpool.toml").write_text("[versions]\nall = true\nlabels = {stable = 1}\n")
    return root


def join_signatures(server, name, **models_by_signature):
    """Serves several models as the signatures of one, which only a SavedModel otherwise has."""
    versions = {key: server.registry.resolve(model) for key, model in models_by_signature.items()}
    signatures = {key: version.signature() for key, version in versions.items()}
    joined = replace(next(iter(versions.values())), name=name, signatures=signatures)
    server.registry.publish(ModelEntry(name=name, versions={1: joined}, default=1))


class Stub:
    """Every method of both services, as `stub.Predict(request)`, and `stub.raw` for bytes."""

    def __init__(self, channel):
        self.raw = {}
        for method in (*pb.PREDICTION_SERVICE.methods, *pb.MODEL_SERVICE.methods):
            path = f"/{method.containing_service.full_name}/{method.name}"
            request, response = map(GetMessageClass, (method.input_type, method.output_type))
            self.raw[method.name] = channel.unary_unary(path, None, response.FromString)
            call = channel.unary_unary(path, request.SerializeToString, response.FromString)
            setattr(self, method.name, call)


@contextlib.contextmanager
def stub_for(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        yield Stub(channel)


def spec(name, version=None, **fields):
    return {"name": name, "version": None if version is None else {"value": version}, **fields}


def declared(dtype, shape, **data):
    dims = [{"size": size} for size in shape]
    return pb.TensorProto(dtype=WIRE_TYPES[dtype][0], tensor_shape={"dim": dims}, **data)


def tensor(array, typed=False):
    if array.dtype == object:
        strings = [x.encode() if isinstance(x, str) else x for x in array.flat]
        return declared("bytes", array.shape, string_val=strings)
    _, field, element = WIRE_TYPES[array.dtype.name]
    data = {field: array.ravel().view(element).tolist()}
    return declared(
        array.dtype.name, array.shape, **data if typed else {"tensor_content": array.tobytes()}
    )


def typed_array(proto, dtype):
    """Reads only the typed field, as most clients do."""
    name, field, element = WIRE_TYPES[dtype]
    assert proto.dtype == pb.TensorProto(dtype=name).dtype
    values = np.array(list(getattr(proto, field)), element).view(NUMPY_DTYPES[dtype])
    return values.reshape([dim.size for dim in proto.tensor_shape.dim])


def predict_request(model, output_filter=(), **inputs):
    """`model` is a name or a `spec`, and an input is an array or a `TensorProto`."""
    return pb.PredictRequest(
        model_spec=spec(model) if isinstance(model, str) else model,
        inputs={k: tensor(v) if isinstance(v, np.ndarray) else v for k, v in inputs.items()},
        output_filter=output_filter,
    )


def example(**floats):
    features = {name: {"float_list": {"value": [value]}} for name, value in floats.items()}
    return Example(features={"feature": features})


def examples(*values):
    return {"example_list": {"examples": [example(x=value) for value in values]}}


def model_config(**base_paths):
    """Each model's base path, or a dict of its fields."""
    listed = [
        {"name": name, "model_platform": "tensorflow"}
        | (given if isinstance(given, dict) else {"base_path": str(given)})
        for name, given in base_paths.items()
    ]
    return pb.ModelServerConfig(model_config_list={"config": listed})


def set_up(*arguments, host="127.0.0.1", **options):
    return work_out(parse_flags(map(str, arguments))[0], host=host, **options)


def model_server(*arguments, **options):
    """`carpool tf-serving` in this process, on loopback. Use it in a `with`."""
    return Server.standing_in(
        StandIn(set_up("--port=0", "--rest_api_port=0", *arguments, **options))
    )


def published(name):
    if not TESTDATA.exists():
        pytest.skip("TF Serving's test data is not here")
    return TESTDATA / name
