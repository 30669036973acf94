"""Sequences, through real servers and clients."""

import asyncio
import queue

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
from tritonclient.utils import InferenceServerException

from carpool_client import AsyncClient, CarpoolError, Client, InvalidArgument, Unavailable
from carpool_server.observability.example_call import example_for_the_page
from support.lasting import OWN_STATE, STATE, SUMMING, python_model, summing_onnx, x
from support.scripted import eventually
from support.servers import metric, serving

TRITON_CONFIG = """
backend: "onnxruntime"
max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: 1 }
output { name: "y" data_type: TYPE_FP32 dims: 1 }
sequence_batching {
  max_sequence_idle_microseconds: 60000000
  %s
  control_input { name: "START" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1] } }
  state {
    input_name: "h" output_name: "h_next" data_type: TYPE_FP32 dims: 1
    initial_state { data_type: TYPE_FP32 dims: 1 data_file: "first" name: "first" }
  }
}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, settings in {
        "sum": "",
        "brief": "[sequence]\nidle_timeout_s = 0.05\n",
        "few": "[sequence]\nmax_sequences = 2\n",
        "small": "[sequence]\nmax_state_bytes = 8\n",
    }.items():
        summing_onnx(root / name / "model.onnx")
        (root / name / "carpool.toml").write_text(settings + STATE)
    for name, strategy in {"oldest": "oldest { max_candidate_sequences: 4 }", "direct": ""}.items():
        summing_onnx(root / name / "1" / "model.onnx", start=True)
        (root / name / "config.pbtxt").write_text(TRITON_CONFIG % strategy)
        (root / name / "initial_state").mkdir()
        (root / name / "initial_state" / "first").write_bytes(np.float32(0.5).tobytes())
    merged = "[batching]\nmax_batch_size = 8\nbatch_timeout_ms = 20000\n"
    python_model(root / "eights", SUMMING, merged + STATE)
    python_model(root / "own", OWN_STATE, "execution.instances = 2")
    with serving(root) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.grpc_address) as client:
        yield client


def triton_step(client, model, value, sequence_id, **flags):
    api = triton_grpc if isinstance(client, triton_grpc.InferenceServerClient) else triton_http
    fed = api.InferInput("x", [1, 1], "FP32").set_data_from_numpy(x(value)["x"])
    return client.infer(model, [fed], sequence_id=sequence_id, **flags).as_numpy("y").item()


def test_each_sequence_has_its_own_state_which_callers_never_see(server, client):
    with client.sequence("sum") as one, client.sequence("sum") as other:
        answers = [call.run(x(value)) for call, value in [(one, 1), (other, 10), (one, 2)]]
        assert [dict(answer) for answer in answers] == [{"y": 1}, {"y": 10}, {"y": 3}]
        assert metric(server, "carpool_live_sequences", model="sum") == 2
        assert metric(server, "carpool_sequence_state_bytes", model="sum") == 8
    assert metric(server, "carpool_live_sequences", model="sum") == 0
    assert list(client.describe("sum").signatures["serving_default"].inputs) == ["x"]


def test_steps_share_a_batch_and_poison_fails_alone_and_leaves_no_trace(server):
    async def main():
        async with AsyncClient(server.grpc_address) as client:
            calls = [client.sequence("eights") for _ in range(8)]

            async def step(values):
                steps = (call.run(x(value)) for call, value in zip(calls, values, strict=True))
                return await asyncio.gather(*steps, return_exceptions=True)

            return [await step(each) for each in (range(8), [1] * 7 + [-777], [1] * 8)]

    first, second, third = asyncio.run(main())
    assert {answer.metadata.batch_size for answer in first} == {8}
    assert [type(answer) is InvalidArgument for answer in second] == [False] * 7 + [True]
    assert [answer["y"].item() for answer in third] == [2, 3, 4, 5, 6, 7, 8, 8]


def test_what_is_no_step_of_a_live_sequence_is_refused(server, client):
    with pytest.raises(InvalidArgument, match=r"client\.sequence"):
        client.run("sum", x(1))
    with client.sequence("sum") as call, pytest.raises(InvalidArgument, match="batch-size 1"):
        call.run({"x": np.ones((2, 1), np.float32)})
    with client.sequence("brief") as call:
        call.run(x(1))
        eventually(lambda: server.registry.resolve("brief").live_sequences() == 0)
        for _ in range(2):
            with pytest.raises(InvalidArgument, match="expired"):
                call.run(x(1))


@pytest.mark.parametrize(("model", "limit"), [("few", "max_sequences"), ("small", "max_state")])
def test_sequences_are_bounded(client, model, limit):
    with client.sequence(model) as one, client.sequence(model) as two:
        one.run(x(1)), two.run(x(1))
        with client.sequence(model) as three:
            with pytest.raises(Unavailable, match=limit):
                three.run(x(1))
            assert one.run(x(1), end=True)["y"] == 2
            assert three.run(x(5))["y"] == 5


@pytest.mark.parametrize("sequence_id", [2**63 - 1, "text"])
@pytest.mark.parametrize("model", ["oldest", "direct"])
@pytest.mark.parametrize("way", ["grpc", "http"])
def test_tritons_parameters_controls_and_initial_state(server, way, model, sequence_id):
    api = {"grpc": triton_grpc, "http": triton_http}[way]
    with api.InferenceServerClient(getattr(server, f"{way}_address")) as client:
        assert triton_step(client, model, 1, sequence_id, sequence_start=True) == 101.5
        # Often enough that a transport would have learned the request.
        assert [triton_step(client, model, 1, sequence_id) for _ in range(20)][-1] == 121.5
        assert triton_step(client, model, 2, sequence_id, sequence_start=True) == 102.5
        assert triton_step(client, model, 1, sequence_id, sequence_end=True) == 103.5
        for gone, words in ((sequence_id, "has ended"), (12345, "never started")):
            with pytest.raises(InferenceServerException, match=f"{words}.*START flag"):
                triton_step(client, model, 1, gone)


def test_steps_that_are_sent_without_waiting_run_in_order(server):
    results = queue.Queue()
    with triton_grpc.InferenceServerClient(server.grpc_address) as client:
        client.start_stream(lambda result, error: results.put(error or result.as_numpy("y").item()))
        for n in range(1, 201):
            fed = triton_grpc.InferInput("x", [1, 1], "FP32").set_data_from_numpy(x(n)["x"])
            flags = {"sequence_start": n == 1, "sequence_end": n == 200}
            client.async_stream_infer("sum", [fed], sequence_id=7, **flags)
        assert [results.get(timeout=30) for _ in range(200)] == np.arange(1, 201).cumsum().tolist()


def test_a_model_with_its_own_state_keeps_its_instance_and_a_lost_one_is_told(client):
    with client.sequence("own") as one, client.sequence("own") as other:
        pids = [call.run(x(1))["pid"].item() for call in (one, other, one, other)]
        assert pids[:2] == pids[2:]
        assert pids[0] != pids[1]
        with client.sequence("own") as neighbour:
            assert neighbour.run(x(1))["pid"] == pids[0]
            with pytest.raises(CarpoolError, match="exited with code 3"):
                one.run(x(-9))
            for call in (one, neighbour):
                with pytest.raises(InvalidArgument, match="lost its worker"):
                    call.run(x(1))
        assert other.run(x(1))["y"] == 3
    with client.sequence("own") as one, client.sequence("own") as other:
        assert [call.run(x(1))["kept"].item() for call in (one, other)] == [1, 1]


def test_a_sequence_keeps_its_version_and_a_broken_one_gets_none(tmp_path):
    folder = python_model(tmp_path / "m", SUMMING, "execution.stateful = true\n" + STATE)
    with serving(tmp_path, poll_interval_s=0.05) as server, Client(server.grpc_address) as client:

        def first_step():
            with client.sequence("m") as call:
                return call.run(x(1))

        with client.sequence("m") as old:
            assert old.run(x(1)).version == 1
            python_model(folder, SUMMING.replace("broken=False", "broken=True"), version=2)
            eventually(lambda: server.registry.entry("m").tryouts)
            assert [first_step().version for _ in range(6)] == [1] * 6
            python_model(folder, SUMMING.replace("scale=1", "scale=10"), version=3)
            eventually(lambda: first_step()["y"] == 10)
            eventually(lambda: 1 not in server.registry.entry("m").versions)
            answer = old.run(x(1))
            assert (answer.version, answer["y"]) == (1, 2)
        eventually(lambda: server.registry.entry("m").statuses[1].state.name == "UNLOADED")


def test_a_sequence_belongs_to_the_token_that_started_it(tmp_path):
    summing_onnx(tmp_path / "models" / "m" / "model.onnx")
    (tmp_path / "models" / "m" / "carpool.toml").write_text(STATE)
    mine, theirs = "a" * 32, "b" * 32
    (tmp_path / "tokens").write_text(f"{mine}\n{theirs}\n")
    with (
        serving(tmp_path / "models", auth={"tokens_file": tmp_path / "tokens"}) as server,
        Client(server.grpc_address, token=mine) as client,
        client.sequence("m") as call,
        triton_grpc.InferenceServerClient(server.grpc_address) as over_grpc,
        triton_http.InferenceServerClient(server.http_address) as over_http,
    ):
        call.run(x(1))
        for other, status in ((over_grpc, grpc.StatusCode.PERMISSION_DENIED), (over_http, 403)):
            for start in (False, True):
                headers = {"authorization": f"Bearer {theirs}"}
                with pytest.raises(InferenceServerException) as refusal:
                    triton_step(other, "m", 1, call.id, sequence_start=start, headers=headers)
                assert refusal.value.status() == str(status)
        headers = {"authorization": f"bearer {mine}"}
        assert triton_step(over_http, "m", 1, call.id, headers=headers) == 2


def test_a_sequence_stays_on_one_replica(server, tmp_path):
    summing_onnx(tmp_path / "sum" / "model.onnx")
    (tmp_path / "sum" / "carpool.toml").write_text(STATE)
    with (
        serving(tmp_path, lane=False) as second,
        Client([server.grpc_address, second.grpc_address]) as client,
        client.sequence("sum") as one,
        client.sequence("sum") as other,
    ):
        for n in range(1, 6):
            assert [call.run(x(1))["y"].item() for call in (one, other)] == [n, n]


def test_a_model_that_loads_on_demand_stays_while_a_sequence_is_live(tmp_path):
    summing_onnx(tmp_path / "m" / "model.onnx")
    (tmp_path / "m" / "carpool.toml").write_text('versions.load = "on_demand"\n' + STATE)
    with serving(tmp_path) as server, Client(server.grpc_address) as client:
        with client.sequence("m") as call:
            assert [call.run(x(1))["y"].item() for _ in range(2)] == [1, 2]
            assert server.registry.resolve("m").is_busy
        eventually(lambda: not server.registry.resolve("m").is_busy)


TELLING = """
    from carpool_server import TensorSpec

    class Model:
        inputs = {"x": TensorSpec("float32", (1, 1))}
        outputs = {"y": TensorSpec("float32", (1, 1))}
        told = {}

        def run(self, x, sequence_id):
            self.told.setdefault(sequence_id, 0)
            for _ in range(int(x.item())):
                self.told[sequence_id] += 1
                yield {"y": [[self.told[sequence_id]]]}

        def end_sequence(self, sequence_id):
            del self.told[sequence_id]
"""


def test_a_step_that_streams_ends_before_the_next_starts(tmp_path):
    python_model(tmp_path / "m", TELLING)

    def told(replies):
        return [reply["y"].item() for reply in replies]

    async def main():
        async with AsyncClient(server.grpc_address) as client, client.sequence("m") as call:
            return [told([reply async for reply in call.stream(x(2))]) for _ in range(2)]

    with serving(tmp_path) as server, Client(server.grpc_address) as client:
        with client.sequence("m") as call:
            assert [told(call.stream(x(n))) for n in (0, 2, 1)] == [[], [1, 2], [3]]
            assert told(call.stream(x(3), end=True)) == [4, 5, 6]
        with client.sequence("m") as call:
            next(unfinished := call.stream(x(10**9)))
        eventually(lambda: not server.registry.resolve("m").is_busy)
        unfinished.close()
        assert asyncio.run(main()) == [[1, 2], [3, 4]]
        results = queue.Queue()
        with triton_grpc.InferenceServerClient(server.grpc_address) as triton:
            triton.start_stream(
                lambda result, error: results.put(error or result.get_response().id)
            )
            fed = triton_grpc.InferInput("x", [1, 1], "FP32").set_data_from_numpy(x(5)["x"])
            for name in "abc":
                flags = {"sequence_start": name == "a", "sequence_end": name == "c"}
                triton.async_stream_infer("m", [fed], request_id=name, sequence_id=1, **flags)
            assert [results.get(timeout=30) for _ in range(15)] == sorted("abc" * 5)
        shown = example_for_the_page(server.registry.resolve("m"), True)["python"]
        printed = []
        names = {"Client": Client, "print": lambda *replies: printed.extend(replies)}
        exec(shown.replace("{address}", repr(server.grpc_address)), names)
        assert told(printed) == [1]


def test_a_pipelines_node_has_sequences_that_belong_to_the_callers_token(tmp_path):
    summing_onnx(tmp_path / "models" / "m" / "model.onnx")
    (tmp_path / "models" / "m" / "carpool.toml").write_text(
        "versions.idle_unload_s = 0.2\n" + STATE
    )
    (tmp_path / "models" / "line").mkdir()
    (tmp_path / "models" / "line" / "carpool.toml").write_text(
        '[graph]\narguments.x = {}\nnodes.m.inputs.x = "x"\nresults.y.source = "m.y"'
    )
    mine, theirs = "a" * 32, "b" * 32
    (tmp_path / "tokens").write_text(f"{mine}\n{theirs}\n")
    with (
        serving(tmp_path / "models", auth={"tokens_file": tmp_path / "tokens"}) as server,
        Client(server.grpc_address, token=mine) as client,
        triton_http.InferenceServerClient(server.http_address) as other,
    ):
        client.wait_until_ready("line")
        eventually(lambda: server.registry.entry("m").statuses_now()[1].state.name == "SLEEPING")
        with pytest.raises(InvalidArgument, match="correlation ID"):
            client.run("line", x(1))
        call = client.sequence("line")
        assert [call.run(x(1))["y"].item() for _ in range(3)] == [1, 2, 3]
        with pytest.raises(InferenceServerException, match="another token"):
            triton_step(other, "line", 1, call.id, headers={"authorization": f"Bearer {theirs}"})
        assert call.run(x(1), end=True)["y"] == 4
        assert server.registry.resolve("m").live_sequences() == 0


def test_sequences_are_dealt_by_the_traffic_split_and_keep_their_version(tmp_path):
    split = "[versions]\nlabels = { a = 1, b = 2 }\ntraffic = { a = 50, b = 50 }\n"
    python_model(tmp_path / "m", SUMMING, split + STATE)
    python_model(tmp_path / "m", SUMMING.replace("scale=1", "scale=10"), version=2)
    with serving(tmp_path) as server, Client(server.grpc_address) as client:
        calls = [client.sequence("m") for _ in range(40)]
        answers = {tuple(call.run(x(1))["y"].item() for _ in range(3)) for call in calls}
        assert answers == {(1, 2, 3), (10, 20, 30)}
        with client.sequence("m", version="b") as call:
            assert [call.run(x(1))["y"].item() for _ in range(2)] == [10, 20]


def test_a_model_sleeps_only_once_its_sequences_have_ended(tmp_path):
    for name in ("m", "clock"):
        summing_onnx(tmp_path / name / "model.onnx")
        (tmp_path / name / "carpool.toml").write_text("versions.idle_unload_s = 0.2\n" + STATE)
    with serving(tmp_path, poll_interval_s=0.05) as server, Client(server.grpc_address) as client:

        def is_asleep(name):
            return server.registry.entry(name).statuses_now()[1].state.name == "SLEEPING"

        for _ in range(2):
            with client.sequence("m") as call:
                call.run(x(1))
                client.sequence("clock").run(x(1), end=True)
                eventually(lambda: is_asleep("clock"))
                assert call.run(x(1))["y"] == 2
            eventually(lambda: is_asleep("m"))
