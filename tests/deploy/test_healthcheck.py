"""The image's health check, run as the image runs it."""

import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from support.programs import DEPLOY, free_ports, needs, run
from support.scripted import scripted_server


def check(**env):
    command = [sys.executable, "-I", "-S", DEPLOY / "docker" / "healthcheck.py"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    return done.returncode, done.stderr


def test_it_passes_once_the_models_have_loaded(tmp_path):
    with scripted_server(tmp_path, loaded=False) as scripted:
        address = scripted.server.http_address
        env = {"CARPOOL_HTTP_PORT": address.split(":")[1]}
        assert check(**env) == (1, f"http://{address}: 503 models are loading\n")
        scripted.script.release()
        assert scripted.server.registry.started.wait(60)
        assert check(**env) == (0, "")


def test_it_says_what_to_set_when_nothing_answers():
    code, message = check(CARPOOL_HTTP_PORT=str(*free_ports(1)))
    assert code == 1
    assert "refused" in message
    assert "set HEALTHCHECK_URL" in message


def test_it_refuses_a_url_without_a_scheme():
    code, message = check(HEALTHCHECK_URL="127.0.0.1:1")
    assert code == 1
    assert "starts with http://" in message


class Ready(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/v2/health/ready" else 404)
        self.end_headers()


@needs("openssl")
def test_it_takes_a_certificate_for_another_name(tmp_path):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    options = "-x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=carpool.example"
    run("openssl", "req", *options.split(), "-keyout", key, "-out", certificate)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with HTTPServer(("127.0.0.1", 0), Ready) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert check(HEALTHCHECK_URL=f"https://127.0.0.1:{server.server_port}") == (0, "")
