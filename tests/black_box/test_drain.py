"""What signals do to `carpool serve`."""

import signal
import socket

from benchmarks.harness.calls import WAYS_IN
from support.black_box import HOLD, black_box, have_ended, probes, watch_health
from support.scripted import OpenStream, eventually
from support.sessions import PATIENCE


def is_listening(address):
    host, _, port = address.rpartition(":")
    with socket.socket() as attempt:
        return attempt.connect_ex((host, int(port))) == 0


def test_sigterm_answers_all_that_was_accepted_and_exits_with_0(tmp_path):
    # Waiting out this grace, as for an idle stream or a health watch, would time the test out.
    with black_box(tmp_path, "shutdown_grace_s = 1000") as server:
        children, health = server.children(), watch_health(server.channel)
        assert (len(children), next(health)) == (1, "SERVING")
        with OpenStream(server.channel) as idle, server.holding() as held:
            direct = [server.send(way, n) for n, way in enumerate(WAYS_IN)]
            piped = [server.send(way, n, "chain") for n, way in enumerate(WAYS_IN)]
            server.wait_until_queued(2 * len(WAYS_IN))
            server.process.terminate()
            assert next(health) == "NOT_SERVING"
            assert idle.rest()[1].name == "UNAVAILABLE"
            eventually(lambda: not is_listening(server.grpc_address))
            eventually(lambda: not is_listening(server.http_address))
        assert held.answer() == 2 * HOLD
        assert [call.answer() for call in direct] == [2 * n for n in range(len(WAYS_IN))]
        assert [call.answer() for call in piped] == [n + 2 for n in range(len(WAYS_IN))]
        assert server.process.wait(PATIENCE) == 0
        assert have_ended(children)
        assert "WARNING" not in server.log()
        assert "ERROR" not in server.log()


def test_it_serves_unready_through_the_delay_and_a_second_signal_exits_at_once(tmp_path):
    with black_box(tmp_path, "drain_delay_s = 1000", served=["m"]) as server:
        children, health = server.children(), watch_health(server.channel)
        assert next(health) == "SERVING"
        server.process.terminate()
        assert next(health) == "NOT_SERVING"
        assert probes(server, server.channel) == (200, 503, "NOT_SERVING")
        assert [server.send(way, 4).answer() for way in WAYS_IN] == [8] * len(WAYS_IN)
        with server.holding() as held:
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(PATIENCE) == 128 + signal.SIGINT
            assert held.answer() == "UNAVAILABLE"
            eventually(lambda: have_ended(children))
