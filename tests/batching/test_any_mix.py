"""Whatever else is going on, each caller gets exactly what it would get alone."""

import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool_batching import (
    BatchingOptions,
    BatchingSession,
    Code,
    PoolOptions,
    Result,
    Scheduler,
)
from carpool_batching.core.dtypes import NUMPY_DTYPES
from support.sessions import Caller, RecordingSession, Rig

POISON = -7
DTYPES = ["int8", "int64", "float16", "float32", "bfloat16", "complex64"]


def model(x, tag):
    """Rows are independent, and padding with 0 changes only the padded places of `double`."""
    if (x == POISON).any():
        raise ValueError(f"poison among {sorted(set(tag))}")
    x += x
    return {"double": x, "filled": (x != 0).reshape(len(x), -1 if len(x) else 0).sum(1), "tag": tag}


class Request(NamedTuple):
    shape: tuple
    dtype: str
    fetches: tuple
    poisoned: bool
    priority: int
    seconds: float | None = None

    def feeds(self, number):
        values = np.random.default_rng(number).integers(1, 60, self.shape)
        if self.poisoned:
            values.flat[-1:] = POISON
        tags = np.array([f"caller {number}"] * self.shape[0], object)
        return {"x": values.astype(NUMPY_DTYPES[self.dtype]), "tag": tags}

    def check(self, number, caller, excuses):
        """`excuses` are the codes of what may have kept this request from running."""
        (outcome,) = caller.outcomes
        if not isinstance(outcome, Result) and outcome.code in excuses:
            return
        try:
            alone = model(**self.feeds(number))
        except ValueError as error:
            expected = f"the model raised ValueError: {error}"
        else:
            assert list(caller.result) == list(self.fetches or alone)
            for name, array in caller.result.items():
                np.testing.assert_array_equal(array, alone[name], strict=True)
            return
        assert caller.error.message == expected


TRAILING = [(2,), (2,), (3,), (1,), (0,), (2, 2), (1, 3)]
FETCHES = [(), (), (), ("tag", "double"), ("double", "tag"), ("filled",)]
requests = st.builds(
    Request,
    shape=st.builds(
        lambda rows, trailing: (rows, *trailing),
        st.sampled_from([1, 1, 1, 2, 3, 0, 9, 20]),
        st.sampled_from(TRAILING),
    ),
    dtype=st.sampled_from(["float32"] * 8 + DTYPES),
    fetches=st.sampled_from(FETCHES),
    poisoned=st.sampled_from([False] * 4 + [True]),
    priority=st.sampled_from([0, 0, 1, -1]),
    seconds=st.sampled_from([None] * 4 + [1, 3]),
)
# A request is submitted, a number cancels an earlier one, and a word names what else happens.
events = st.one_of(
    st.lists(requests, min_size=1, max_size=8),
    st.integers(0, 50),
    st.sampled_from(["step", "wait"]),
)
options = st.builds(
    lambda sizes, allowed, padded, **rest: {
        "max_batch_size": sizes[-1],
        "allowed_batch_sizes": sizes if allowed else (),
        **({"pad": {"x": 0}, "trim": {"double": "x"}} if padded else {}),
        **rest,
    },
    sizes=st.sampled_from([(2, 5, 8), (16,), (1, 3), (1,)]),
    allowed=st.booleans(),
    padded=st.booleans(),
    batch_timeout_ms=st.sampled_from([0, None, 1500]),
    max_batch_bytes=st.sampled_from([2**20, 2**20, 64]),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(options, st.lists(events, min_size=3, max_size=12), st.sampled_from([False] * 3 + [True]))
def test_any_mix_of_requests(options, events, aborted):
    rig, sent = Rig(model, **options), []
    for event in events:
        if event == "step":
            rig.step()
        elif event == "wait":
            rig.clock.advance(1)
        elif isinstance(event, list):
            for request in event:
                deadline = request.seconds and rig.clock() + request.seconds
                how = {"deadline": deadline, "priority": request.priority}
                caller = rig.submit(request.feeds(len(sent)), request.fetches, **how)
                sent.append((request, caller, deadline, set()))
        elif sent:
            _, caller, _, excuses = sent[event % len(sent)]
            if not caller.done:
                caller.token.cancel()
                assert caller.error.code in (Code.CANCELLED, Code.DEADLINE_EXCEEDED)
                excuses.add(Code.CANCELLED)
    if aborted:
        for _, caller, _, excuses in sent:
            excuses.update([] if caller.done else [Code.UNAVAILABLE])
        rig.session.abort()
    rig.session.close()

    for number, (request, caller, deadline, excuses) in enumerate(sent):
        if deadline and deadline <= rig.clock():
            excuses.add(Code.DEADLINE_EXCEEDED)
        request.check(number, caller, excuses)
    allowed = options["allowed_batch_sizes"] or range(options["max_batch_size"] + 1)
    assert set(rig.model.sizes) <= {0, *allowed}
    assert rig.session.queued_rows() == 0


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def call_repeatedly(sessions, seed, halfway):
    """Waits for most of its answers, so that a lost wake-up shows."""
    chance, sent = random.Random(seed), []
    for turn in range(120):
        shape = (chance.choice([1, 1, 2, 11]), *chance.choice(TRAILING[:4]))
        request = Request(shape, "float32", (), chance.random() < 0.05, chance.choice([0, 0, 1]))
        number, pool = 1000 * seed + turn, chance.choice([None, None, "other"])
        session = chance.choice(sessions)
        caller = Caller(session, request.feeds(number), priority=request.priority, pool=pool)
        excuses = {Code.UNAVAILABLE} if session is sessions[0] else set()
        if chance.random() < 0.15:
            caller.token.cancel()
            excuses.add(Code.CANCELLED)
        if chance.random() < 0.7:
            caller.wait()
        if turn == 60:
            halfway.set()
        sent.append((request, number, caller, excuses))
    return [(request, number, caller.wait(), excuses) for request, number, caller, excuses in sent]


@pytest.mark.usefixtures("eager_switching")
@pytest.mark.parametrize("ending", ["close", "abort"])
@pytest.mark.parametrize("timeout", [None, 0.2], ids=["learned", "fixed"])
def test_many_threads_while_one_session_shuts_down(timeout, ending):
    scheduler = Scheduler({"default": PoolOptions(3), "other": PoolOptions(1)})
    options = BatchingOptions(
        max_batch_size=4, batch_timeout_ms=timeout, pad={"x": 0}, trim={"double": "x"}
    )
    models, halfway = [RecordingSession(model) for _ in range(3)], threading.Event()
    sessions = [
        BatchingSession(each, options, scheduler=scheduler, instances=instances)
        for each, instances in zip(models, (2, 1, 3), strict=True)
    ]
    with ThreadPoolExecutor(6) as clients:
        calls = [clients.submit(call_repeatedly, sessions, seed, halfway) for seed in range(6)]
        halfway.wait(60)
        getattr(sessions[0], ending)()
    assert scheduler.dead_threads() == []
    for session in sessions:
        session.close()
    for call in calls:
        for request, number, caller, excuses in call.result():
            request.check(number, caller, excuses)
    assert not any(call.thread.is_alive() for each in models for call in each.calls)
