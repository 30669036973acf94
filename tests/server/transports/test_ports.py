"""Opening the ports, and the standard services on the gRPC one."""

import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from carpool_server.transports.errors import ListenError
from carpool_server.transports.ports import listen
from support import models
from support.scripted import first_output, refusal, request, scripted_server
from support.servers import serving
from support.sessions import PATIENCE

STATES = health_pb2.HealthCheckResponse


@pytest.mark.parametrize(("setting", "flag"), [("port", "--port"), ("http_port", "--http-port")])
def test_a_port_that_another_server_has_is_a_clear_error(scripted, tmp_path, setting, flag):
    taken = scripted.address if setting == "port" else scripted.server.http_address
    port = int(taken.rpartition(":")[2])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free = probe.getsockname()[1]
    ports = {"port": free, "http_port": free, setting: port}
    with (
        pytest.raises(ListenError) as raised,
        serving(models.half_plus_two(tmp_path / "a.onnx"), **ports),
    ):
        pass
    reason = f"port {port} is already in use; pick another with {flag}"
    assert str(raised.value) == f"cannot listen on {taken}: {reason}"
    socket.create_server(("127.0.0.1", free)).close()  # The other port was let go.
    assert first_output(scripted.stub.Run(request(1))) == [2]


def test_no_other_grpc_server_can_share_the_port():
    """By default each asks for SO_REUSEPORT, and the two would split the connections."""
    with serving() as server, pytest.raises(RuntimeError, match="Failed to bind"):
        grpc.server(ThreadPoolExecutor()).add_insecure_port(server.grpc_address)


def test_health_follows_loading_and_draining(tmp_path, lane):
    with scripted_server(tmp_path, lane=lane, loaded=False) as scripted:
        health = health_pb2_grpc.HealthStub(scripted.channel)
        whole, ours, other = (
            health_pb2.HealthCheckRequest(service=name)
            for name in ("", "carpool.v1.Inference", "x")
        )
        watch = health.Watch(whole, timeout=60)
        assert next(watch).status == health.Check(ours).status == STATES.NOT_SERVING
        scripted.script.may_load.set()
        assert next(watch).status == health.Check(ours).status == STATES.SERVING
        assert refusal(health.Check, other)[0] is StatusCode.NOT_FOUND
        stopping = scripted.start_stopping()
        assert next(watch).status == STATES.NOT_SERVING
        stopping.join(PATIENCE)  # Less than the grace: a watcher is no call to wait for.
        assert not stopping.is_alive()
        assert refusal(next, watch)[0] in (StatusCode.UNAVAILABLE, StatusCode.CANCELLED)


def test_reflection_describes_every_service_that_it_lists(scripted):
    database = ProtoReflectionDescriptorDatabase(scripted.channel)
    pool = DescriptorPool(database)
    services = {name: pool.FindServiceByName(name) for name in database.get_services()}
    assert "grpc.health.v1.Health" in services
    methods = services["carpool.v1.Inference"].methods_by_name
    assert list(methods) == ["Run", "RunStream", "Stream", "ListModels", "DescribeModel"]
    assert "feeds" in methods["Run"].input_type.fields_by_name


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_a_wildcard_takes_both_kinds_of_address(host):
    with listen(host, 0, "--port") as port:
        for loopback in ("127.0.0.1", "::1"):
            with socket.create_connection((loopback, port.getsockname()[1]), PATIENCE):
                connection, (caller, *_) = port.accept()
                connection.close()
                assert caller.endswith(loopback)
