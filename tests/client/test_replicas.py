"""Balancing and retries, through both clients."""

import contextlib
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from grpc import StatusCode

from carpool_batching import Code, SessionError
from carpool_client import Client, InternalError, InvalidArgument, Unavailable
from carpool_client import servers as replicas
from carpool_client.servers import DEFAULT_RETRIES, Deadline, Pause, Servers
from support.lasting import STATE, summing_onnx
from support.scripted import HOLD, RAISE, eventually, scripted_server
from support.servers import serving
from support.sessions import PATIENCE

FULL = SessionError(Code.UNAVAILABLE, "the queue is full")


@pytest.fixture
def lane():
    return False


@contextlib.contextmanager
def replica(tmp_path, name, **options):
    (tmp_path / name).mkdir()
    with scripted_server(tmp_path / name, **options) as scripted:
        yield scripted


@pytest.fixture
def pair(tmp_path):
    with replica(tmp_path, "a") as a, replica(tmp_path, "b") as b:
        yield a, b


def by_run(client, values, **options):
    return [client.run("m", {"x": [value]}, **options)["y"].item() for value in values]


def by_map(client, values, **options):
    with contextlib.closing(client.map("m", [{"x": [x]} for x in values], **options)) as results:
        return [out["y"].item() for out in results]


either_way = pytest.mark.parametrize("send", [by_run, by_map])


def refuse_first(scripted, count):
    """Only on the portable transport does every request pass `submit`."""
    gateway, refusals = scripted.server.gateway, iter(range(count))
    submit = gateway.submit

    def refusing(*given):
        if next(refusals, None) is not None:
            raise FULL
        return submit(*given)

    gateway.submit = mock.Mock(side_effect=refusing)
    return gateway.submit


@either_way
def test_requests_go_to_each_address_in_turn(pair, connect, send):
    assert send(connect([each.address for each in pair]), range(10)) == list(range(0, 20, 2))
    assert [len(each.script.seen) for each in pair] == [5, 5]


@either_way
def test_replicas_that_are_down_or_loading_go_unnoticed(scripted, tmp_path, connect, send):
    with replica(tmp_path, "loading", loaded=False) as loading:
        client = connect(f"unix:{tmp_path}/down, {loading.address}, {scripted.address}")
        assert send(client, range(30)) == list(range(0, 60, 2))


@either_way
def test_a_request_that_a_replica_drops_is_answered_by_another(tmp_path, connect, send):
    with replica(tmp_path, "a", shutdown_grace_s=0) as a, replica(tmp_path, "b") as b:
        b.script.release()
        client = connect([a.address, b.address])
        with ThreadPoolExecutor() as threads:
            answers = threads.submit(send, client, [HOLD, HOLD])
            a.script.wait_until_held()
            stopping = a.start_stopping()
            assert answers.result(PATIENCE) == [2 * HOLD] * 2
        a.script.release()
        stopping.join()


@either_way
def test_only_unavailable_is_retried_and_only_so_often(scripted, connect, send):
    for retries, refusals, attempts in [(0, 1, 1), (2, 9, 3)]:
        submit = refuse_first(scripted, refusals)
        with pytest.raises(Unavailable, match="the queue is full"):
            send(connect(scripted.address, retries=retries), [1])
        assert submit.call_count == attempts
        del scripted.server.gateway.submit
    client = connect(scripted.address)
    refuse_first(scripted, 2)
    assert send(client, [1]) == [2]
    with pytest.raises(InternalError):
        send(client, [RAISE])
    assert scripted.script.seen == [1, RAISE]


@either_way
def test_a_retry_keeps_the_callers_deadline(scripted, connect, send, monkeypatch):
    submit = refuse_first(scripted, 1)
    # To the client, the refusal takes 1,000 s.
    clock = mock.Mock(monotonic=lambda: time.monotonic() + 1000 * min(submit.call_count, 1))
    monkeypatch.setattr(replicas, "time", clock)
    assert send(connect(scripted.address), [1], timeout=3000) == [2]
    first, second = (call.args[2] for call in submit.call_args_list)
    assert first - second == pytest.approx(1000, abs=100)


def test_closing_a_map_cancels_its_retries(scripted, connect):
    scripted.hold()
    refuse_first(scripted, 1)
    results = connect(scripted.address).map("m", [None, {"x": [1]}])
    with pytest.raises(InvalidArgument):
        next(results)  # It starts the map, without waiting for the model.
    scripted.wait_until_queued(1)
    results.close()
    scripted.wait_until_queued(0)
    eventually(lambda: not [t for t in threading.enumerate() if t.name.startswith("carpool-map")])


def until_it_gives_up(monkeypatch, count, timeout, seconds_a_call=0.0):
    """On a fake clock: the replicas that are tried, and the pauses between."""
    clock, tried, pauses = mock.Mock(now=0.0), [], []
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(replicas, "time", clock)
    steps = Servers(count, DEFAULT_RETRIES).call("Run", b"", Deadline(timeout))
    step = next(steps)
    with contextlib.suppress(Unavailable):
        while True:
            if isinstance(step, Pause):
                pauses.append(step.seconds)
                clock.now += step.seconds
                step = next(steps)
            else:
                tried.append(step.replica)
                clock.now += seconds_a_call
                step = steps.throw(Unavailable(StatusCode.UNAVAILABLE, ""))
    return tried, pauses


def test_pauses_grow_have_jitter_and_come_only_between_rounds(monkeypatch):
    tried, pauses = until_it_gives_up(monkeypatch, 3, None)
    assert (sorted(tried[:3]), tried, len(pauses)) == ([0, 1, 2], tried[:3] * 7, 6)
    assert pauses[:5] == sorted(pauses[:5])
    assert 1.1 <= sum(pauses) <= 2.21
    assert pauses != until_it_gives_up(monkeypatch, 3, None)[1]


def test_retries_end_before_the_deadline_or_after_a_few_seconds(monkeypatch):
    assert 0.06 < sum(until_it_gives_up(monkeypatch, 1, 0.2)[1]) < 0.2
    assert len(until_it_gives_up(monkeypatch, 1, None, seconds_a_call=4)[0]) == 3


@contextlib.contextmanager
def name_server(records):
    """Answers every question for IPv4 addresses with `records`, as they are at the time."""

    def serve():
        while (asked := listener.recvfrom(512))[0]:
            query, sender = asked
            end = query.index(0, 12) + 5
            found = list(records) if query[end - 4 : end - 2] == b"\0\1" else []
            head = query[:2] + struct.pack(">5H", 0x8180, 1, len(found), 0, 0) + query[12:end]
            start = struct.pack(">3HIH", 0xC00C, 1, 1, 0, 4)
            listener.sendto(head + b"".join(start + socket.inet_aton(x) for x in found), sender)

    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            listener.sendto(b"", listener.getsockname())
            thread.join()


def test_a_new_record_of_a_name_gets_traffic_once_connections_age(tmp_path, connect):
    records = ["127.0.0.1"]
    with replica(tmp_path, "a", max_connection_age_s=0.2) as a, name_server(records) as dns:
        port = int(a.server.grpc_address.rpartition(":")[2])
        with replica(tmp_path, "b", host="127.0.0.2", port=port) as b:
            client = connect(f"dns://127.0.0.1:{dns}/models.test.:{port}", retries=0)
            assert (by_run(client, [1, 1]), b.script.seen) == ([2, 2], [])
            records.append("127.0.0.2")
            eventually(lambda: by_run(client, [1]) and b.script.seen)
            eventually(lambda: by_run(client, [7]) and 7 in a.script.seen and 7 in b.script.seen)


def test_a_sequence_stays_on_one_record_of_a_name(tmp_path):
    summing_onnx(tmp_path / "m" / "model.onnx")
    (tmp_path / "m" / "carpool.toml").write_text(STATE)
    with serving(tmp_path) as one, name_server(["127.0.0.1", "127.0.0.2"]) as dns:
        port = int(one.grpc_address.rpartition(":")[2])
        with (
            serving(tmp_path, host="127.0.0.2", port=port),
            Client(f"dns://127.0.0.1:{dns}/models.test.:{port}") as client,
            client.sequence("m") as call,
        ):
            assert [call.run({"x": [[1]]})["y"].item() for _ in range(20)] == [*range(1, 21)]
