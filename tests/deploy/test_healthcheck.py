"""The image's health check, run as the image runs it."""

import subprocess
import sys

from support.certificates import Authority
from support.programs import DEPLOY, free_ports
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


def test_it_needs_no_credentials_under_mutual_tls(tmp_path):
    authority = Authority(tmp_path)
    cert, key = authority.issue("carpool.example")
    tls = {"cert": cert, "key": key, "client_ca": authority.cert}
    with scripted_server(tmp_path, tls=tls) as scripted:
        assert check(HEALTHCHECK_URL=f"https://{scripted.server.http_address}") == (0, "")
