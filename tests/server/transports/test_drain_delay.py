"""Between the signal and the drain, a server says that it is unready and goes on serving."""

import threading
import urllib.error
from unittest import mock

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from carpool_server import server as server_module
from support.scripted import first_output, request, scripted_server
from support.servers import http_get


def test_it_serves_while_unready(tmp_path, monkeypatch):
    may_go_on, states = threading.Event(), health_pb2.HealthCheckResponse
    clock = mock.Mock(**{"sleep.side_effect": lambda _: may_go_on.wait(60)})
    monkeypatch.setattr(server_module, "time", clock)
    with scripted_server(tmp_path, drain_delay_s=7) as scripted:
        watch = health_pb2_grpc.HealthStub(scripted.channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watch).status == states.SERVING
        stopping = threading.Thread(target=scripted.server.stop)
        stopping.start()
        assert next(watch).status == states.NOT_SERVING
        with pytest.raises(urllib.error.HTTPError, match="503") as raised:
            http_get(scripted.server, "/v2/health/ready")
        raised.value.close()
        assert http_get(scripted.server, "/v2/health/live") == '{"live": true}'
        assert first_output(scripted.stub.Run(request(1))) == [2]
        may_go_on.set()
        stopping.join()
    clock.sleep.assert_called_once_with(7)
