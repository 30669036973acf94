"""A request that may have changed a model's state is never run again."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from carpool_batching import Code, SessionError
from carpool_client import Unavailable
from support.command_line import carpool
from support.scripted import HOLD, eventually, scripted_server
from support.sessions import PATIENCE

PIPELINE = '[graph]\narguments = ["x"]\nnodes.m.inputs.x = "x"\nresults.y = "m.y"'


@contextlib.contextmanager
def replica(folder, **options):
    (folder / "pipe").mkdir(parents=True)
    (folder / "pipe/carpool.toml").write_text(PIPELINE)
    options |= {"shutdown_grace_s": 0, "poll_interval_s": 0}
    with scripted_server(folder, folder / "pipe", **options) as scripted:
        scripted.folder = folder
        yield scripted


@pytest.fixture
def pair(tmp_path):
    with replica(tmp_path / "a") as a, replica(tmp_path / "b") as b:
        yield a, b


def make_stateful(*replicas):
    for each in replicas:
        settings = each.folder / "m/carpool.toml"
        settings.write_text(settings.read_text().replace("isolation", "stateful = true, isolation"))
        each.server.manager.load("m")


def by_run(client, model, x):
    return client.run(model, {"x": [x]})["y"].item()


def by_map(client, model, x):
    with contextlib.closing(client.map(model, [{"x": [x]}])) as results:
        return next(results)["y"].item()


either_way = pytest.mark.parametrize("send", [by_run, by_map])


def stop_whichever_holds(pair, call):
    """The result of `call`, whose request loses its server in the middle of the run."""

    def stop():
        eventually(lambda: runs(pair))
        holder, other = sorted(pair, key=lambda each: not each.script.seen)
        other.script.release()
        return holder.start_stopping()

    with ThreadPoolExecutor() as threads:
        stopping = threads.submit(stop)
        try:
            return call()
        finally:
            for each in pair:
                each.script.release()
            stopping.result(PATIENCE).join()


def runs(pair):
    return [value for each in pair for value in each.script.seen]


@either_way
@pytest.mark.parametrize("model", ["m", "pipe"])
def test_a_request_that_started_is_not_sent_to_another_replica(pair, connect, send, model):
    make_stateful(*pair)
    client = connect([each.address for each in pair])
    assert client.describe(model).signatures["serving_default"].stateful
    with pytest.raises(Unavailable, match="was not run again") as raised:
        stop_whichever_holds(pair, lambda: send(client, model, HOLD))
    assert (raised.value.may_have_run, runs(pair)) == (True, [HOLD])


@pytest.mark.parametrize("model", ["m", "pipe"])
def test_a_model_that_became_stateful_since_it_was_described(pair, connect, model):
    client = connect([each.address for each in pair])
    assert not client.describe(model).signatures["serving_default"].stateful
    make_stateful(*pair)
    with pytest.raises(Unavailable, match="was not run again"):
        stop_whichever_holds(pair, lambda: by_run(client, model, HOLD))
    assert runs(pair) == [HOLD]


def test_carpool_run_reports_such_a_row(pair, tmp_path):
    make_stateful(*pair)
    (tmp_path / "in.json").write_text(f"[{HOLD}]")
    flags = ["--output", tmp_path / "o.json", "--server", ",".join(each.address for each in pair)]
    result = stop_whichever_holds(pair, lambda: carpool("run", "m", tmp_path / "in.json", *flags))
    assert ("was not run again" in result.stderr, runs(pair)) == (True, [HOLD])


@either_way
@pytest.mark.parametrize("lane", [True, False])
def test_a_request_that_never_started_is_retried(tmp_path, connect, send, lane):
    with replica(tmp_path / "a", lane=lane) as draining, replica(tmp_path / "b") as well:
        make_stateful(draining, well)
        draining.server.gateway.draining = True
        client = connect([f"unix:{tmp_path}/down", draining.address, well.address])
        # Without this, the client would pass over the two after their first failure.
        replicas = getattr(client, "_inner", client)._replicas
        replicas.shun = lambda _: None
        assert [send(client, "m", x) for x in range(6)] == [0, 2, 4, 6, 8, 10]
        assert well.script.seen == [0, 1, 2, 3, 4, 5]


@either_way
def test_unavailable_from_inside_a_run_is_not_taken_for_a_refusal(tmp_path, connect, send):
    with replica(tmp_path / "a") as only:
        make_stateful(only)
        run = only.script.run

        def run_and_fail(x):
            run(x)
            raise SessionError(Code.UNAVAILABLE, "the queue is full")

        only.script.run = run_and_fail
        with pytest.raises(Unavailable, match="was not run again"):
            send(connect(only.address), "m", 1)
        assert only.script.seen == [1]
