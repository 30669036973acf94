"""How a request goes through a graph, and how it ends."""

import gc
import itertools
import random
import threading
import weakref

import numpy as np
import pytest

from carpool_batching import (
    BatchingOptions,
    CancellationToken,
    Code,
    Drop,
    GraphSession,
    InvalidInput,
    MapSession,
    PoolOptions,
    QueuedSession,
    Result,
    Scheduler,
    SessionClosed,
    SessionError,
    SessionSpec,
    TensorSpec,
)
from carpool_batching.graph import Argument, Callee, Graph, Node
from support.clock import FakeClock
from support.graphs import A_AND_B_TO_Y, ROWS, X_TO_Y, batched, chain, diamond, double, subtract
from support.sessions import (
    PATIENCE,
    Caller,
    GatedSession,
    RecordingObserver,
    RecordingSession,
    drain,
    floats,
    threadless,
)


def threaded(threads):
    return Scheduler({"default": PoolOptions(threads)})


def refuse(x):
    raise InvalidInput("too small")


class Diamond:
    """y = 2x - (x + 1)"""

    def __init__(self, scheduler=None, left=None, right=None):
        self.scheduler = scheduler or threadless()
        self.left = left or RecordingSession(double, X_TO_Y)
        self.right = right or RecordingSession(lambda x: {"y": x + 1}, X_TO_Y)
        self.join = RecordingSession(subtract, A_AND_B_TO_Y)
        self.models = (self.left, self.right, self.join)
        self.nodes = [batched(self.scheduler, model) for model in self.models]
        self.graph = diamond(*self.nodes)

    @property
    def runs(self):
        return [len(model.calls) for model in self.models]


@pytest.mark.parametrize(
    ("fetches", "targets", "expected", "runs"),
    [
        (None, (), {"y": [4], "left": [10], "right": [6], "x": [5]}, [1, 1, 1]),
        (["y", "left"], (), {"y": [4], "left": [10]}, [1, 1, 1]),
        (["right"], (), {"right": [6]}, [0, 1, 0]),
        (["x"], (), {"x": [5]}, [0, 0, 0]),
        (["x"], ["left"], {"x": [5]}, [1, 0, 0]),
        (["left"], ["join"], {"left": [10]}, [1, 1, 1]),
    ],
)
def test_only_what_is_needed_runs(fetches, targets, expected, runs):
    rig = Diamond()
    caller = Caller(rig.graph, floats(5), fetches, targets)
    drain(rig.scheduler)
    assert [(name, y.tolist()) for name, y in caller.result.items()] == list(expected.items())
    assert rig.runs == runs


def test_a_node_is_asked_only_for_the_outputs_that_are_read():
    spec = SessionSpec({"x": ROWS}, {"y": ROWS, "z": ROWS})
    scheduler, model = threadless(), RecordingSession(lambda x: {"y": x, "z": x}, spec)
    Caller(chain(batched(scheduler, model)), floats(1))
    drain(scheduler)
    assert list(model.calls[0].fetches) == ["y"]


@pytest.mark.parametrize(
    ("feeds", "fetches", "targets", "message"),
    [
        ({}, None, (), "input 'x' (float32[?]) is missing"),
        ({**floats(1), "z": [1]}, None, (), "unknown input 'z'"),
        ({"x": np.int32([1])}, None, (), "input 'x' has dtype int32, expected float32"),
        (floats([1]), None, (), "input 'x' has shape [1, 1], expected [?]"),
        (floats(1), ["z"], (), "unknown output 'z'"),
        (floats(1), ["y", "y"], (), "asked for twice"),
        (floats(1), None, ["z"], "unknown target 'z'; the nodes are 'join', 'left', 'right'"),
    ],
)
def test_a_bad_request_reaches_no_node(feeds, fetches, targets, message):
    rig = Diamond()
    error = Caller(rig.graph, feeds, fetches, targets).error
    assert (error.code, message in error.message) == (Code.INVALID_ARGUMENT, True)
    assert not rig.scheduler.step()


def test_requests_share_batches_with_each_other_and_with_direct_callers():
    rig = Diamond()
    callers = [Caller(rig.graph, floats(1, 2)), Caller(rig.graph, floats(3))]
    direct = Caller(rig.nodes[0], floats(9))
    drain(rig.scheduler)
    assert [caller.y for caller in (*callers, direct)] == [[0, 1], [2], [18]]
    assert [model.sizes for model in rig.models] == [[4], [3], [3]]


def test_independent_nodes_run_at_once():
    rig = Diamond(threaded(2), GatedSession(double, X_TO_Y), GatedSession(double, X_TO_Y))
    caller = Caller(rig.graph, floats(5))
    for held in [rig.left.next_run(), rig.right.next_run()]:
        held.release()
    assert caller.wait().y == [0]


def test_one_thread_runs_nested_graphs_with_mapped_and_split_nodes():
    scheduler = threaded(1)
    mapped = MapSession(RecordingSession(double, X_TO_Y), scheduler=scheduler)
    inner = chain(mapped, batched(scheduler, max_batch_size=2))
    join = batched(scheduler, RecordingSession(subtract, A_AND_B_TO_Y))
    outer = chain(diamond(chain(inner, inner), inner, join))
    callers = [Caller(outer, floats(n, 1, 2)) for n in range(20)]
    assert [caller.wait().y for caller in callers] == [[12 * n, 12, 24] for n in range(20)]


def test_nodes_may_have_schedulers_of_their_own():
    inner = chain(batched(None), batched(None))
    assert chain(batched(None), inner, scheduler=threadless()).run(floats(1))["y"].tolist() == [8]
    assert chain(inner, scheduler=threadless()).run(floats(1))["y"].tolist() == [4]


def test_a_long_chain_of_nodes_that_answer_at_once_needs_no_deep_stack():
    nodes = {"unused": Node(batched(threadless()), {"x": "x"})}
    same = GraphSession(Graph(arguments={"x": Argument()}, nodes=nodes, results={"y": "x"}))
    assert Caller(chain(*[same] * 1200), floats(7)).y == [7]


def test_tensors_pass_between_nodes_without_copies():
    seen = []

    def keep(x):
        seen.append(x)
        return {"y": x}

    scheduler, model = threadless(), RecordingSession(keep, X_TO_Y)
    model.shares_memory = False
    node, feeds = QueuedSession(model, scheduler=scheduler), floats(1, 2)
    caller = Caller(chain(node, node), feeds)
    drain(scheduler)
    assert [np.shares_memory(feeds["x"], x) for x in (*seen, caller.result["y"])] == [True] * 3


def test_a_tensor_is_freed_when_its_last_reader_is_done():
    made = []

    def fresh(x):
        made.append(weakref.ref(y := x + 1))
        return {"y": y}

    scheduler, model = threadless(), RecordingSession(fresh, X_TO_Y)
    model.shares_memory = False
    node = QueuedSession(model, scheduler=scheduler)
    caller = Caller(chain(node, node, node), floats(0))
    alive = []
    gc.disable()
    try:
        while scheduler.step():
            alive.append([ref() is not None for ref in made])
    finally:
        gc.enable()
    assert alive == [[True], [False, True], [False, False, True]]
    assert caller.y == [3]


def test_metadata_adds_up_the_nodes():
    clock = FakeClock()

    def slow(x):
        clock.advance(2)
        return {"y": x}

    scheduler, observer = threadless(clock), RecordingObserver()
    first, second = (batched(scheduler, RecordingSession(slow, X_TO_Y)) for _ in range(2))
    caller = Caller(chain(first, second, observer=observer), floats(1))
    clock.advance(1)
    scheduler.step()
    Caller(second, floats(1, 2, 3))
    clock.advance(4)
    scheduler.step()
    metadata = caller.result.metadata
    assert (metadata.queue_seconds, metadata.compute_seconds) == (5, 4)
    assert (metadata.cost_seconds, metadata.batch_size) == (2.5, 4)
    assert [(run.rows, run.seconds, run.failed) for run in observer.runs] == [(1, 9, False)]


def test_options_reach_every_node():
    clock = FakeClock()
    scheduler = Scheduler({"default": PoolOptions(0), "other": PoolOptions(0)}, clock=clock)
    model = RecordingSession(double, X_TO_Y)
    graph = chain(batched(scheduler, model), chain(batched(scheduler, model)))
    for n in (1, 2):
        options = {"deadline": clock() + n, "priority": n, "parameters": {"n": n}}
        Caller(graph, floats(1), pool="other", **options)
        drain(scheduler, "other")
        seen = [{key: getattr(call.options, key) for key in options} for call in model.calls[-2:]]
        assert seen == [options] * 2


def test_a_deadline_that_passes_between_nodes_ends_the_request():
    clock = FakeClock()
    scheduler, last = threadless(clock), RecordingSession(double, X_TO_Y)
    graph = chain(batched(scheduler), batched(scheduler, last))
    caller = Caller(graph, floats(1), deadline=clock() + 1)
    scheduler.step()
    clock.advance(1)
    drain(scheduler)
    assert (caller.error.code, last.calls) == (Code.DEADLINE_EXCEEDED, [])


def test_cancelling_takes_nested_nodes_out_of_their_queues():
    rig = Diamond()
    caller = Caller(chain(rig.graph), floats(1))
    caller.token.cancel()
    assert (caller.error.code, caller.error.message) == Drop.CANCELLED.value
    assert not rig.scheduler.step()


def test_a_request_that_is_already_cancelled_runs_nothing():
    rig, token = Diamond(), CancellationToken()
    token.cancel()
    assert Caller(rig.graph, floats(1), cancellation=token).error.code is Code.CANCELLED
    assert not rig.scheduler.step()


def test_a_failure_names_its_node_and_withdraws_the_others():
    rig = Diamond(left=RecordingSession(refuse, X_TO_Y), right=RecordingSession(refuse, X_TO_Y))
    caller = Caller(chain(rig.graph), floats(1))
    drain(rig.scheduler)
    failed = "left" if rig.left.calls else "right"
    assert caller.error.code is Code.INVALID_ARGUMENT
    assert caller.error.message == f"node 'n0': node '{failed}': too small"
    assert sum(rig.runs) == 1


def test_a_failure_waits_for_running_nodes_since_they_read_the_feeds():
    rig = Diamond(threaded(2), GatedSession(lambda x: 1 / 0, X_TO_Y), GatedSession(double, X_TO_Y))
    caller = Caller(rig.graph, floats(1))
    left, right = rig.left.next_run(), rig.right.next_run()
    left.release()
    rig.nodes[0].close()
    assert not caller.done
    right.release()
    assert caller.wait().error.code is Code.INTERNAL
    assert isinstance(caller.error.__cause__, ZeroDivisionError)
    assert not rig.join.calls


def test_a_full_node_refuses_the_request():
    scheduler = threadless()
    node = batched(scheduler, max_queued_rows=1)
    Caller(node, floats(1))
    error = Caller(chain(node), floats(1)).error
    assert (error.code, error.message) == (Code.UNAVAILABLE, "node 'n0': the queue is full")


@pytest.mark.parametrize("limit", [{"max_queued_rows": 2}, {"max_queued_bytes": 8}])
def test_requests_in_flight_are_bounded(limit):
    scheduler, observer = threadless(), RecordingObserver()
    graph = chain(batched(scheduler), options=BatchingOptions(**limit), observer=observer)
    alone = Caller(graph, floats(1, 2, 3))
    drain(scheduler)
    *fitting, refused = [Caller(graph, floats(n)) for n in range(3)]
    drain(scheduler)
    assert [caller.y for caller in (alone, *fitting)] == [[2, 4, 6], [0], [2]]
    assert (refused.error.code, observer.drops) == (Code.UNAVAILABLE, [Drop.QUEUE_FULL])


def test_closing_answers_what_was_accepted_and_leaves_the_nodes_open():
    scheduler, model = threaded(1), GatedSession(double, X_TO_Y)
    last = batched(scheduler)
    graph = chain(batched(scheduler, model), last)
    caller = Caller(graph, floats(1))
    held = model.next_run()
    answered_first = []
    closing = threading.Thread(target=lambda: (graph.close(), answered_first.append(caller.done)))
    closing.start()
    while not isinstance(next(iter(_refusal(graph)), None), SessionClosed):
        pass
    held.release()
    closing.join(PATIENCE)
    assert (answered_first, caller.y) == ([True], [4])
    assert last.run(floats(1))["y"].tolist() == [2]


def _refusal(graph):
    caller = Caller(graph, floats(0))
    caller.token.cancel()
    return caller.outcomes


def test_a_callback_cannot_close_the_graph_and_may_raise(caplog):
    rig = Diamond()
    rig.graph.submit(floats(1), on_done=lambda _: rig.graph.close())
    other = Caller(rig.graph, floats(1))
    drain(rig.scheduler)
    assert "so they cannot call it" in caplog.text
    assert other.y == [0]
    rig.graph.close()


def test_aborting_fails_the_requests_in_flight():
    rig = Diamond()
    caller = Caller(rig.graph, floats(1))
    rig.graph.abort()
    assert (caller.error.code, caller.error.message) == Drop.ABORTED.value
    assert isinstance(Caller(rig.graph, floats(1)).error, SessionClosed)
    assert not rig.scheduler.step()


def test_every_request_ends_once_amid_failures_and_cancellations():
    def picky(x):
        return refuse(x) if (x % 7 == 0).any() else {"y": x + 1}

    rig, chance = Diamond(threaded(3), right=RecordingSession(picky, X_TO_Y)), random.Random(0)
    graph, callers = chain(rig.graph), []
    for n in range(600):
        callers.append(Caller(graph, floats(n)))
        if n % 3 == 0:
            chance.choice(callers[-20:]).token.cancel()
    graph.close()
    for n, caller in enumerate(callers):
        (outcome,) = caller.outcomes
        if not isinstance(outcome, Result) and outcome.code is Code.CANCELLED:
            assert caller.token.cancelled
        elif n % 7 == 0:
            assert caller.error.message == "node 'n0': node 'right': too small"
        else:
            assert caller.y == [n - 1]


class Slot:
    """A place whose session can be swapped, as a model's version is."""

    def __init__(self, session):
        self.session = session

    def __call__(self):
        return self.session


def test_a_node_follows_a_swap_and_lets_go_of_the_old_session():
    scheduler = threadless()
    slot = Slot(batched(scheduler))
    graph, old = chain(slot), weakref.ref(slot.session)
    before = Caller(graph, floats(1))
    slot.session.close()
    slot.session = batched(scheduler, RecordingSession(lambda x: {"y": -x}, X_TO_Y))
    after = Caller(graph, floats(1))
    drain(scheduler)
    gc.collect()
    assert (before.y, after.y, old()) == ([2], [-1], None)


def test_a_node_that_closed_since_the_look_up_is_looked_up_again():
    scheduler, heard = threadless(), []
    old, new = batched(scheduler), batched(scheduler)
    found = itertools.chain([old, old], itertools.repeat(new))
    graph = chain(
        lambda: Callee(next(found), lambda outcome, _: heard.append(outcome)), scheduler=scheduler
    )
    old.close()
    caller = Caller(graph, floats(1))
    drain(scheduler)
    assert (caller.y, [type(outcome) for outcome in heard]) == ([2], [Result])
    new.close()
    error = Caller(graph, floats(1)).error
    assert (error.code, error.message) == (Code.UNAVAILABLE, "node 'n0': the session is closed")
    assert not isinstance(error, SessionClosed), "part of the request may have run"


WHOLE = TensorSpec("int64", (None,))


@pytest.mark.parametrize(
    ("place", "spec", "function", "message"),
    [
        (0, SessionSpec({"z": ROWS}, {"y": ROWS}), double, "node 'n0' has no input 'x'"),
        (0, SessionSpec({"x": WHOLE}, {"y": ROWS}), double, "node 'n0': input 'x' takes int64[?]"),
        (0, SessionSpec({"x": ROWS}, {"z": ROWS}), double, "output 'y' of node 'n0', which has"),
        (
            0,
            SessionSpec({"x": ROWS}, {"y": WHOLE}),
            lambda x: {"y": x.astype(np.int64)},
            "takes float32[?], but output 'y' of node 'n0' is int64[?]",
        ),
        (
            1,
            SessionSpec({"x": ROWS}, {"y": WHOLE}),
            lambda x: {"y": x.astype(np.int64)},
            "result 'y' should be float32[?], but output 'y' of node 'n1' is int64[1]",
        ),
    ],
)
def test_a_swap_that_does_not_fit_names_the_node(place, spec, function, message):
    scheduler = threadless()
    slots = [Slot(batched(scheduler)), Slot(batched(scheduler))]
    graph = chain(*slots)
    slots[place].session = batched(scheduler, RecordingSession(function, spec))
    caller = Caller(graph, floats(1))
    drain(scheduler)
    assert caller.error.code is Code.FAILED_PRECONDITION
    assert message in caller.error.message


def test_input_past_a_nodes_bound_is_the_callers_fault():
    spec = SessionSpec({"x": TensorSpec("float32", (None,), max_shape=(1,))}, {"y": ROWS})
    error = Caller(chain(batched(threadless(), RecordingSession(double, spec))), floats(1, 2)).error
    assert error.code is Code.INVALID_ARGUMENT
    assert error.message.startswith("node 'n0': input 'x' has shape [2], expected at most 1")


def test_a_look_up_that_raises_fails_only_that_request():
    slot = Slot(batched(threadless()))
    graph = chain(slot)
    del slot.session
    assert Caller(graph, floats(1)).error.code is Code.INTERNAL
    graph.close()


def test_a_cycle_that_a_swap_closes_is_refused():
    slot = Slot(batched(threadless()))
    inner = chain(slot)
    slot.session = chain(inner)
    with pytest.raises(SessionError, match="node 'n0': node 'n0': graphs call each other"):
        inner.run(floats(1))


def test_nesting_is_bounded():
    graph = batched(threaded(1))
    for _ in range(32):
        graph = chain(graph)
    assert graph.run(floats(1))["y"].tolist() == [2]
    with pytest.raises(SessionError, match="graphs nest more than 32 deep"):
        chain(graph).run(floats(1))
