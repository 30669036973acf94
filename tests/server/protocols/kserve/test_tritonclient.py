"""Inference through the unmodified tritonclient."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from tritonclient.utils import InferenceServerException

from support.kserve import GATE, SAMPLES, Triton, gated_model, python_model, rest
from support.scripted import eventually
from support.servers import serving

X = np.float32([[1, 2, 3]])
PAIR = {"b": np.int32([[1, 2]]), "a": np.int32([[10, 20]])}


def assert_same(got, sent):
    assert (got.dtype, got.shape) == (sent.dtype, sent.shape)
    assert (
        got.tolist() == sent.tolist() if sent.dtype == object else got.tobytes() == sent.tobytes()
    )


def refusal(call, *arguments, **options):
    with pytest.raises(InferenceServerException) as caught:
        call(*arguments, **options)
    return caught.value.status(), caught.value.message()


def number(n):
    return {"x": np.int32([n])}


def wait_until_queued(server, rows):
    session = server.registry.resolve("gated").signature().session
    eventually(lambda: session.queued_rows() >= rows)


@pytest.mark.parametrize("dtype", SAMPLES)
def test_every_datatype_comes_back_as_it_went(triton, dtype):
    for x in (SAMPLES[dtype], SAMPLES[dtype][:, :0]):
        y = triton.run(dtype, {"x": x}).as_numpy("y")
        assert_same(y, x) if x.size else assert_array_equal(y.shape, x.shape)


@pytest.mark.parametrize("dtype", [d for d in SAMPLES if d != "bfloat16"])
def test_every_datatype_as_json(server, dtype):
    with Triton(server, "http") as triton:
        x = SAMPLES[dtype]
        inputs = triton.inputs({"x": x}, binary_data=False)
        y = triton.infer(dtype, inputs, outputs=triton.outputs("y", binary_data=False)).as_numpy(
            "y"
        )
    assert_same(np.vectorize(str.encode, [object])(y) if dtype == "bytes" else y, x)


def test_bytes_need_not_be_text(triton):
    x = np.array([[b"\xff\x00\x00"]], object)
    assert_same(triton.run("bytes", {"x": x}).as_numpy("y"), x)


def test_repeated_headers_keep_each_requests_own_data_and_id(triton):
    for n in range(20, 26):
        feeds = {"b": np.int32([[n, 1]]), "a": np.int32([[100, n]])}
        result = triton.run("pair", feeds, request_id=f"é{n}")
        assert result.as_numpy("difference").tolist() == [[100 - n, n - 1]]
        reply = result.get_response()
        assert (reply.id if triton.is_grpc else reply["id"]) == f"é{n}"


@pytest.mark.parametrize("names", [["sum"], ["sum", "difference"], ["difference", "sum"]])
def test_outputs_come_in_the_order_asked_for(triton, names):
    result = triton.run("pair", PAIR, outputs=triton.outputs(*names))
    reply = result.get_response(as_json=True) if triton.is_grpc else result.get_response()
    assert [output["name"] for output in reply["outputs"]] == names
    assert (reply["model_name"], reply["model_version"]) == ("pair", "1")
    assert result.as_numpy("sum").tolist() == [[11, 22]]


def test_binary_and_json_tensors_mix(server):
    with Triton(server, "http") as triton:
        inputs = triton.inputs({"a": PAIR["a"]}, binary_data=False) + triton.inputs(
            {"b": PAIR["b"]}
        )
        outputs = triton.outputs("sum", binary_data=False) + triton.outputs("difference")
        result = triton.infer("pair", inputs, outputs=outputs)
    assert result.get_output("sum")["data"] == [11, 22]
    assert result.get_output("difference")["parameters"] == {"binary_data_size": 8}
    assert result.as_numpy("difference").tolist() == [[9, 18]]


@pytest.mark.parametrize(("version", "scale"), [("", 2), ("1", 0.5), ("2", 2), ("stable", 0.5)])
def test_versions_and_labels(triton, version, scale):
    assert_array_equal(
        triton.run("half", {"x": X}, model_version=version).as_numpy("y"), X * scale + 2
    )


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression(triton, algorithm):
    x = np.arange(100_000, dtype=np.int64).reshape(2, -1)
    sides = [""] if triton.is_grpc else ["request_", "response_"]
    options = {f"{side}compression_algorithm": algorithm for side in sides}
    assert_same(triton.run("int64", {"x": x}, **options).as_numpy("y"), x)


def test_more_rows_than_a_batch_holds_are_split(triton):
    x = np.arange(3000, dtype=np.float32).reshape(-1, 3)
    assert_array_equal(triton.run("half", {"x": x}).as_numpy("y"), x * 2 + 2)


def test_classification(triton):
    def top(model, feeds, output, count):
        outputs = triton.outputs(output, class_count=count)
        return triton.run(model, feeds, outputs=outputs).as_numpy(output).tolist()

    scores = np.float32([[0.25, np.nan, 3, 0.25], [-1, -2, -3, 0]])
    assert top("float32", {"x": scores}, "y", 2) == [
        [b"3.000000:2", b"0.250000:0"],
        [b"0.000000:3", b"-1.000000:0"],
    ]
    assert top("int8", {"x": SAMPLES["int8"]}, "y", 9) == [[b"127:2", b"1:1", b"-128:0"]]
    assert top("uint64", {"x": SAMPLES["uint64"]}, "y", 1) == [[b"18446744073709551615:2"]]
    assert top("pair", PAIR, "sum", 2) == [[b"22:1:dog", b"11:0:cat"]]
    assert "needs scores" in refusal(top, "bytes", {"x": SAMPLES["bytes"]}, "y", 1)[1]


@pytest.mark.parametrize(
    ("model", "feeds", "options", "statuses", "words"),
    [
        ("half", {"z": X}, {}, ("INVALID_ARGUMENT", 400), "unknown input 'z'"),
        ("half", {"x": X[:, :2]}, {}, ("INVALID_ARGUMENT", 400), "'x' has shape [1, 2]"),
        ("half", {"x": np.float64(X)}, {}, ("INVALID_ARGUMENT", 400), "'x' has dtype float64"),
        ("nope", {"x": X}, {}, ("NOT_FOUND", 404), "unknown model 'nope'"),
        ("half", {"x": X}, {"model_version": "3"}, ("NOT_FOUND", 404), "version 3"),
        ("half", {"x": X}, {"model_version": "-1"}, ("NOT_FOUND", 404), "'-1'"),
        ("broken", {"x": X}, {}, ("UNAVAILABLE", 503), "no weights"),
        ("pair", {**PAIR, "a": np.int32([[13, 0]])}, {}, ("INTERNAL", 500), "unlucky"),
        ("half", {"x": X}, {"sequence_id": -7}, ("INVALID_ARGUMENT", 400), "sequence_id"),
        ("half", {"x": X}, {"timeout": -1}, ("INVALID_ARGUMENT", 400), "'timeout'"),
        (
            "half",
            {"x": X},
            {"parameters": {"signature": "s"}},
            ("INVALID_ARGUMENT", 400),
            "no signature 's'",
        ),
    ],
)
def test_errors_have_tritons_codes(triton, model, feeds, options, statuses, words):
    status, message = refusal(triton.run, model, feeds, **options)
    assert status == triton.status(*statuses)
    assert words in message


def test_an_output_cannot_be_asked_for_twice(triton):
    assert "twice" in refusal(triton.run, "half", {"x": X}, outputs=triton.outputs("y", "y"))[1]


def test_shared_memory_is_refused_by_name(triton):
    [shared_input], [shared_output] = triton.inputs({"x": X}), triton.outputs("y")
    shared_input.set_shared_memory("region", 12)
    shared_output.set_shared_memory("region", 12)
    for status, message in (
        refusal(triton.infer, "half", [shared_input]),
        refusal(triton.run, "half", {"x": X}, outputs=[shared_output]),
    ):
        assert status == triton.status("UNIMPLEMENTED", 501)
        assert "shared_memory_region" in message
    assert refusal(triton.get_system_shared_memory_status)[0] == triton.status("UNIMPLEMENTED", 501)


def test_other_parameters_are_ignored(triton):
    parameters = {"tenant": "a", "retries": 2, "weight": 0.5, "canary": True}
    assert_array_equal(triton.run("half", {"x": X}, parameters=parameters).as_numpy("y"), X * 2 + 2)


def test_a_stream_answers_in_order_and_outlives_errors(grpc_client):
    with grpc_client.stream() as answers:
        for n in range(300):
            model = ["half", "float32", "nope"][n % 3]
            grpc_client.async_stream_infer(
                model,
                grpc_client.inputs({"x": X + n}),
                request_id=str(n),
                enable_empty_final_response=True,
            )
        for n in range(300):
            result, error = answers.get(timeout=30)
            if n % 3 == 2:
                assert "unknown model 'nope'" in error.message()
                continue
            assert result.get_response().id == str(n)
            assert result.get_response().parameters["triton_final_response"].bool_param
            assert_array_equal(result.as_numpy("y"), X + n if n % 3 else (X + n) * 2 + 2)


def test_a_long_stream_waits_for_a_short_queue(tmp_path, lane):
    with (
        serving(gated_model(tmp_path / "gated"), lane=lane) as server,
        Triton(server, "grpc") as triton,
        triton.stream() as answers,
    ):
        for n in range(100):
            triton.async_stream_infer("gated", triton.inputs(number(n)))
        wait_until_queued(server, 3)
        GATE.open.set()
        assert [answers.get(timeout=30)[0].as_numpy("y")[0] for _ in range(100)] == [*range(100)]


def test_level_one_goes_first_and_a_full_queue_is_unavailable(tmp_path, kind):
    def run(n, priority):
        with Triton(server, kind) as triton:
            return triton.run("gated", number(n), priority=priority)

    with serving(gated_model(tmp_path / "gated")) as server, ThreadPoolExecutor(5) as threads:
        threads.submit(run, 99, 0)
        assert GATE.entered.get(timeout=30) == 99
        for queued, level in enumerate([9, 3, 0, 1], start=1):
            threads.submit(run, level, level)
            wait_until_queued(server, queued)
        status, message = refusal(run, 5, 0)
        GATE.open.set()
        assert [GATE.entered.get(timeout=30) for _ in range(4)] == [1, 0, 3, 9]
    assert status in ("StatusCode.UNAVAILABLE", "503")
    assert "queue is full" in message


def test_a_timeout_is_in_microseconds_and_ends_as_unavailable(triton):
    assert refusal(triton.run, "half", {"x": X}, timeout=1)[0] == triton.status("UNAVAILABLE", 503)
    assert triton.run("half", {"x": X}, timeout=60_000_000).as_numpy("y") is not None


def test_an_output_with_no_datatype_is_named(tmp_path, kind):
    source = """
from carpool_server import TensorSpec

class Model:
    inputs = {"x": TensorSpec("float32", (None, 3))}
    outputs = {"y": TensorSpec("complex64", (None, 3))}

    def run(self, x):
        return {"y": x.astype("complex64")}
"""
    with serving(python_model(tmp_path / "fft", source)) as server, Triton(server, kind) as triton:
        status, message = refusal(triton.run, "fft", {"x": X})
        assert rest(server, "/v2/models/fft").status == 501
    assert status == triton.status("UNIMPLEMENTED", 501)
    assert "'y' is complex64" in message
