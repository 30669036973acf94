"""Models for Triton's Python backend. Where the benchmarks' Triton is installed, it is held to the
same answers and status codes.
"""

import contextlib
import json
import os
import queue
import shutil
import socket
import subprocess
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from benchmarks.harness import machine
from benchmarks.peers.servers import free_ports, triton_command
from carpool_client import CarpoolError, Client
from support import models
from support.lasting import events, post
from support.scripted import eventually
from support.servers import ServerProcess, http_get, metric, serving

TRITON = machine.ROOT / "build" / "peers" / "triton"
PRELUDE = """
import os, sys
sys.path[:0] = filter(None, [os.environ.get("BENCH_PACKAGES")])  # Triton needs its own numpy.
import asyncio, json, threading, time
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import triton_python_backend_utils as pb

def given(request, name="x"):
    return pb.get_input_tensor_by_name(request, name).as_numpy()

def response(**outputs):
    return pb.InferenceResponse([pb.Tensor(name, array) for name, array in outputs.items()])

class TritonPythonModel:
"""
XY = """
input { name: "x" data_type: TYPE_INT32 dims: 1 }
output { name: "y" data_type: TYPE_INT32 dims: 1 }
"""
DECOUPLED = " model_transaction_policy { decoupled: true }"
CODES = ["UNKNOWN", "INTERNAL", "NOT_FOUND", "INVALID_ARG", "UNAVAILABLE", "UNSUPPORTED"]
CODES += ["ALREADY_EXISTS", "CANCELLED"]
MODELS = {
    "double": (
        XY
        + """max_batch_size: 4 dynamic_batching {}
        output { name: "told" data_type: TYPE_STRING dims: 1 }
        parameters { key: "factor" value { string_value: "2" } }""",
        f"""
        def initialize(self, args):
            self.args, self.config = args, json.loads(args["model_config"])
            pb.Logger.log_info("ready to double")

        def execute(self, requests):
            return [self.one(request) for request in requests]

        def one(self, request):
            x = given(request)
            if x[0, 0] == -100:
                raise ValueError("the whole batch")
            if x[0, 0] < 0:
                code = getattr(pb.TritonError, {CODES}[-x[0, 0] - 1])
                return pb.InferenceResponse(error=pb.TritonError("only this one", code))
            declared = pb.get_output_config_by_name(self.config, "y")
            y = x * int(self.config["parameters"]["factor"]["string_value"])
            told = [
                request.request_id(), json.loads(request.parameters()), declared["dims"],
                self.args["model_name"], self.args["model_version"],
                os.path.basename(self.args["model_repository"]), self.config["max_batch_size"],
            ]
            return response(
                y=y.astype(pb.triton_string_to_numpy(declared["data_type"])),
                told=np.array([[json.dumps(told)]] * len(x), object),
            )
        """,
    ),
    "completed": (
        None,
        """
        @staticmethod
        def auto_complete_config(config):
            config.add_input({"name": "x", "data_type": "TYPE_STRING", "dims": [-1]})
            config.add_output({"name": "y", "data_type": "TYPE_STRING", "dims": [-1]})
            config.set_max_batch_size(0)
            return config

        def execute(self, requests):
            return [response(y=np.array([b[::-1] for b in given(r)], object)) for r in requests]
        """,
    ),
    "calling": (
        XY,
        """
        async def execute(self, requests):
            x = given(requests[0])
            ask = lambda model, x: pb.InferenceRequest(
                model_name=model, inputs=[pb.Tensor("x", x)], requested_output_names=["y"]
            )
            first = ask("double", x[None]).exec()
            if first.has_error():
                return [pb.InferenceResponse(error=first.error())]
            answers = await asyncio.gather(*(ask("double", x[None]).async_exec() for _ in "ab"))
            answers += [first, *ask("counting", x).exec(decoupled=True)]
            ys = [pb.get_output_tensor_by_name(a, "y") for a in answers if a.output_tensors()]
            return [response(y=np.int32([sum(y.as_numpy().sum() for y in ys)]))]
        """,
    ),
    "counting": (
        XY + DECOUPLED,
        """
        def execute(self, requests):
            for request in requests:
                work = request.get_response_sender(), given(request)[0]
                if work[1] == -8:  # Its error is swallowed, and this thread lets go last.
                    ThreadPoolExecutor().submit(self.count, *work).exception()
                elif work[1] % 2:
                    self.count(*work)
                else:
                    threading.Thread(target=self.count, args=work, daemon=True).start()

        def count(self, sender, n):
            final = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            for i in range(abs(n)):
                if sender.is_cancelled():
                    pb.Logger.log_warn("stopped counting")
                    break
                sender.send(response(y=np.int32([i])), final * (n == 1))
            assert n not in (-6, -8)
            if n == -4:
                os._exit(3)
            if n < 0:
                sender.send(pb.InferenceResponse(error=pb.TritonError("too low")), final)
            elif n != 1:
                sender.send(flags=final)
        """,
    ),
    "slots": (
        XY
        + """max_batch_size: 2 sequence_batching {
          max_sequence_idle_microseconds: 60000000 direct {}
          control_input { name: "START" control { int32_false_true: [0, 1] } }
          control_input {
            name: "READY" control { kind: CONTROL_SEQUENCE_READY fp32_false_true: [0, 1] }
          }
          control_input {
            name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 }
          }
        }""",
        """
        sums = [0, 0]

        def execute(self, requests):
            for slot, request in enumerate(requests):
                if given(request, "READY").item():
                    assert given(request, "ID").item() == request.correlation_id()
                    assert given(request, "START").tolist() == [[request.flags() & 1]]
                    kept = 0 if request.flags() & 1 else self.sums[slot]
                    self.sums[slot] = kept + given(request).item()
            return [response(y=np.int32([[total]])) for total in self.sums[: len(requests)]]
        """,
    ),
    "scripted": (
        XY + DECOUPLED,
        """
        def execute(self, requests):
            sender = requests[0].get_response_sender()
            error = pb.InferenceResponse(error=pb.TritonError("no", pb.TritonError.INVALID_ARG))
            for place, word in enumerate(json.loads(requests[0].parameters())["script"].split()):
                assert word != "raise"
                answers = {"y": response(y=np.int32([place])), "error": error, "": None}
                sender.send(answers[word.rstrip(".")], int(word.endswith(".")))
        """,
    ),
    "generating": (
        """max_batch_size: 4
        input { name: "text" data_type: TYPE_STRING dims: -1 }
        input { name: "square" data_type: TYPE_FP32 dims: [2, 2] optional: true }
        output { name: "same" data_type: TYPE_STRING dims: -1 }
        output { name: "told" data_type: TYPE_STRING dims: 1 }""",
        """
        def execute(self, requests):
            [request] = requests
            shapes = {x.name(): x.as_numpy().shape for x in request.inputs()}
            told = json.dumps(shapes | json.loads(request.parameters()))
            return [response(same=given(request, "text"), told=np.array([[told]], object))]
        """,
    ),
    "oldest": (
        XY
        + """max_batch_size: 2 sequence_batching {
          max_sequence_idle_microseconds: 60000000 oldest { max_candidate_sequences: 4 }
          control_input {
            name: "END" control { kind: CONTROL_SEQUENCE_END bool_false_true: [false, true] }
          }
        }""",
        """
        sums = {}

        def execute(self, requests):
            return [self.one(request, request.correlation_id()) for request in requests]

        def one(self, request, key):
            self.sums[key] = given(request) + (0 if request.flags() & 1 else self.sums[key])
            return response(y=self.sums[key] * (-1 if given(request, "END").item() else 1))
        """,
    ),
    "implicit": (
        XY
        + """max_batch_size: 2 sequence_batching {
          state {
            input_name: "h" output_name: "h_next" data_type: TYPE_INT32 dims: 2
            initial_state { data_type: TYPE_INT32 dims: 2 data_file: "first" name: "first" }
          }
        }""",
        """
        def execute(self, requests):
            states = [given(request, "h") for request in requests]
            return [response(y=h.sum(1, np.int32)[None], h_next=2 * h) for h in states]
        """,
    ),
    "thrice": (
        XY
        + """max_batch_size: 4 model_transaction_policy { decoupled: true }
        sequence_batching {
          max_sequence_idle_microseconds: 60000000 oldest { max_candidate_sequences: 4 }
        }""",
        """
        def execute(self, requests):
            for request in requests:
                for i in range(3):
                    y = 3 * given(request) + i
                    request.get_response_sender().send(response(y=y), int(i == 2))
        """,
    ),
    "forwarding": (
        XY,
        """
        def execute(self, requests):
            [request] = requests
            answer = pb.InferenceRequest(
                model_name="oldest", inputs=[pb.Tensor("x", given(request)[None])],
                requested_output_names=["y"], correlation_id=request.correlation_id(),
                flags=request.flags(),
            ).exec()
            if answer.has_error():
                return [pb.InferenceResponse(error=answer.error())]
            return [response(y=answer.output_tensors()[0].as_numpy()[0].copy())]
        """,
    ),
    "measured": (
        XY,
        """
        def initialize(self, args):
            kinds = pb.MetricFamily
            self.families = [
                kinds(name=name, description="Of\\nours", kind=kind)
                for name, kind in zip(
                    ("seen", "last", "sizes"), (kinds.COUNTER, kinds.GAUGE, kinds.HISTOGRAM)
                )
            ]
            self.seen = self.families[0].Metric(labels={"model": 'a "b"'})
            self.last = self.families[1].Metric()
            self.sizes = self.families[2].Metric(labels={"v": "1"}, buckets=[1, 5])

        def execute(self, requests):
            x = given(requests[0]).item()
            self.seen.increment(x), self.last.set(x), self.sizes.observe(x)
            return [response(y=np.int32([self.seen.value() * 10 + self.last.value()]))]
        """,
    ),
}
ENSEMBLES = {"twice": "double", "summed_and_doubled": "oldest"}
ENSEMBLE = """
platform: "ensemble" max_batch_size: 2
ensemble_scheduling {
  step { model_name: "%s" model_version: -1
    input_map { key: "x" value: "x" } output_map { key: "y" value: "between" } }
  step { model_name: "double" model_version: -1
    input_map { key: "x" value: "between" } output_map { key: "y" value: "y" }
    output_map { key: "told" value: "told" } }
}
output { name: "told" data_type: TYPE_STRING dims: 1 }
"""


def write_model(root, name, config, body):
    (root / name / "1").mkdir(parents=True)
    source = PRELUDE + textwrap.indent(textwrap.dedent(body), "    ")
    (root / name / "1" / "model.py").write_text(source)
    if config:
        cpu = "instance_group { kind: KIND_CPU }"
        (root / name / "config.pbtxt").write_text(f'backend: "python"\n{cpu}\n{config}')


def write_ensemble(root, name, first):
    (root / name / "1").mkdir(parents=True)
    (root / name / "config.pbtxt").write_text(ENSEMBLE % first + XY)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, (config, body) in MODELS.items():
        write_model(root, name, config, body)
    (root / "implicit" / "initial_state").mkdir()
    (root / "implicit" / "initial_state" / "first").write_bytes(np.int32([3, 4]).tobytes())
    for name, first in ENSEMBLES.items():
        write_ensemble(root, name, first)
    return root


@pytest.fixture(scope="module")
def carpool(repository):
    with serving(repository, pools={"default": {"threads": 1}}) as server:
        for name in (*MODELS, *ENSEMBLES):
            server.registry.resolve(name)
        yield server


@pytest.fixture(scope="module", params=["carpool", "triton"])
def server(request, repository):
    if request.param == "carpool":
        yield request.getfixturevalue("carpool")
        return
    if not (TRITON / "installed.txt").exists():
        pytest.skip("Triton is installed by `python -m benchmarks.peers`")
    command, variables, port = triton_command(TRITON, repository)
    [http_port] = free_ports(1)
    command.remove("--allow-http=false")
    command += ["--http-address=127.0.0.1", f"--http-port={http_port}"]
    environment = os.environ | variables | {"PYTHONDONTWRITEBYTECODE": "1"}
    with subprocess.Popen(command, env=environment, stdout=-1, stderr=-2, text=True) as process:
        try:
            log = ""
            while "Started HTTPService" not in log:
                log += (line := process.stdout.readline())
                assert line, log
            eventually(lambda: is_listening(http_port))
            yield ServerProcess(process, log, f"127.0.0.1:{port}", f"127.0.0.1:{http_port}")
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=10)
            process.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.grpc_address) as client:
        yield client


def fed(x):
    x = x if isinstance(x, np.ndarray) else np.int32(x)
    return [triton.InferInput("x", x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)]


def ask(client, model, x, **options):
    """The output, or the name of the status."""
    try:
        return client.infer(model, fed(x), client_timeout=30, **options).as_numpy("y").tolist()
    except InferenceServerException as error:
        return error.status().removeprefix("StatusCode.")


def test_a_model_is_told_of_its_config_and_its_request(client):
    result = client.infer("double", fed([[1], [2]]), request_id="r", parameters={"a": 1, "b": "c"})
    assert result.as_numpy("y").tolist() == [[2], [4]]
    told = json.loads(result.as_numpy("told")[0, 0])
    assert told == ["r", {"a": 1, "b": "c"}, [1], "double", "1", "double", 4]
    only = client.infer("double", fed([[1]]), outputs=[triton.InferRequestedOutput("told")])
    assert only.as_numpy("y") is None


@pytest.mark.parametrize(
    ("model", "x", "expected"),
    [
        *(
            ("double", [[-n]], status)
            for n, status in enumerate(
                [*CODES[:3], "INVALID_ARGUMENT", "UNAVAILABLE", "UNIMPLEMENTED", *CODES[6:]], 1
            )
        ),
        ("double", [[-100]], "INTERNAL"),
        ("double", [[1]] * 5, "INVALID_ARGUMENT"),
        ("double", [[1, 2]], "INVALID_ARGUMENT"),
        ("double", np.float32([[1]]), "INVALID_ARGUMENT"),
        ("completed", np.array([b"ab", b"\0\xff"], object), [b"ba", b"\xff\0"]),
        ("calling", [4], [3 * 8 + 6]),
        ("calling", [-4], "INTERNAL"),
        ("twice", [[3], [4]], [[12], [16]]),
        ("twice", [[-3]], "NOT_FOUND"),
        ("counting", [1], "UNIMPLEMENTED"),
        ("slots", [[1]], "INVALID_ARGUMENT"),
    ],
)
def test_answers_and_statuses(client, model, x, expected):
    assert ask(client, model, x) == expected


def test_each_request_of_a_batch_has_its_own_answer_or_error(client):
    values = [n if n % 7 else -4 for n in range(300)]
    wanted = [triton.InferRequestedOutput("y")]
    with ThreadPoolExecutor(16) as threads:
        answers = threads.map(lambda n: ask(client, "double", [[n]], outputs=wanted), values)
        assert list(answers) == [[[2 * n]] if n > 0 else "INVALID_ARGUMENT" for n in values]


def test_decoupled_responses_and_their_flags(client):
    results = queue.Queue()

    def replies(n, count, **options):
        client.async_stream_infer("counting", fed([n]), **options)
        return [results.get(timeout=30) for _ in range(count)]

    def on_result(result, error):
        if error:
            return results.put(error.message())
        is_final = result.get_response().parameters["triton_final_response"].bool_param
        y = result.as_numpy("y")
        return results.put((None if y is None else y.item(), is_final))

    client.start_stream(on_result)
    told = {"enable_empty_final_response": True}
    assert replies(2, 3, **told) == [(0, False), (1, False), (None, True)]
    assert replies(0, 1, **told) == [(None, True)]
    assert replies(3, 3) == [(0, False), (1, False), (2, False)]
    assert replies(1, 1) == [(0, True)]
    assert replies(-1, 2) == [(0, False), "too low"]
    client.stop_stream()
    assert results.empty()


def test_sequences_keep_their_slots_and_a_third_waits_for_one(client):
    def step(sequence_id, x, **flags):
        return ask(client, "slots", [[x]], sequence_id=sequence_id, **flags)

    assert [step(n, n, sequence_start=True) for n in (10, 20)] == [[[10]], [[20]]]
    with ThreadPoolExecutor(1) as thread:
        third = thread.submit(step, 30, 30, sequence_start=True)
        assert [step(20, 1), step(10, 1), step(20, 1)] == [[[21]], [[11]], [[22]]]
        assert not third.done()
        assert step(10, 1, sequence_end=True) == [[12]]
        assert third.result() == [[30]]
    assert step(10, 1) == step(99, 1) == "INVALID_ARGUMENT"
    assert ask(client, "slots", [[1], [1]], sequence_id=20) == "INVALID_ARGUMENT"
    assert [step(n, 1, sequence_end=True) for n in (20, 30)] == [[[23]], [[31]]]
    assert ask(client, "double", [[1]], sequence_id=5) == [[2]]


def rest(server, model, x, **parameters):
    """The output, or the status."""
    given = {"name": "x", "datatype": "INT32", "shape": np.shape(x), "data": np.ravel(x).tolist()}
    with post(server, f"{model}/infer", {"inputs": [given], "parameters": parameters}) as response:
        outputs = {output["name"]: output for output in json.load(response).get("outputs", ())}
    return outputs["y"]["data"] if outputs else response.status


def streamed(client, count, *requests, **options):
    """Each is a model, its x and the options of one request."""
    results = queue.Queue()

    def on_result(result, error):
        if error:
            return results.put(error.status() or "error")
        is_final = result.get_response().parameters["triton_final_response"].bool_param
        y = result.as_numpy("y")
        return results.put(f"{'' if y is None else y.item()}{'.' * is_final}")

    client.start_stream(on_result, **options)
    for model, x, asked in requests:
        client.async_stream_infer(model, fed(x), enable_empty_final_response=True, **asked)
    received = [results.get(timeout=30) for _ in range(count)]
    client.stop_stream()
    assert results.empty()
    return received


@pytest.mark.parametrize(
    ("model", "x", "expected"),
    [
        ("twice", [[3], [4]], [12, 16]),
        *(("double", [[-n]], s) for n, s in enumerate([400, 500, 404, 400, 503, 501, 400], 1)),
        ("double", [[-100]], 500),
        ("double", [[1]] * 5, 400),
        ("counting", [1], 501),
        ("slots", [[1]], 400),
    ],
)
def test_answers_and_statuses_over_rest(server, model, x, expected):
    assert rest(server, model, x) == expected


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("y error y .", ["0", "error", "2", "."]),
        ("error .", ["error", "."]),
        ("y y raise", ["0", "1", "error"]),
        ("y. raise", ["0."]),
    ],
)
def test_an_error_response_need_not_be_the_last_and_overtakes_none(client, script, expected):
    request = "scripted", [0], {"parameters": {"script": script}}
    for _ in range(10):
        assert streamed(client, len(expected), request) == expected


@pytest.mark.parametrize(
    "failing", [("scripted", [0], {"parameters": {"script": "error."}}), ("double", [[-4]], {})]
)
def test_a_header_makes_an_error_end_the_stream(carpool, failing):
    """Triton answers the same, but may crash a little later."""
    headers = {"triton_grpc_error": "true"}
    with triton.InferenceServerClient(carpool.grpc_address) as client:
        assert streamed(client, 1, failing, headers=headers) == ["StatusCode.INVALID_ARGUMENT"]


def test_generate_and_its_events(server):
    body = {"text": ["a", "é"], "heat": 1.5, "parameters": {"square": [1, 2, 3, 4], "on": True}}
    with post(server, "generating/generate", body) as response:
        reply = json.load(response)
    told = {"text": [1, 2], "square": [1, 2, 2], "heat": 1.5, "on": True}
    assert json.loads(reply.pop("told")) == told
    assert reply == {"model_name": "generating", "model_version": "1", "same": ["a", "é"]}
    for bad in ({}, {"text": "a", "list": [1]}, {"text": "a", "square": [1, 2, 3]}):
        with post(server, "generating/generate_stream", bad) as response:
            assert (response.status, list(json.load(response))) == (400, ["error"])
    for script, expected in {".": [], "y y.": [0, 1], "y error.": [0, "no"]}.items():
        with post(server, "scripted/generate_stream", {"x": 0, "script": script}) as response:
            assert response.status == 200
            assert [event.get("y", event.get("error")) for event in events(response)] == expected


@pytest.mark.parametrize("ids", [(7, 8), ("a", "b")])
@pytest.mark.parametrize(
    ("model", "times", "refused"),
    [("oldest", 1, 400), ("summed_and_doubled", 2, 400), ("forwarding", 1, 500)],
)
def test_sequences_directly_in_an_ensemble_and_through_a_call(server, model, times, refused, ids):
    def step(sequence_id, x, **flags):
        x = [x] if model == "forwarding" else [[x]]
        return rest(server, model, x, sequence_id=sequence_id, **flags)

    one, other = ids
    answers = [step(one, 1, sequence_start=True), step(other, 10, sequence_start=True)]
    answers += [step(one, 2), step(other, 20), step(other, 5, sequence_start=True), step(one, 3)]
    assert answers == [[times * total] for total in (1, 10, 3, 30, 5, 6)]
    assert [step(n, -x, sequence_end=True) for n, x in ((one, 7), (other, 6))] == [[times]] * 2
    assert step(one, 1) == step(0, 1) == refused


def test_an_ensemble_passes_the_id_and_parameters_to_its_steps(client):
    for value in (1, 2):
        result = client.infer("twice", fed([[1]]), request_id="r", parameters={"a": value})
        assert json.loads(result.as_numpy("told")[0, 0])[:2] == ["r", {"a": value}]


def test_the_replies_of_a_sequences_steps_keep_their_order(carpool):
    """Triton may send a step's last reply after the first of the next."""
    steps = [
        ("thrice", [[n]], {"sequence_id": 1, "sequence_start": n == 0, "sequence_end": n == 49})
        for n in range(50)
    ]
    with triton.InferenceServerClient(carpool.grpc_address) as client:
        assert streamed(client, 150, *steps) == [f"{n}{'.' * (n % 3 == 2)}" for n in range(150)]


def test_initial_and_implicit_state(server, client, carpool):
    assert client.get_model_config("implicit").config.HasField("sequence_batching")
    assert rest(server, "implicit", [[0]], sequence_id=1, sequence_start=True) == [7]
    if server is carpool:  # Triton's Python backend stores no state.
        assert [rest(server, "implicit", [[0]], sequence_id=1) for _ in "ab"] == [[14], [28]]


def test_a_models_own_metrics(server, client, carpool):
    assert [ask(client, "measured", [x]) for x in (1, 3)] == [[11], [43]]
    if server is carpool:
        assert ask(client, "measured", [-1]) == "INTERNAL"
        page = http_get(carpool, "/metrics")
        assert "# HELP seen Of\\nours\n# TYPE seen counter\n" in page
        assert '\nseen{model="a \\"b\\""} 4.0\n' in page
        assert [metric(carpool, "sizes_bucket", le=le) for le in ("1.0", "5.0")] == [1, 2]
        assert [metric(carpool, name) for name in ("last", "sizes_sum", "sizes_count")] == [3, 4, 2]


def test_instances_share_a_metric_which_ends_with_them(tmp_path):
    config, body = MODELS["measured"]
    write_model(tmp_path, "m", config + "instance_group { kind: KIND_CPU }", body)
    write_model(tmp_path, "clash", config, body.replace('"seen"', '"carpool_requests"'))
    with serving(tmp_path) as server:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda _: rest(server, "m", [1]), range(40)))
        assert metric(server, "sizes_count") == 40
        assert "cannot name a metric" in server.registry.entry("clash").statuses[1].error
    eventually(lambda: not server.registry.model_metrics.page())


def test_a_responses_parameters_reach_callers_and_models(tmp_path):
    body = """
        def execute(self, requests):
            for request in requests:
                told = json.loads(request.parameters())
                if inner := told.pop("ask", None):
                    call = pb.InferenceRequest(
                        model_name=inner, inputs=request.inputs(), parameters=told
                    )
                    told = json.loads(next(call.exec(decoupled=True)).parameters())
                answer = pb.InferenceResponse([pb.Tensor("y", given(request))], parameters=told)
                request.get_response_sender().send(answer, 1)
    """
    write_model(tmp_path, "once", XY + "max_batch_size: 4 dynamic_batching {}", body)
    write_model(tmp_path, "many", XY + "max_batch_size: 4" + DECOUPLED, body)
    told = {"a": -1, "b": "é", "c": True, "d": 0.5}
    given = {"name": "x", "datatype": "INT32", "shape": [1, 1], "data": [1]}
    with serving(tmp_path) as server, triton.InferenceServerClient(server.grpc_address) as client:
        for asked in [told, told | {"ask": "many"}] * 8:  # Often enough to have been learned.
            reply = client.infer("once", fed([[1]]), parameters=asked).get_response()
            assert {key: x.ListFields()[0][1] for key, x in reply.parameters.items()} == told
            with post(server, "once/infer", {"inputs": [given], "parameters": asked}) as response:
                assert json.load(response)["parameters"] == told
        with post(server, "many/generate_stream", {"x": 1, "ask": "once", **told}) as response:
            assert events(response) == [told | {"model_name": "many", "model_version": "1", "y": 1}]


def test_a_decoupled_step_refuses_its_ensemble(tmp_path):
    write_model(tmp_path, "thrice", *MODELS["thrice"])
    write_model(tmp_path, "double", *MODELS["double"])
    write_ensemble(tmp_path, "both", "thrice")
    with serving(tmp_path) as server:
        statuses = lambda: server.registry.entry("both").statuses.values()  # noqa: E731
        eventually(lambda: any("'thrice' streams its replies" in s.error for s in statuses()))


def test_a_decoupled_version_that_only_sends_errors_gets_no_traffic(tmp_path):
    body = """
        def execute(self, requests):
            threading.Timer(0.01, self.answer, [requests[0].get_response_sender()]).start()

        def answer(self, sender):
            version = int(os.path.basename(pb.get_model_dir()))
            broken = pb.InferenceResponse(error=pb.TritonError("broken"))
            sender.send(broken if version == 2 else response(y=np.int32([version])))
            sender.send(flags=1)
    """
    write_model(tmp_path, "m", XY + DECOUPLED, body)

    def add_version(number):
        shutil.copytree(tmp_path / "m" / "1", tmp_path / "m" / ".new").rename(
            tmp_path / "m" / str(number)
        )

    with serving(tmp_path, poll_interval_s=0.05) as server, Client(server.grpc_address) as client:

        def answers():
            return [reply["y"].item() for reply in client.stream("m", {"x": [0]})]

        assert answers() == [1]
        add_version(2)
        eventually(lambda: server.registry.entry("m").tryouts)
        assert [answers() for _ in range(7)] == [[1]] * 7
        add_version(3)
        eventually(lambda: answers() == [3] and 1 not in server.registry.entry("m").versions)


def test_a_reader_that_stalls_execute_is_failed_and_others_go_on(tmp_path):
    body = """
        def execute(self, requests):
            sender = requests[0].get_response_sender()
            for _ in range(given(requests[0]).item()):
                if not sender.is_cancelled():
                    sender.send(response(y=np.zeros(2**18, np.int32)))
            sender.send(flags=1)
    """
    write_model(tmp_path, "m", XY + DECOUPLED, body)
    with serving(tmp_path) as server, Client(server.grpc_address) as client:
        assert sum(1 for _ in client.stream("m", {"x": [100]})) == 100
        next(stalled := client.stream("m", {"x": [1000]}))
        assert len(list(client.stream("m", {"x": [2]}))) == 2
        with pytest.raises(CarpoolError, match="read too slowly"):
            sum(1 for _ in stalled)


def test_a_decoupled_model_is_held_back_cancelled_and_may_die(carpool, caplog):
    with Client(carpool.grpc_address) as client:
        endless = client.stream("counting", {"x": [2**30]})
        next(endless)
        assert len(list(client.stream("counting", {"x": [3]}))) == 3
        endless.close()
        eventually(lambda: "Model counting: stopped counting" in caplog.text)
        for n, words in ((-6, "dropped its"), (-8, "dropped its"), (-4, "worker process")):
            with pytest.raises(CarpoolError, match=words):
                list(client.stream("counting", {"x": [n]}))
        assert len(list(client.stream("counting", {"x": [2]}))) == 2
    assert metric(carpool, "carpool_live_streams") == 0


def test_calls_join_batches_a_cycle_is_refused_and_what_is_missing_is_named(tmp_path):
    body = """
        async def execute(self, requests):
            x = given(requests[0])
            if x[0] == 2:
                pb.load_model
            model, feed = ("half", np.float32([x])) if x[0] else ("m", x)
            calls = [pb.InferenceRequest(model_name=model, inputs=[pb.Tensor("x", feed)])] * 4
            answers = await asyncio.gather(*(call.async_exec() for call in calls))
            return [answers[0] if answers[0].has_error() else response(y=x)]

        def finalize(self):
            open(os.path.join(pb.get_model_dir(), ".finalized"), "w").close()
    """
    write_model(tmp_path, "m", XY, body)
    (tmp_path / "half").mkdir()
    models.half_plus_two(tmp_path / "half" / "model.onnx", width=1)
    settings = "[batching]\nmax_batch_size = 4\nbatch_timeout_ms = 60000"
    (tmp_path / "half" / "carpool.toml").write_text(settings)
    with serving(tmp_path) as server, Client(server.grpc_address, retries=0) as client:
        assert client.run("m", {"x": [1]}, timeout=30)["y"] == 1
        assert metric(server, "carpool_batches_total", model="half") == 1
        for x, words in (
            (0, "is waiting for this call's own"),
            (2, "load_model .* not supported"),
        ):
            with pytest.raises(CarpoolError, match=words):
                client.run("m", {"x": [x]}, timeout=30)
    assert (tmp_path / "m" / "1" / ".finalized").exists()


def test_decoupled_replies_outlast_a_swap_and_a_drain(tmp_path):
    body = """
        def execute(self, requests):
            work = requests[0].get_response_sender(), given(requests[0]).item()
            threading.Thread(target=self.answer, args=work, daemon=True).start()

        def answer(self, sender, count):
            for _ in range(count):
                sender.send(response(y=np.zeros(2**18, np.int32)))
            sender.send(flags=1)
    """
    write_model(tmp_path, "m", XY + DECOUPLED, body)
    with serving(tmp_path, poll_interval_s=0.05) as server, Client(server.grpc_address) as client:
        next(old := client.stream("m", {"x": [80]}))
        shutil.copytree(tmp_path / "m" / "1", tmp_path / "m" / ".new").rename(tmp_path / "m" / "2")
        eventually(lambda: next(client.stream("m", {"x": [1]})).version == 2)
        eventually(lambda: 1 not in server.registry.entry("m").versions)
        next(new := client.stream("m", {"x": [80]}))
        with ThreadPoolExecutor(1) as thread:
            thread.submit(server.stop)
            eventually(lambda: server.gateway.draining)
            assert [reply.version for reply in (*old, *new)] == [1] * 79 + [2] * 79
