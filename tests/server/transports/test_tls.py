"""TLS on the HTTP port, and bad files. The clients' tests cover the gRPC port."""

import contextlib
import http.client
import re
import ssl

import pytest

from carpool_protos.credentials import CredentialsError
from carpool_server.server import Server
from carpool_server.settings import ServerSettings, read_server_settings
from carpool_server.transports.calls import Endpoints
from support.certificates import Authority
from support.servers import serving


def status(server, path, authority=None, pair=None, method="GET"):
    if authority:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.load_verify_locations(authority.cert)
        if pair:
            context.load_cert_chain(*pair)
        line = http.client.HTTPSConnection(server.http_address, context=context)
    else:
        line = http.client.HTTPConnection(server.http_address)
    with contextlib.closing(line):
        line.request(method, path)
        return line.getresponse().status


def test_the_port_speaks_tls_alone_from_files_as_windows_saves_them(tmp_path):
    authority = Authority(tmp_path)
    cert, key = authority.issue("server")
    for file in (cert, key):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    with serving(tls={"cert": cert, "key": key}) as server:
        assert status(server, "/metrics", authority) == 200
        with pytest.raises((OSError, http.client.HTTPException)):
            status(server, "/v2/health/live")


def test_with_mutual_tls_only_probes_do_without_a_certificate(tmp_path):
    authority = Authority(tmp_path)
    cert, key = authority.issue("server")
    with serving(tls={"cert": cert, "key": key, "client_ca": authority.cert}) as server:
        answered = {}
        for route in Endpoints.union(server.endpoints()).http:
            path, method = re.sub("{.*?}", "1", route.path), route.method.replace("*", "GET")
            if (code := status(server, path, authority, method=method)) != 403:
                answered[path] = code
        probes = ("/health", "/ping", "/v2/health/live", "/v2/health/ready")
        assert answered == dict.fromkeys(probes, 200)
        assert status(server, "/metrics", authority, authority.issue("client")) == 200
        with pytest.raises((OSError, http.client.HTTPException)):
            status(server, "/metrics", authority, Authority(tmp_path, "other").issue("stranger"))


def test_bad_files_are_named_before_anything_starts(tmp_path):
    authority = Authority(tmp_path)
    cert, key = authority.issue("server")
    locked_cert, locked_key = authority.issue("locked", b"passphrase")
    for tls, words in [
        ({"cert": cert}, "needs both tls.cert and tls.key"),
        ({"client_ca": authority.cert}, "needs both tls.cert and tls.key"),
        ({"cert": key, "key": cert}, "server.key: expected certificates in PEM form"),
        ({"cert": cert, "key": cert}, "server.crt: expected a private key in PEM form"),
        ({"cert": locked_cert, "key": key}, "server.key: is not the key of .*locked.crt"),
        ({"cert": locked_cert, "key": locked_key}, "locked.key: the key has a passphrase"),
        ({"cert": cert, "key": tmp_path / "none"}, "none: cannot be read"),
        ({"cert": cert, "key": key, "client_ca": key}, "server.key: expected certificates"),
    ]:
        with pytest.raises(CredentialsError, match=words):
            Server([], ServerSettings.model_validate({"tls": tls}))


def test_a_flag_overrides_one_key_of_a_table(tmp_path):
    (tmp_path / "c.toml").write_text('tls = {cert = "a", key = "b"}\nauth.tokens_file = "t"')
    flags = {"tls": {"cert": None, "key": "/c"}, "auth": {"tokens_file": None}}
    settings = read_server_settings(tmp_path / "c.toml", flags)
    files = settings.tls.cert, settings.tls.key, settings.auth.tokens_file
    assert [file.name for file in files] == ["a", "c", "t"]
