"""Everything but `map`, through both clients."""

import asyncio
import math
import pickle
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from grpc import StatusCode

from carpool_batching import Code, SessionError, TensorSpec
from carpool_client import (
    AsyncClient,
    CarpoolError,
    DeadlineExceeded,
    InternalError,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    Unavailable,
)
from support import models
from support.scripted import BLAME, HOLD, LOSE_A_ROW, RAISE, eventually, scripted_server
from support.servers import serving
from support.tensors import DTYPES, SHAPES, assert_identical, awkward, echo_models


@pytest.fixture(scope="module")
def echo_address(tmp_path_factory):
    with serving(*echo_models(tmp_path_factory.mktemp("echo"))) as server:
        yield server.grpc_address


@pytest.fixture
def echo(echo_address, connect):
    client = connect(echo_address)
    return lambda dtype, value: client.run(dtype, {"x": value})["y"]


@pytest.fixture
def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_outputs_are_a_mapping_with_metadata(client):
    out = client.run("m", {"x": [1, 2]})
    assert {name: y.tolist() for name, y in out.items()} == {"y": [2, 4], "z": [-2, -4]}
    assert (out.version, out.metadata.batch_size) == (1, 2)
    assert pickle.loads(pickle.dumps(out)).metadata == out.metadata
    assert list(client.run("m", {"x": [1]}, ["z", "y"], version=1)) == ["z", "y"]
    assert list(client.run("m", {"x": [1]}, "z", version="1", timeout=math.inf)) == ["z"]


def test_every_dtype_and_shape(echo):
    for dtype in DTYPES:
        for array in (awkward(dtype, shape) for shape in SHAPES):
            assert_identical(echo(dtype, array), array)


def test_what_loses_no_meaning_is_cast(echo):
    for dtype, value, expected in [
        ("float32", [[1, 2.5]], [[1, 2.5]]),
        ("float32", np.array([0.1]), [np.float32(0.1)]),
        ("float32", 3, 3),
        ("float16", np.float32([0.5]), [0.5]),
        ("bfloat16", [0.5], [0.5]),
        ("int32", np.array([7], np.int64), [7]),
        ("int64", np.array([7.0]), [7]),
        ("uint64", [2**64 - 1], [2**64 - 1]),
        ("bool", [0, 1], [False, True]),
        ("float32", np.array([1.5], ">f4"), [1.5]),
        ("string", ["ends in NUL\0"], ["ends in NUL\0"]),
        ("string", np.array(["fixed"]), ["fixed"]),
        ("bytes", ["é", b"\xff\0"], [b"\xc3\xa9", b"\xff\0"]),
    ]:
        y = echo(dtype, value)
        assert (y.tolist(), y.dtype) == (expected, awkward(dtype).dtype)


def test_what_would_lose_meaning_is_refused_by_name(echo):
    for dtype, value, words in [
        ("int64", [1.5], "holds 1.5, which does not fit int64"),
        ("uint8", [-1], "holds -1, which does not fit uint8"),
        ("int32", np.array([2**40]), "does not fit int32"),
        ("float32", np.array([1e300]), "does not fit float32"),
        ("float32", np.array([1], np.uint8), "has dtype uint8, expected float32"),
        ("float32", ["1"], "holds text"),
        ("float32", None, "holds NoneType"),
        ("float32", [[1], [1, 2]], "is ragged"),
        ("string", [1], "holds int"),
        ("string", [b"\xff"], "not valid UTF-8"),
        ("string", ["\ud800"], "not valid UTF-8"),
    ]:
        with pytest.raises(InvalidArgument, match=f"'x'.*{words}"):
            echo(dtype, value)


def test_a_reply_past_4_mib(echo):
    large = np.arange(2**21, dtype=np.float32)
    assert_identical(echo("float32", large), large)


def test_errors_have_a_class_a_code_and_a_cause(tmp_path, connect):
    one, large = {"x": [1]}, {"x": np.ones(9000, np.float32)}
    with scripted_server(tmp_path, max_request_bytes=10_000) as scripted:
        client = connect(scripted.address)
        for arguments, kind, code, words in [
            (("other", one), NotFound, "NOT_FOUND", "unknown model 'other'"),
            (("m", one, None, (), None, "canary"), NotFound, "NOT_FOUND", "no label 'canary'"),
            (("m", {"w": [1]}), InvalidArgument, "INVALID_ARGUMENT", "unknown input 'w'"),
            (("m", {"w": [[], [1]]}), InvalidArgument, "INVALID_ARGUMENT", "'w' is not a usable"),
            (("m", {0: [1]}), InvalidArgument, "INVALID_ARGUMENT", "has the key 0"),
            (("m", np.ones(1)), InvalidArgument, "INVALID_ARGUMENT", "expected a dict"),
            (("m", {"x": [BLAME]}), InvalidArgument, "INVALID_ARGUMENT", "x is no good"),
            (("m", {"x": [RAISE]}), InternalError, "INTERNAL", "out of order"),
            (("m", large), ResourceExhausted, "RESOURCE_EXHAUSTED", "10000"),
            (("m", one, None, ["init"]), CarpoolError, "PERMISSION_DENIED", "target"),
            (("m", {"x": [LOSE_A_ROW]}), CarpoolError, "FAILED_PRECONDITION", "'y'"),
        ]:
            with pytest.raises(CarpoolError, match=f"^{code}: .*{words}") as raised:
                client.run(*arguments)
            error = pickle.loads(pickle.dumps(raised.value))
            assert (type(error), error.code) == (kind, StatusCode[code])
        assert scripted.script.seen.count(BLAME) == 1


def test_a_call_that_a_stopping_server_cancels_is_unavailable(scripted, client):
    scripted.server.gateway.submit = mock.Mock(side_effect=SessionError(Code.CANCELLED, ""))
    with pytest.raises(Unavailable, match="the server is stopping"):
        client.run("m", {"x": [1]})


def test_a_timeout(client):
    with pytest.raises(DeadlineExceeded):
        client.run("m", {"x": [HOLD]}, timeout=0.1)


def test_a_server_that_comes_late_and_comes_back_with_other_dtypes(tmp_path, connect, free_port):
    client = connect(f"127.0.0.1:{free_port}", retries=1)
    with pytest.raises(Unavailable):
        client.run("m", {"x": [1]})
    with pytest.raises(DeadlineExceeded, match=r"not ready after 0\.1 s"):
        client.wait_until_ready(timeout=0.1)
    for dtype in ("int32", "float32"):
        with serving(models.identity(tmp_path / dtype / "m.onnx", dtype, (None,)), port=free_port):
            client.wait_until_ready()
            assert client.run("m", {"x": [1]})["y"].dtype == dtype


@pytest.mark.parametrize("model", [None, "m"])
def test_waiting_for_a_model_to_load(tmp_path, connect, model):
    with scripted_server(tmp_path, loaded=False) as scripted, ThreadPoolExecutor() as threads:
        client = connect(scripted.address)
        eventually(lambda: client.list_models().get("m") and client.list_models()["m"].versions)
        assert client.list_models()["m"].versions[1].state == "loading"
        waiting = threads.submit(client.wait_until_ready, model)
        with pytest.raises(DeadlineExceeded, match="is loading"):
            client.wait_until_ready(model, timeout=0.3)
        assert not waiting.done()
        scripted.script.may_load.set()
        waiting.result()
        assert client.list_models()["m"].versions[1].state == "ready"


def test_describing_a_model(client):
    info = client.describe("m", timeout=math.inf)
    signature = info.signatures[info.default_signature]
    assert (info.name, info.version, info.backend) == ("m", 1, "python")
    assert signature.inputs["x"] == signature.outputs["y"] == TensorSpec("float32", (None,))
    assert (signature.inputs["load"].optional, signature.batching_mode) == (True, "batch")


def test_threads_share_a_client_and_a_batch(tmp_path, connect):
    with (
        scripted_server(tmp_path, batching={"batch_timeout_ms": 0}) as scripted,
        ThreadPoolExecutor(32) as threads,
    ):
        client = connect(scripted.address)
        scripted.hold()
        outs = threads.map(lambda n: client.run("m", {"x": [n]}), range(32))
        scripted.wait_until_queued(32)
        scripted.script.release()
        got = [(out["y"].item(), out.metadata.batch_size) for out in outs]
    assert got == [(2 * n, 32) for n in range(32)]


def test_cancelling_a_task_cancels_its_request(scripted):
    async def main():
        async with AsyncClient(scripted.address) as client:
            task = asyncio.create_task(client.run("m", {"x": [1]}))
            await asyncio.to_thread(scripted.wait_until_queued, 1)
            task.cancel()
            await asyncio.to_thread(scripted.wait_until_queued, 0)

    scripted.hold()
    asyncio.run(main())
    eventually(lambda: scripted.metric("dropped_total", reason="cancelled") == 1)


def test_importing_the_client_loads_no_server_code():
    program = "import sys, carpool_client; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    packages = {name.partition(".")[0] for name in modules}
    assert "carpool_protos" in packages
    assert not packages & {"carpool_server", "aiohttp", "onnxruntime", "pydantic", "typer"}
