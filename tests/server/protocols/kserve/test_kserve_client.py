"""KServe's own Python client. It runs in a process of its own, since its protobuf classes clash
with tritonclient's."""

import os
import subprocess
import sys

import pytest

from support.kserve import rest

CALLS = """
import asyncio, sys
import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig

async def main(url, address):
    for binary in (False, True):
        x = InferInput("x", [1, 3], "FP32")
        x.set_data_from_numpy(np.float32([[1, 2, 3]]), binary_data=binary)
        request = InferRequest("half", [x], request_id="seven")
        async with InferenceRESTClient(RESTConfig(protocol="v2")) as client:
            assert await client.is_server_live(url) is True
            assert await client.is_server_ready(url) is True
            assert await client.is_model_ready(url, "half") is True
            assert await client.is_model_ready(url, "broken") is False
            over_rest = await client.infer(url, request, model_name="half")
        async with InferenceGRPCClient(address) as client:
            assert await client.is_server_live() and await client.is_server_ready()
            assert await client.is_model_ready("half")
            assert not await client.is_model_ready("broken")
            over_grpc = await client.infer(request)
        for reply in (over_rest, over_grpc):
            assert (reply.id, reply.outputs[0].as_numpy().tolist()) == ("seven", [[4, 6, 8]])
    async with InferenceRESTClient(RESTConfig(protocol="v1")) as client:
        assert await client.is_server_live(url) is True
        assert await client.is_model_ready(url, "half") is True
        assert await client.is_model_ready(url, "broken") is False
        reply = await client.infer(url, {"instances": [[1, 2, 3]]}, model_name="half")
        assert reply == {"predictions": [[4, 6, 8]]}

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.kserve
def test_every_call_of_the_real_client(server):
    python = os.environ.get("KSERVE_PYTHON", sys.executable)
    command = [python, "-c", CALLS, f"http://{server.http_address}", server.grpc_address]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_bodies_that_it_reads(server):
    assert rest(server, "/v2/health/live").json == {"live": True}
    assert rest(server, "/v2/health/ready").json == {"ready": True}
    assert [rest(server, f"/v1/models/{m}").json["ready"] for m in ("half", "broken")] == [
        True,
        False,
    ]
    assert rest(server, "/", headers={"Accept": "application/json"}).json == {"status": "alive"}
    assert b"<html" in rest(server, "/", headers={"Accept": "*/*"}).body
