"""The readers of files: TFRecord warm-up requests, and ONNX by field number."""

import struct
import tempfile
from pathlib import Path

from carpool_server.backends import LoadError
from carpool_server.backends.onnx.file import read_onnx_file
from carpool_server.backends.protobuf_wire import Message, encode
from carpool_server.dropin.tf_serving.warmup import _masked_crc32c, read_records
from carpool_server.protocols.common import wire
from carpool_server.protocols.tf_serving.messages import PredictionLog
from carpool_server.protocols.tf_serving.tensors import read_tensors
from fuzz.targets import common
from fuzz.targets.tf_serving_grpc import REQUESTS


def _record(request):
    data = PredictionLog(predict_log={"request": request}).SerializeToString()
    framed = (struct.pack("<Q", len(data)), data)
    return b"".join(part + struct.pack("<I", _masked_crc32c(part)) for part in framed)


def _message(*fields):
    """From pairs of a number and a value. A list of such pairs is a message within."""
    return b"".join(encode(n, _message(*x) if isinstance(x, list) else x) for n, x in fields)


# The numbers are onnx.proto's. In order: a tensor type, inputs, weights in another file, a ZipMap
# behind an Identity, and their sequence as an output.
_FLOATS = (1, [(1, 1), (2, [(1, [(1, 4)])])])
_INPUTS = [(11, [(1, "x"), (2, [_FLOATS])]), (11, [(1, "o"), (2, [(9, [(1, [_FLOATS])])])])]
_WEIGHTS = (5, [(8, "w"), (13, [(1, "location"), (2, "weights.bin")])])
_ZIPPED = [
    (1, [(1, "x"), (2, "z"), (4, "ZipMap"), (5, [(8, 1), (8, b"\2\x83\1"), (9, "cat")])]),
    (1, [(1, "z"), (2, "y"), (4, "Identity")]),
    (12, [(1, "y"), (2, [(4, [(1, [])])])]),
]
SEEDS = [
    _record(REQUESTS[0]),
    _record(REQUESTS[1]) + _record(REQUESTS[2]),
    _message((1, 10), (7, [*_INPUTS, _WEIGHTS])),
    _message((7, [*_INPUTS, *_ZIPPED]), (8, [(2, 21)])),
]


def check(data):
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        return any([common.attempt(_read_warm_up, Path(file.name)), _read_onnx(Path(file.name))])


def _read_warm_up(path):
    records = list(read_records(path))
    assert sum(len(record) + 16 for record in records) == path.stat().st_size
    requests = [wire.parse(PredictionLog, record).predict_log.request for record in records]
    return [common.echo(*read_tensors(request.inputs, common.LIMIT)) for request in requests]


def _read_onnx(path):
    try:
        found = read_onnx_file(path)
    except LoadError:
        return False
    assert found.rewritten is None or Message(found.rewritten).child(7)
    return True
