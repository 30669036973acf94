"""Bearer tokens, on every method and route that is registered."""

import contextlib
import http.client
import logging
import queue
import re
import socket

import grpc
from grpc import StatusCode
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from carpool_server.protocols.kserve.messages import message
from carpool_server.serving import access
from carpool_server.transports.calls import Endpoints
from support.scripted import eventually, refusal, request, scripted_server
from support.servers import metric

CALLER, MANAGER = "caller-secret-4f1c", "manager-secret-9b2e"
OTHER = "another-secret-77d0"
KSERVE = "/inference.GRPCInferenceService/"
OPEN = {
    "/grpc.health.v1.Health/Check",
    "/grpc.health.v1.Health/Watch",
    KSERVE + "ServerLive",
    KSERVE + "ServerReady",
    "GET /health",
    "GET /ping",
    "GET /v2/health/live",
    "GET /v2/health/ready",
}
MANAGEMENT = {
    KSERVE + "RepositoryModelLoad",
    KSERVE + "RepositoryModelUnload",
    "/tensorflow.serving.ModelService/HandleReloadConfigRequest",
    "POST /v2/repository/models/1/load",
    "POST /v2/repository/models/1/unload",
}


@contextlib.contextmanager
def guarded(folder, keys=("tokens_file", "management_tokens_file"), **options):
    (folder / "tokens_file").write_text(f"Tokens\n{OTHER}\n{CALLER}\n")
    (folder / "management_tokens_file").write_text(MANAGER)
    auth = {key: folder / key for key in keys}
    with scripted_server(folder, auth=auth, model_management=True, **options) as scripted:
        yield scripted


def ask_grpc(scripted, path, authorization):
    metadata = [("authorization", authorization)] if authorization else None
    call = scripted.channel.stream_stream(path)(iter([b""]), timeout=30, metadata=metadata)
    try:
        next(call, None)
    except grpc.RpcError as error:
        return {StatusCode.UNAUTHENTICATED: 401, StatusCode.PERMISSION_DENIED: 403}.get(
            error.code()
        )
    finally:
        call.cancel()


def ask_http(scripted, method, path, authorization):
    with contextlib.closing(http.client.HTTPConnection(scripted.server.http_address)) as line:
        line.request(
            method, path, headers={"Authorization": authorization} if authorization else {}
        )
        return line.getresponse()


class WithToken(grpc.StreamStreamClientInterceptor):
    def intercept_stream_stream(self, proceed, details, messages):
        return proceed(
            details._replace(metadata=[("authorization", f"Bearer {MANAGER}")]), messages
        )


def every_method(scripted, endpoints):
    """Those with a handler, and those that reflection tells of."""
    channel = grpc.intercept_channel(scripted.channel, WithToken())
    database = ProtoReflectionDescriptorDatabase(channel)
    told = {
        f"/{file.package}.{service.name}/{method.name}"
        for file in map(database.FindFileContainingSymbol, database.get_services())
        for service in file.service
        for method in service.method
    }
    return {*told, *endpoints.hot, *endpoints.streams, *endpoints.cold, "/no.Such/Method"}


def refusals(scripted, authorization):
    """By method and route: 401, 403, or None for what got through."""
    endpoints = Endpoints.union(scripted.server.endpoints())
    found = {p: ask_grpc(scripted, p, authorization) for p in every_method(scripted, endpoints)}
    routes = [(r.method.replace("*", "POST"), re.sub("{.*?}", "1", r.path)) for r in endpoints.http]
    for method, path in [*routes, ("GET", "/no/such/route")]:
        status = ask_http(scripted, method, path, authorization).status
        found[f"{method} {path}"] = status if status in (401, 403) else None
    assert len(found) > 50
    assert "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo" in found
    return found


def test_only_health_answers_without_a_token_and_only_managers_manage(tmp_path, lane, caplog):
    caplog.set_level(logging.DEBUG)
    with guarded(tmp_path, lane=lane) as scripted:
        for wrong in ("", "Bearer Tokens", CALLER, f"Bearer {CALLER[:-1]}", "Bearer "):
            found = refusals(scripted, wrong.strip())
            assert {name for name, status in found.items() if status != 401} == OPEN
            assert {found[name] for name in OPEN} == {None}
        found = refusals(scripted, f"bearer {CALLER}")
        assert {name: s for name, s in found.items() if s} == dict.fromkeys(MANAGEMENT, 403)
        assert not any(refusals(scripted, f"Bearer {MANAGER}").values())
    assert "secret" not in caplog.text


def test_a_management_token_alone_guards_management_alone(tmp_path):
    with guarded(tmp_path, ["management_tokens_file"]) as scripted:
        found = refusals(scripted, "")
        assert {name: s for name, s in found.items() if s} == dict.fromkeys(MANAGEMENT, 401)


def test_each_refusal_is_counted_once(tmp_path, lane):
    with guarded(tmp_path, ["management_tokens_file"], lane=lane) as scripted:
        refused = [status for status in refusals(scripted, "").values() if status]
        counted = metric(scripted.server, "carpool_turned_away_total", reason="token")
        assert counted == len(refused) == len(MANAGEMENT)


def test_with_no_management_tokens_nobody_manages(tmp_path):
    with guarded(tmp_path, ["tokens_file"]) as scripted:
        assert ask_grpc(scripted, KSERVE + "RepositoryModelUnload", f"Bearer {CALLER}") == 403


def test_a_refused_call_never_reaches_its_handler(tmp_path, lane):
    unload = message("RepositoryModelUnloadRequest")(model_name="m").SerializeToString()
    with guarded(tmp_path, lane=lane) as scripted:
        refusal(scripted.channel.unary_unary(KSERVE + "RepositoryModelUnload"), unload)
        refusal(scripted.stub.Run, request(1))
        ask_http(scripted, "POST", "/v2/repository/models/m/unload", "")
        scripted.stub.Run(request(2), metadata=[("authorization", f"Bearer {CALLER}")])
    assert scripted.script.seen == [2]


def test_http_details(tmp_path, caplog):
    with guarded(tmp_path) as scripted:
        for path, kind in [("/", "text/html"), ("/status.json", "application/json")]:
            refused = ask_http(scripted, "GET", path, "")
            assert (refused.status, refused.headers.get_content_type()) == (401, kind)
            assert refused.getheader("WWW-Authenticate") == 'Bearer realm="Carpool"'
        for odd in (f"Basic {CALLER}", "Bearer \xe9"):
            assert ask_http(scripted, "GET", "/metrics", odd).status == 401
        for path in (
            "/v2/health/live/../../../metrics",
            "/v2/health/live/x",
            "/metrics?/v2/health",
        ):
            assert ask_http(scripted, "GET", path, "").status == 401
        unload = "/v2/repository/models/m/unlo%61d"
        assert ask_http(scripted, "POST", unload, f"Bearer {CALLER}").status == 403
        # What curl sends for `Bearer $(cat FILE)` if the file has Windows line ends.
        host, port = scripted.server.http_address.split(":")
        with socket.create_connection((host, int(port))) as raw:
            raw.sendall(f"GET / HTTP/1.1\r\nAuthorization: Bearer {CALLER}\r\r\n\r\n".encode())
            assert b" 400 " in raw.recv(100)
    assert "secret" not in caplog.text


def test_a_running_server_follows_the_file_and_never_opens_up(tmp_path, monkeypatch):
    monkeypatch.setattr(access, "REREAD_SECONDS", 0.01)
    with guarded(tmp_path) as scripted:
        (tmp_path / "tokens_file").unlink()
        eventually(lambda: ask_http(scripted, "GET", "/v2", f"Bearer {CALLER}").status == 401)
        assert {name for name, status in refusals(scripted, "").items() if not status} == OPEN
        (tmp_path / "tokens_file").write_text(OTHER)
        eventually(lambda: ask_http(scripted, "GET", "/v2", f"Bearer {OTHER}").status == 200)
        assert ask_grpc(scripted, "/carpool.v1.Inference/Run", f"Bearer {CALLER}") == 401


def test_every_stream_ends_with_its_token_and_no_other_does(tmp_path, lane, monkeypatch):
    monkeypatch.setattr(access, "REREAD_SECONDS", 0.01)
    reflection = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
    with guarded(tmp_path, lane=lane) as scripted, contextlib.ExitStack() as stack:

        def open_stream(path, token):
            outbox, metadata = queue.SimpleQueue(), [("authorization", f"Bearer {token}")]
            stack.callback(outbox.put, None)
            method = scripted.channel.stream_stream(path)
            return outbox, method(iter(outbox.get, None), timeout=60, metadata=metadata)

        paths = [*Endpoints.union(scripted.server.endpoints()).streams, reflection]
        assert len(paths) >= 3
        revoked, kept = ([open_stream(p, token) for p in paths] for token in (CALLER, OTHER))
        eventually(lambda: len(scripted.server.ports._admission._streams) == 2 * len(paths))
        (tmp_path / "tokens_file").write_text(OTHER)
        codes = [call.code().name for _, call in revoked]
        assert codes == ["UNAUTHENTICATED"] * len(paths)
        for outbox, _ in kept:
            outbox.put(None)
        # `Stream` takes exactly one request.
        expected = ["INVALID_ARGUMENT" if path.endswith("/Stream") else "OK" for path in paths]
        assert [call.code().name for _, call in kept] == expected
