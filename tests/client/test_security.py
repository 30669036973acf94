"""TLS, mutual TLS and tokens, through both clients."""

import pytest

from carpool_client import Client, Tls, Unauthenticated, Unavailable
from support import models
from support.certificates import Authority
from support.servers import serving

ROW = {"x": [[2]]}


@pytest.fixture
def model(tmp_path):
    return models.half_plus_two(tmp_path / "m.onnx", 1)


def answers(client):
    return [out["y"].item() for out in (client.run("m", ROW), *client.map("m", [ROW]))]


def test_tls(tmp_path, model, connect):
    authority = Authority(tmp_path)
    cert, key = authority.issue("models.test")
    with serving(model, tls={"cert": cert, "key": key}) as server:
        for name in (None, "models.test"):
            tls = Tls(ca=authority.cert, server_name=name)
            assert answers(connect(server.grpc_address, tls=tls)) == [3, 3]
        for tls in (None, Tls(), Tls(ca=authority.cert, server_name="other.test")):
            with pytest.raises(Unavailable):
                connect(server.grpc_address, tls=tls, retries=0).run("m", ROW)


def test_mutual_tls_with_a_token(tmp_path, model, connect):
    authority, tokens = Authority(tmp_path), tmp_path / "tokens"
    tokens.write_text("secret-0123456789")
    cert, key = authority.issue("server")
    tls = {"cert": cert, "key": key, "client_ca": authority.cert}
    with serving(model, tls=tls, auth={"tokens_file": tokens}) as server:

        def client(cert, key, token):
            tls = Tls(ca=authority.cert, cert=cert, key=key)
            return connect(server.grpc_address, tls=tls, token=token, retries=0)

        known = authority.issue("client")
        assert answers(client(*known, "secret-0123456789\r\n")) == [3, 3]
        for token, words in [(None, "needs a token"), ("guess", "not one that this server knows")]:
            with pytest.raises(Unauthenticated, match=words):
                client(*known, token).run("m", ROW)
        for pair in [(None, None), Authority(tmp_path, "other").issue("stranger")]:
            with pytest.raises(Unavailable):
                client(*pair, "secret-0123456789").run("m", ROW)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"token": "Bearer secret"}, "token: expected a token"),
        ({"token": ""}, "token: expected a token"),
        ({"tls": Tls(cert="client.crt")}, "give both"),
        ({"tls": Tls(ca=__file__)}, "expected certificates in PEM form"),
        ({"address": []}, "expected HOST:PORT"),
        ({"retries": -1}, "expected 0 or more"),
    ],
)
def test_a_mistake_is_raised_at_once(options, words):
    with pytest.raises(ValueError, match=words) as raised:
        Client(**{"address": "unix:unused", **options})
    assert "secret-0123456789" not in str(raised.value)
