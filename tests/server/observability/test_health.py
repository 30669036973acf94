"""The two health routes."""

import threading
import urllib.error

import pytest

from carpool_server.serving import health
from support.scripted import HOLD, eventually, request, scripted_server
from support.servers import http_get

WELL = (200, 200, "")


def probes(scripted):
    """The status of liveness and of readiness, and the reason that the latter gives."""
    statuses, reason = [], ""
    for route in ("live", "ready"):
        try:
            http_get(scripted.server, f"/v2/health/{route}")
            statuses.append(200)
        except urllib.error.HTTPError as error:
            statuses.append(error.code)
            reason = error.read().decode().strip()
    return (*statuses, reason)


def test_a_loading_server_is_live_but_not_ready(tmp_path):
    with scripted_server(tmp_path, loaded=False) as scripted:
        assert probes(scripted) == (200, 503, "models are loading")
        scripted.script.may_load.set()
        assert scripted.server.registry.started.wait(60)
        assert probes(scripted) == WELL


def test_a_draining_server_is_live_but_not_ready(scripted):
    scripted.server.gateway.draining = True
    told = probes(scripted)
    scripted.server.gateway.draining = False
    assert told == (200, 503, "the server is shutting down")


@pytest.mark.parametrize("route", ["/v2/health/live", "/v2/health/ready", "/ping", "/health"])
def test_with_tokens_a_probe_names_no_model(tmp_path, monkeypatch, route):
    (tmp_path / "tokens").write_text("caller-secret-4f1c")
    with scripted_server(tmp_path, auth={"tokens_file": tmp_path / "tokens"}) as scripted:
        monkeypatch.setattr(health.cuda_faults, "ruins", ["model 'secret' has ruined the GPU"])
        with pytest.raises(urllib.error.HTTPError, match="503") as raised:
            http_get(scripted.server, route)
        assert b"secret" not in raised.value.read()
        assert "secret" in scripted.server.status.document(None)


def test_a_busy_model_is_no_fault(scripted):
    scripted.hold()
    assert probes(scripted) == WELL


def test_a_run_past_its_limit_fails_both_until_it_ends(tmp_path):
    with scripted_server(
        tmp_path, models={"m": {"execution": {"run_timeout_s": 0.01}}}
    ) as scripted:
        held = scripted.hold()
        eventually(
            lambda: probes(scripted) == (503, 503, "a run of model 'm' has taken over 0.01 s")
        )
        scripted.script.release()
        held.result()
        assert probes(scripted) == WELL


def test_so_does_a_step_of_a_sequence(tmp_path):
    model = {"execution": {"run_timeout_s": 0.01}, "sequence": {"idle_timeout_s": 600}}
    with scripted_server(tmp_path, models={"m": model}) as scripted:
        only_step = {"number": 1, "start": True, "end": True}
        held = scripted.stub.Run.future(request(HOLD, sequence=only_step))
        eventually(
            lambda: probes(scripted) == (503, 503, "a run of model 'm' has taken over 0.01 s")
        )
        scripted.script.release()
        held.result()
        assert probes(scripted) == WELL


def test_a_stuck_lane_fails_both_until_it_moves(tmp_path, monkeypatch):
    with scripted_server(tmp_path) as scripted, monkeypatch.context() as patch:
        gateway, may_go_on = scripted.server.gateway, threading.Event()
        submit = gateway.submit
        gateway.submit = lambda *arguments: may_go_on.wait(60) and submit(*arguments)
        patch.setattr(health, "_LANE_STALL_SECONDS", 0.01)
        assert probes(scripted) == WELL
        call = scripted.stub.Run.future(request(1))
        stuck = (503, 503, "the thread that takes gRPC requests has died or is stuck")
        eventually(lambda: probes(scripted) == stuck)
        may_go_on.set()
        call.result()
        eventually(lambda: probes(scripted) == WELL)
