"""Replays the requests that a model's author saved with it, before it takes traffic."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import google_crc32c

from carpool_batching import Code, InvalidInput, SessionError
from carpool_batching.core.layout import unflatten
from carpool_server.protocols.common import wire
from carpool_server.protocols.tf_serving.examples import CLASSIFICATION, REGRESSION, read_examples
from carpool_server.protocols.tf_serving.messages import PredictionLog
from carpool_server.protocols.tf_serving.multi_inference import InferenceTask, read_tasks
from carpool_server.protocols.tf_serving.tensors import read_tensors
from carpool_server.serving.served import ServedVersion

WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"
MAX_RECORDS = 1000

# A record is its length, the length's checksum, the data, and the data's checksum.
_HEAD = struct.Struct("<QI")
_TAIL_BYTES = 4
_ON_EXAMPLES = {"classify_log": CLASSIFICATION, "regress_log": REGRESSION}


def replay_records(version: ServedVersion, file: Path, repeats: int, max_bytes: int) -> None:
    """Raises `SessionError` at the first record that cannot be read or run."""
    number = 1
    try:
        for record in read_records(file):
            if number > MAX_RECORDS:
                raise InvalidInput(f"there may be at most {MAX_RECORDS} records")
            log: Any = wire.parse(PredictionLog, record)
            for _ in range(repeats):
                _replay(version, log, max_bytes)
            number += 1
    except SessionError as error:
        raise SessionError(error.code, f"record {number} of {WARMUP_FILE}: {error}") from None


def read_records(file: Path) -> Iterator[bytes]:
    """The records of an uncompressed TFRecord file.

    The data's own checksum is left unchecked: the data is parsed anyway, and a wrong tensor value
    does a warm-up no harm.
    """
    with file.open("rb") as stream:
        size = file.stat().st_size
        while head := stream.read(_HEAD.size):
            length, checksum = _HEAD.unpack(head.ljust(_HEAD.size))
            if len(head) == _HEAD.size and checksum != _masked_crc32c(head[:8]):
                raise InvalidInput("its checksum is wrong; expected an uncompressed TFRecord file")
            if stream.tell() + length + _TAIL_BYTES > size:
                raise InvalidInput("the file ends in the middle of it")
            yield stream.read(length)
            stream.read(_TAIL_BYTES)


def _masked_crc32c(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _replay(version: ServedVersion, log: Any, max_bytes: int) -> None:
    """The model and the version that the request names are ignored."""
    kind = log.WhichOneof("log_type")
    if kind not in ("predict_log", "multi_inference_log", *_ON_EXAMPLES):
        raise SessionError(Code.UNIMPLEMENTED, f"Unsupported log_type for warmup: {kind}")
    request = getattr(log, kind).request
    if kind == "predict_log":
        feeds = unflatten(*read_tensors(request.inputs, max_bytes))
        session = version.signature(request.model_spec.signature_name).session
        session.run(feeds, list(request.output_filter))
        return
    if kind in _ON_EXAMPLES:
        tasks = [InferenceTask(request.model_spec.signature_name, _ON_EXAMPLES[kind])]
    else:
        tasks = read_tasks(request)
    examples = read_examples(request.input, max_bytes)
    for name, method in tasks:
        signature = version.signature(name)
        result = signature.session.run(unflatten(*examples), method.fetches(signature.spec))
        method.result(result, examples.rows)
