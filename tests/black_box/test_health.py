"""Faults that only a restart mends turn every kind of health check red."""

import threading

import pytest

from support.black_box import black_box, probes, watch_health
from support.scripted import request, scripted_server
from support.sessions import PATIENCE

WELL, FAILING = (200, 200, "SERVING"), (503, 503, "NOT_SERVING")


def test_a_hung_model_is_red_until_it_returns_and_cannot_keep_the_server_from_exiting(tmp_path):
    config = "shutdown_grace_s = 0\nmodels.inline.execution.run_timeout_s = 0.05"
    hurry = "import carpool_server.server as it; it._UNLOAD_SECONDS = 0.1"
    with black_box(tmp_path, config, served=["inline"], prelude=hurry) as server:
        health = watch_health(server.channel)
        assert next(health) == "SERVING"
        with server.holding("inline"):
            assert next(health) == "NOT_SERVING"
            assert probes(server, server.channel) == FAILING
        assert next(health) == "SERVING"
        assert probes(server, server.channel) == WELL
        with server.holding("inline") as held:
            server.process.terminate()
            assert server.process.wait(PATIENCE) == 1
        assert held.answer() in ("UNAVAILABLE", "CANCELLED")
        assert "abandoned" in server.log()


def die(*_):
    raise SystemExit


# No request from outside can end these threads, so the server runs in this process.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("thread", ["lane", "pool"])
def test_a_dead_thread_is_red_and_the_server_still_stops(tmp_path, monkeypatch, thread):
    with scripted_server(tmp_path, shutdown_grace_s=0) as scripted:
        server, health = scripted.server, watch_health(scripted.channel)
        assert next(health) == "SERVING"
        # After this the lane has heard that the status was written, which the next one waits for.
        scripted.stub.Run(request(1), PATIENCE)
        with monkeypatch.context() as patch:
            if thread == "lane":
                patch.setattr(server.monitor.stalls.lane_lag, "observe", die)
            else:
                patch.setattr(server.scheduler, "_find_batch", die)
            call = scripted.stub.Run.future(request(1))
            assert next(health) == "NOT_SERVING"
        assert probes(server, scripted.channel) == FAILING
        stopping = threading.Thread(target=server.stop, daemon=True)
        stopping.start()
        stopping.join(PATIENCE)
        assert not stopping.is_alive()
        call.exception(PATIENCE)
