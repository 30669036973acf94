"""`serve`, `run` and `bench` with certificates and tokens."""

import json

from support import models
from support.certificates import Authority
from support.command_line import carpool, mistake
from support.servers import server_process


def test_mutual_tls_and_a_token_from_end_to_end(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    authority = Authority(tmp_path)
    authority.issue("server"), authority.issue("client")
    (tmp_path / "tokens").write_bytes("\ufeffTokens\r\nsecret-0123456789\r\n".encode())
    (tmp_path / "in.jsonl").write_text('{"x": [2]}')
    serve = "--tls-cert=server.crt --tls-key=server.key --tls-client-ca=authority.crt"
    serve += " --tokens-file=tokens --port=0 --http-port=0"
    with server_process("serve", models.half_plus_two(tmp_path / "m.onnx", 1), *serve.split()) as s:
        assert "HTTP on https://" in s.banner
        run = ["run", "m", "in.jsonl", "--output=out.jsonl", f"--server={s.grpc_address}"]
        tls = ["--server-ca=authority.crt", "--client-cert=client.crt", "--client-key=client.key"]
        assert "if it has TLS, give --tls" in mistake(carpool(*run))
        assert "check that the server has TLS, and --server-ca" in mistake(carpool(*run, "--tls"))
        assert "--client-cert" in mistake(carpool(*run, tls[0]))
        assert "needs a token" in mistake(carpool(*run, *tls))
        assert carpool(*run, *tls, "--token-file=tokens", "--retries=0").exit_code == 0
        assert json.loads((tmp_path / "out.jsonl").read_text()) == {"y": [3]}
        bench = ["bench", "m", run[-1], "--seconds=1", "--concurrency=1", "--max-requests=5"]
        assert carpool(*bench, *tls, "--token-file=tokens").exit_code == 0


def test_a_bad_file_is_one_line(tmp_path):
    model = models.half_plus_two(tmp_path / "m.onnx", 1)
    (tmp_path / "tokens").touch()
    assert "has no tokens" in mistake(carpool("serve", model, "--tokens-file", tmp_path / "tokens"))
    assert "needs both" in mistake(carpool("serve", model, "--tls-key", model))
