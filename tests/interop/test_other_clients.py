"""Clients that share no code with grpcio: a Go program, and grpcurl."""

import base64
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

pytestmark = [pytest.mark.clients, pytest.mark.timeout(600)]


def grpcurl(served, *arguments, sending=()):
    command = ["grpcurl", "-plaintext", "-max-time", "30", *(["-d", "@"] if sending else [])]
    text = "".join(map(json.dumps, sending))
    command += [served.address, *arguments]
    return subprocess.run(command, input=text, capture_output=True, text=True)


def encoded(number):
    return base64.b64encode(np.float32(number).tobytes()).decode()


def request(number, model="m"):
    x = {"name": "x", "dtype": "DATA_TYPE_FLOAT32", "shape": [1], "data": encoded(number)}
    return {"model": model, "feeds": [x], "fetches": ["y"]}


def test_a_go_client(served):
    command, folder = ["go", "run", ".", served.address], Path(__file__).with_name("go_client")
    go = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert go.returncode == 0, go.stderr
    assert "ping_pong" in go.stdout.split()


def test_grpcurl_describes_every_service(served):
    services = grpcurl(served, "list").stdout.split()
    assert {"carpool.v1.Inference", "inference.GRPCInferenceService"} <= set(services)
    for service in services:
        assert "  rpc " in grpcurl(served, "describe", service).stdout, service


def test_grpcurl_calls(served):
    for number in range(4):
        reply = grpcurl(served, "carpool.v1.Inference/Run", sending=[request(number)]).stdout
        assert json.loads(reply)["outputs"][0]["data"] == encoded(2 * number)
    health = grpcurl(served, "grpc.health.v1.Health/Check").stdout
    assert json.loads(health) == {"status": "SERVING"}


def test_grpcurl_streams(served):
    messages = [{"requests": [request(number)]} for number in (1, 2, 3)]
    done = grpcurl(served, "carpool.v1.Inference/RunStream", sending=messages)
    assert done.returncode == 0, done.stderr
    places = [done.stdout.index(encoded(number)) for number in (2, 4, 6)]
    assert places == sorted(places)


def test_grpcurl_shows_an_error(served):
    told = grpcurl(served, "carpool.v1.Inference/Run", sending=[request(1, "né")]).stderr
    assert "Code: NotFound" in told
    assert "né" in told
