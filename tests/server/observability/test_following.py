"""Traces, the access log and the headers by which one request is followed."""

import asyncio
import io
import json
import logging
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import httpx
import numpy as np
import pytest
import tritonclient.grpc as triton
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc
from opentelemetry.sdk.trace.sampling import TraceIdRatioBased

from carpool_client import AsyncClient, CarpoolError, Client
from carpool_server.observability.access_log import log_requests
from carpool_server.observability.logs import (
    ACCESS_LOG,
    BoundedHandler,
    JsonFormatter,
    PlainFormatter,
)
from carpool_server.observability.tracing import sender
from carpool_server.observability.tracing.sampling import Sampler
from carpool_server.protocols.tf_serving import messages as tf
from carpool_server.serving.following import Ended, Identities
from support import lasting, text
from support.lifecycle import driven, put
from support.scripted import BLAME, eventually, refusal, request, scripted_server

INFER = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1.0]}]}
ROUTES = {
    "/v2/models/m/infer": INFER,
    "/v1/models/m:predict": {"inputs": {"x": [1.0]}},
    "/invocations": {"inputs": {"x": [1.0]}},
}
CALLERS_SPAN = "b7ad6b7169203331"


def parent(number, flags="01"):
    return {"traceparent": f"00-{number:032x}-{CALLERS_SPAN}-{flags}"}


class Collector(list):
    """The spans that have arrived."""

    raw = b""

    def Export(self, message, context=None):
        self.raw += message.SerializeToString()
        self.extend(s for r in message.resource_spans for c in r.scope_spans for s in c.spans)
        return otlp.ExportTraceServiceResponse()

    def children(self, span_id, trace=None):
        found = [s for s in self if s.parent_span_id == span_id]
        return {s.name: s for s in found if trace in (None, int.from_bytes(s.trace_id))}

    def request(self, trace):
        (span,) = self.children(bytes.fromhex(CALLERS_SPAN), trace).values()
        return span


def attributes(span):
    return {a.key: a.value.string_value or a.value.int_value for a in span.attributes}


@pytest.fixture
def spans(monkeypatch):
    collected = Collector()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            collected.Export(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    monkeypatch.setattr(sender, "_LAST_EXPORT_SECONDS", 60)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield collected
        server.shutdown()


@pytest.fixture
def access_log():
    handler = BoundedHandler(lines := io.StringIO())
    handler.setFormatter(JsonFormatter())
    logging.getLogger(ACCESS_LOG).addHandler(handler)
    yield lambda: [json.loads(line) for line in lines.getvalue().splitlines()]
    logging.getLogger(ACCESS_LOG).removeHandler(handler)
    handler.close()


def ways_to_call(scripted, stack):
    """Each takes the headers to send."""
    client = stack.enter_context(Client(scripted.address))
    http = stack.enter_context(httpx.Client(base_url=f"http://{scripted.server.http_address}"))
    kserve = stack.enter_context(triton.InferenceServerClient(scripted.address))
    x = triton.InferInput("x", [1], "FP32").set_data_from_numpy(np.ones(1, np.float32))
    tensor = {"dtype": "DT_FLOAT", "tensor_shape": {"dim": [{"size": 1}]}, "float_val": [1]}
    message = tf.PredictRequest(model_spec={"name": "m"}, inputs={"x": tensor}).SerializeToString()
    predict = scripted.channel.unary_unary("/tensorflow.serving.PredictionService/Predict")
    return [
        lambda sent: client.run("m", {"x": [1]}, metadata=sent),
        lambda sent: list(client.map("m", [{"x": [1]}], metadata=sent)),
        lambda sent: kserve.infer("m", [x], headers=sent),
        lambda sent: predict(message, metadata=list(sent.items())),
        *(
            lambda sent, path=path: http.post(path, json=ROUTES[path], headers=sent)
            for path in ROUTES
        ),
    ]


def test_every_protocol_continues_a_trace_and_is_logged(tmp_path, lane, spans, access_log):
    with scripted_server(tmp_path, lane=lane, access_log=True) as scripted, ExitStack() as stack:
        # Several times each, so that the compiled transport has learned the later ones.
        calls = [call for call in ways_to_call(scripted, stack) for _ in range(6)]
        for trace, call in enumerate(calls, 1):
            call(parent(trace) | {"x-request-id": f"id-{trace}", "tracestate": "shop=7"})
            call(parent(1000 + trace, "00"))
    for trace in range(1, len(calls) + 1):
        span = spans.request(trace)
        assert attributes(span)["carpool.request_id"] == f"id-{trace}"
        assert span.trace_state == "shop=7"
        inside = spans.children(span.span_id)
        assert list(inside) == ["queue", "run"]
        times = [t for s in inside.values() for t in (s.start_time_unix_nano, s.end_time_unix_nano)]
        assert times == sorted(times)
        assert span.start_time_unix_nano <= times[0] < times[-1] <= span.end_time_unix_nano
    assert len(spans) == 4 * len(calls), "those that their callers did not sample have none"
    lines = access_log()
    assert [(line.get("request_id"), int(line["trace_id"], 16)) for line in lines] == [
        each for n in range(1, len(calls) + 1) for each in ((f"id-{n}", n), (None, 1000 + n))
    ]
    assert {(line["model"], line["version"], line["status"]) for line in lines} == {("m", 1, "OK")}


def test_requests_that_shared_a_run_link_to_one_batch(tmp_path, lane, spans):
    with scripted_server(tmp_path, lane=lane, batching={"batch_timeout_ms": 1}) as scripted:
        for trace in (1, 2, 3):
            scripted.stub.Run(request(1), metadata=list(parent(trace).items()))
        scripted.hold()
        calls = [
            scripted.stub.Run.future(request(1), metadata=list(parent(n).items())) for n in (4, 5)
        ]
        scripted.wait_until_queued(2)
        scripted.script.release()
        sizes = [call.result().metadata.batch_size for call in calls]
    assert sizes == [2, 2]
    runs = [spans.children(spans.request(n).span_id)["run"] for n in range(1, 6)]
    links = [run.links[0].span_id for run in runs]
    assert links[3] == links[4]
    assert len(set(links)) == 4
    (batch,) = [span for span in spans if span.span_id == links[4]]
    assert (batch.name, attributes(batch)["carpool.batch_size"]) == ("batch", 2)


def test_a_pipeline_has_a_child_for_each_node(tmp_path, lane, spans):
    for name, first in (("inner", "m"), ("outer", "inner")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "carpool.toml").write_text(
            f'[graph]\narguments = ["x"]\nnodes.a = {{ model = "{first}", inputs.x = "x" }}\n'
            'nodes.b = { model = "m", inputs.x = "a.y" }\nresults.y = "b.y"'
        )

    def tree(span):
        return {name: tree(child) for name, child in spans.children(span.span_id).items()}

    with scripted_server(tmp_path, tmp_path / "inner", tmp_path / "outer", lane=lane) as scripted:
        for trace in range(1, 6):
            scripted.stub.Run(request(1, model="outer"), metadata=list(parent(trace).items()))
    ran = {"queue": {}, "run": {}}
    for trace in range(1, 6):
        assert tree(spans.request(trace)) == {
            "node a": {"node a": ran, "node b": ran},
            "node b": ran,
        }


def test_a_failure_has_its_code_and_no_message(tmp_path, lane, spans, access_log):
    failing = [request(BLAME), request(1, model="absent"), request(1, fetches=["w"])] * 4
    with scripted_server(tmp_path, lane=lane, access_log=True) as scripted:
        codes = [
            refusal(scripted.stub.Run, each, metadata=list(parent(trace).items()))[0].name
            for trace, each in enumerate(failing, 1)
        ]
    assert [spans.request(n).status.message for n in range(1, 13)] == codes
    assert [line["status"] for line in access_log()] == codes
    assert b"no good" not in spans.raw


def test_it_exports_over_grpc_under_the_name_that_it_is_given(tmp_path, monkeypatch):
    collector, spans = grpc.server(ThreadPoolExecutor(1)), Collector()
    otlp_grpc.add_TraceServiceServicer_to_server(spans, collector)
    port = collector.add_insecure_port("127.0.0.1:0")
    collector.start()
    monkeypatch.setattr(sender, "_LAST_EXPORT_SECONDS", 60)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "ranking")

    async def call(address):
        async with AsyncClient(address) as client:
            await client.run("m", {"x": [1]}, request_id="order-7", metadata=parent(1))

    with scripted_server(tmp_path) as scripted:
        asyncio.run(call(scripted.address))
    collector.stop(None)
    assert attributes(spans.request(1))["carpool.request_id"] == "order-7"
    assert b"ranking" in spans.raw


@pytest.mark.parametrize(
    ("name", "value", "warning"),
    [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", " ", ""),
        ("OTEL_SDK_DISABLED", "TRUE", ""),
        ("OTEL_TRACES_EXPORTER", "none", ""),
        ("OTEL_TRACES_SAMPLER", "often", "OTEL_TRACES_SAMPLER is 'often'"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "pigeon", "expected http/protobuf or grpc"),
    ],
)
def test_nothing_is_sent_unless_it_is_asked_for(
    tmp_path, spans, monkeypatch, caplog, name, value, warning
):
    monkeypatch.setenv(name, value)
    with scripted_server(tmp_path) as scripted:
        assert scripted.server.gateway.followers == []
        scripted.stub.Run(request(1))
    assert spans == []
    assert warning in caplog.text


def test_a_collector_that_never_answers_holds_up_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(sender, "MOST_WAITING_REQUESTS", 300)
    monkeypatch.setattr(sender, "_LAST_EXPORT_SECONDS", 0.01)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        address = f"http://127.0.0.1:{mute.getsockname()[1]}"
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", address)
        with scripted_server(tmp_path) as scripted, Client(scripted.address) as client:
            assert len(list(client.map("m", [{"x": [1]}] * 3000))) == 3000
            assert 0 < scripted.metric("traces_dropped_total") <= 2700
    assert scripted.server._tracing._process.returncode is not None


def test_an_exporter_that_dies_is_started_again(tmp_path, spans, monkeypatch, caplog):
    monkeypatch.setattr(sender, "_RESTART_SECONDS", 0)
    with scripted_server(tmp_path) as scripted:
        tracing = scripted.server._tracing
        eventually(lambda: tracing._process)
        (first := tracing._process).kill()
        eventually(lambda: tracing._process is not first)
        scripted.stub.Run(request(1), metadata=list(parent(1).items()))
    assert spans.request(1).name == "Run m"
    assert "will be started again" in caplog.text


@pytest.mark.parametrize("size", [1, 7, 64])
def test_the_share_that_is_sampled_does_not_depend_on_the_bundles(size):
    random.seed(size)
    sampler = Sampler(0.01, True)
    chosen = [place for _ in range(200_000 // size) for place in sampler.choose([""] * size)]
    assert 1800 < len(chosen) < 2200
    assert set(chosen) == set(range(size))


def test_a_ratio_of_trace_ids_agrees_with_the_sdk():
    traces = [random.Random(n).getrandbits(128) for n in range(500)]
    settings = {"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": " 0.25"}
    chosen = Sampler.from_environment(settings).choose(
        [parent(trace, "00")["traceparent"] for trace in traces]
    )
    decide = TraceIdRatioBased(0.25).should_sample
    assert chosen == [n for n, t in enumerate(traces) if decide(None, t, "").decision.is_sampled()]


def test_a_malformed_parent_counts_as_none():
    texts = ["nonsense", parent(0, "00")["traceparent"], parent(1, "03")["traceparent"], ""]
    assert Sampler(0, True).choose(texts) == [2]
    assert Sampler(1, True).choose([*texts, parent(1, "02")["traceparent"]]) == [0, 1, 2, 3]


@pytest.mark.parametrize("ratio", ["1%", "-1", "2", "nan"])
def test_a_bad_ratio_is_named(ratio):
    settings = {"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": ratio}
    with pytest.raises(ValueError, match="OTEL_TRACES_SAMPLER_ARG"):
        Sampler.from_environment(settings)


@pytest.mark.parametrize("path", ROUTES)
def test_rest_echoes_the_id_and_gives_its_timing(tmp_path, lane, path):
    with (
        scripted_server(tmp_path, lane=lane) as scripted,
        httpx.Client(base_url=f"http://{scripted.server.http_address}") as http,
    ):
        for turn in range(6):
            reply = http.post(path, json=ROUTES[path], headers={"X-Request-Id": f"id-{turn}"})
            assert reply.headers.get_list("x-request-id") == [f"id-{turn}"]
            stages = dict(s.split(";dur=") for s in reply.headers["server-timing"].split(", "))
            assert list(stages) == ["queue", "compute", "total"]
            assert float(stages["total"]) > float(stages["compute"]) > 0
        assert "x-request-id" not in http.post(path, json=ROUTES[path]).headers
        refused = http.post(path, content="{", headers={"X-Request-Id": "bad"})
        assert (refused.status_code, refused.headers["x-request-id"]) == (400, "bad")
        assert refused.headers["server-timing"].startswith("total;dur=")
        assert http.post(path, json=ROUTES[path], headers={"X-Request-Id": b"\xff"}).is_success


def test_metadata_goes_beside_the_token_and_a_refused_token_is_logged(tmp_path, access_log):
    (tokens := tmp_path / "tokens").write_text("open+sesame+0123=")
    with scripted_server(tmp_path, access_log=True, auth={"tokens_file": tokens}) as scripted:
        with Client(scripted.address, token="open+sesame+0123=") as client:
            client.run("m", {"x": [1]}, metadata={"X-Request-Id": "mine", "key-bin": b"\0"})
            for bad in ({"a b": "c"}, {"a": "é"}, {"a": 1}, {"a-bin": "text"}):
                with pytest.raises(CarpoolError, match="metadata"):
                    client.run("m", {"x": [1]}, metadata=bad)
            with pytest.raises(CarpoolError, match="request_id is of type int"):
                client.run("m", {"x": [1]}, request_id=7)
        refusal(scripted.stub.Run, request(1))
        eventually(lambda: len(access_log()) == 2)
    assert [line.get("request_id") or line["reason"] for line in access_log()] == ["mine", "token"]


def test_text_routes_steps_and_streams_continue_a_trace(tmp_path, spans, access_log):
    root, inline = tmp_path / "models", 'execution.isolation = "thread"\n'
    text.repository(root / "words")
    lasting.python_model(root / "sum", lasting.SUMMING, inline + lasting.STATE)
    lasting.python_model(root / "count", lasting.COUNTING, f'{inline}attrs.notes = "{tmp_path}"')
    with (
        driven(root, access_log=True) as running,
        httpx.Client(base_url=f"http://{running.server.http_address}", timeout=60) as http,
    ):
        client = running.client
        http.post("/v1/embeddings", json={"input": "secret"}, headers=parent(1))
        http.post("/embed", json={"inputs": "secret"}, headers=parent(2))
        for trace, marks in ((3, {"sequence_start": True}), (4, {}), (5, {"sequence_end": True})):
            body = {"x": 1, "parameters": {"sequence_id": 7, **marks}}
            http.post("/v2/models/sum/generate", json=body, headers=parent(trace))
        for trace, body in ((6, {"n": 3}), (7, {"n": 3, "fail": 2})):
            http.post("/v2/models/count/generate_stream", json=body, headers=parent(trace))
        assert len(list(client.stream("count", {"n": [3]}, metadata=parent(8)))) == 3
        with pytest.raises(CarpoolError):
            list(client.stream("count", {"n": [3], "fail": [2]}, metadata=parent(9)))
        with closing(client.stream("count", {"n": [10**9]}, metadata=parent(10))) as endless:
            next(endless)
        eventually(lambda: len(access_log()) == 10)
        with client.sequence("sum", metadata=parent(11)) as call:
            call.run(lasting.x(1))
            call.run(lasting.x(1))
    codes = [""] * 6 + ["INTERNAL", "", "INTERNAL", "CANCELLED"]
    assert [spans.request(trace).status.message for trace in range(1, 11)] == codes
    assert [line["status"] for line in access_log()[:10]] == [code or "OK" for code in codes]
    for trace in range(1, 11):
        assert list(spans.children(spans.request(trace).span_id)) == ["queue", "run"]
    assert [int.from_bytes(s.trace_id) for s in spans if s.name == "run"].count(11) == 2
    assert b"secret" not in spans.raw


def test_the_wait_for_a_load_comes_before_the_run(tmp_path, spans):
    put(tmp_path, "m/1", 1)
    (tmp_path / "m" / "carpool.toml").write_text('versions.load = "on_demand"')
    with driven(tmp_path, hold=["m/1"]) as running, ThreadPoolExecutor() as pool:
        x = triton.InferInput("x", [1, 16], "FP32").set_data_from_numpy(np.ones((1, 16), "f"))
        with triton.InferenceServerClient(running.server.grpc_address) as client:
            call = pool.submit(client.infer, "m", [x], headers=parent(1))
            assert running.gates.reached["m/1"].wait(60)
            loaded = time.time_ns()
            running.gates.release()
            call.result()
    assert spans.children(spans.request(1).span_id)["run"].start_time_unix_nano > loaded


def test_a_bundle_has_a_line_for_each_caller_whatever_its_id(access_log, caplog):
    ids, parents = ["a\n\x1b\u2028'", "", b"b"], ["", "", parent(5)["traceparent"]]
    log_requests(Ended("Run", "m", 1, None, 0.0, 0.5), Identities(lambda: ids, lambda _: parents))
    first, second, third = access_log()
    assert (first.pop("request_id"), int(third.pop("trace_id"), 16)) == (ids[0], 5)
    assert third.pop("request_id")
    assert first == second == third
    lines = PlainFormatter().format(caplog.records[-1]).splitlines()
    assert [line.removeprefix(lines[1]) for line in lines[:2]] == [f" request_id={ids[0]!r}", ""]
    assert len(lines) == 3
