import contextlib
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool_batching import InvalidInput
from carpool_server.backends import LoadError
from carpool_server.dropin.tf_serving.warmup import WARMUP_FILE, _masked_crc32c, read_records
from carpool_server.protocols.tf_serving import messages as pb
from support.servers import metric
from support.tf_serving import example_model, examples, model_server, predict_request, spec

# The records b"abc" and b"", as tf.io.TFRecordWriter writes them.
WRITTEN_BY_TENSORFLOW = bytes.fromhex(
    "0300000000000000b099490e6162636e57f121000000000000000029039807d8ea82a2"
)
TASK = {"model_spec": spec("ignored"), "method_name": "tensorflow/serving/regress"}
PREDICT = predict_request(spec("ignored", 9), inputs=np.array([b""], object))
LOGS = [
    pb.PredictionLog(predict_log={"request": PREDICT}),
    pb.PredictionLog(regress_log={"request": {"input": examples(1, 2)}}),
    pb.PredictionLog(
        multi_inference_log={"request": {"tasks": [TASK], "input": examples(1, 2, 3)}}
    ),
]


def records(*logs):
    framed = []
    for data in (log.SerializeToString() for log in logs):
        length = struct.pack("<Q", len(data))
        framed += [length, struct.pack("<I", _masked_crc32c(length))]
        framed += [data, struct.pack("<I", _masked_crc32c(data))]
    return b"".join(framed)


def server_with(folder, content, *flags):
    model = example_model(folder, "regressor")
    (model / "carpool.toml").write_text('execution.isolation = "thread"')
    (file := model / "1" / WARMUP_FILE).parent.mkdir()
    file.write_bytes(content)
    return model_server(f"--model_base_path={model}", "--max_num_load_retries=0", *flags)


def test_tensorflows_own_framing(tmp_path):
    (file := tmp_path / "records").write_bytes(WRITTEN_BY_TENSORFLOW)
    assert list(read_records(file)) == [b"abc", b""]


@pytest.mark.parametrize(
    ("flag", "rows"),
    [
        ("--enable_model_warmup", 6),
        ("--num_request_iterations_for_warmup=2", 12),
        ("--enable_model_warmup=false", 0),
    ],
)
def test_records_are_replayed_before_the_ports_open(tmp_path, flag, rows):
    (monitoring := tmp_path / "monitoring").write_text("prometheus_config {enable: true}")
    flags = (flag, f"--monitoring_config_file={monitoring}")
    with server_with(tmp_path, records(*LOGS), *flags) as server:
        assert metric(server, "carpool_batch_size_sum") == rows
        replays = metric(server, ":tensorflow:serving:model_warmup_latency_count", status="OK")
        assert replays == bool(rows)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (records(*LOGS)[:-1], "record 3 of .*: the file ends in the middle"),
        (records(LOGS[0]) + b"\0", "record 2 of .*: the file ends in the middle"),
        (b"\x1f\x8b" + bytes(30), "expected an uncompressed TFRecord"),
        (WRITTEN_BY_TENSORFLOW, "not a valid tensorflow.serving.PredictionLog"),
        (records(pb.PredictionLog(session_run_log={})), "Unsupported log_type"),
        (records(pb.PredictionLog(classify_log={"request": {"input": examples(1)}})), "Classify"),
        (records(LOGS[0]) * 1001, "record 1001 of .*: there may be at most 1000"),
    ],
    ids=["cut", "stray", "gzip", "no log", "type", "misfit", "many"],
)
def test_a_bad_record_fails_the_load(tmp_path, content, words):
    with pytest.raises(LoadError, match=words):
        server_with(tmp_path, content).start()


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, 35), st.integers(0, 9), st.binary(max_size=9))
def test_any_damage_to_the_framing(tmp_path_factory, position, removed, inserted):
    data = WRITTEN_BY_TENSORFLOW
    file = tmp_path_factory.getbasetemp() / "records"
    file.write_bytes(data[:position] + inserted + data[position + removed :])
    with contextlib.suppress(InvalidInput):
        assert [len(record) for record in read_records(file)] in ([3], [3, 0], [0], [])
