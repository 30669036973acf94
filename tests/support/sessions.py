"""Sessions that a test can watch and hold up, and callers that remember their answers."""

import threading
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from carpool_batching import (
    DEFAULT_OPTIONS,
    BatchingOptions,
    BatchingSession,
    Observer,
    PoolOptions,
    Result,
    RunOptions,
    Scheduler,
    Session,
    SessionError,
)
from support.clock import FakeClock

# How long to wait for what should happen at once. Only a failing test takes this long.
PATIENCE = 20


def half_plus_two(x):
    return {"y": x / 2 + 2}


def floats(*rows):
    """Feeds for `half_plus_two`."""
    return {"x": np.array(rows, np.float32)}


class Call(NamedTuple):
    feeds: dict
    fetches: tuple | None
    targets: tuple
    options: RunOptions
    thread: threading.Thread


class RecordingSession(Session):
    """Runs a function, and keeps a copy of each call."""

    def __init__(self, function=half_plus_two, spec=None):
        self.function = function
        self.spec = spec
        self.calls = []
        self.closed = False

    def run(self, feeds, fetches=None, targets=(), options=DEFAULT_OPTIONS):
        copies = {name: feed.copy() for name, feed in feeds.items()}
        call = Call(copies, fetches, targets, options, threading.current_thread())
        self.calls.append(call)
        self.entering(call)
        return self.function(**feeds)

    def entering(self, call):
        assert not self.closed

    def close(self):
        self.closed = True

    def fed(self, name="x"):
        """What each run was fed for one input, as lists."""
        return [call.feeds[name].tolist() for call in self.calls]

    @property
    def sizes(self):
        return [len(next(iter(call.feeds.values()))) for call in self.calls]


class Held(NamedTuple):
    call: Call
    gate: threading.Event

    def release(self):
        self.gate.set()


class GatedSession(RecordingSession):
    """Each run stays inside the model until the test releases it, or opens the gate for good."""

    def __init__(self, function=half_plus_two, spec=None):
        super().__init__(function, spec)
        self._arrivals = SimpleQueue()
        self._gates = []
        self._open = False

    def entering(self, call):
        gate = threading.Event()
        self._gates.append(gate)
        self._arrivals.put(Held(call, gate))
        assert self._open or gate.wait(PATIENCE)
        super().entering(call)

    def next_run(self):
        """Waits for a run to enter the model."""
        return self._arrivals.get(timeout=PATIENCE)

    def open(self):
        self._open = True
        for gate in self._gates:
            gate.set()


class RecordingObserver(Observer):
    def __init__(self):
        self.runs, self.drops = [], []

    def on_run(self, report):
        self.runs.append(report)

    def on_drop(self, reason):
        self.drops.append(reason)


class Caller:
    """Submits one request. Looking at its outcome also checks that it had exactly one."""

    def __init__(self, session, feeds, fetches=None, targets=(), **options):
        self.outcomes = []
        self._answered = threading.Event()
        self.token = session.submit(
            feeds, fetches, targets, RunOptions(**options), on_done=self._on_done
        )

    def _on_done(self, outcome):
        self.outcomes.append(outcome)
        self._answered.set()

    @property
    def done(self):
        return bool(self.outcomes)

    def wait(self):
        assert self._answered.wait(PATIENCE)
        return self

    @property
    def result(self):
        (outcome,) = self.outcomes
        assert isinstance(outcome, Result), repr(outcome)
        return outcome

    @property
    def error(self):
        (outcome,) = self.outcomes
        assert isinstance(outcome, SessionError), repr(outcome)
        return outcome

    @property
    def y(self):
        return self.result["y"].tolist()


def threadless(clock=None):
    """A scheduler that runs nothing until it is stepped."""
    return Scheduler({"default": PoolOptions(0)}, clock=clock or FakeClock())


def drain(scheduler, pool="default"):
    while scheduler.step(pool):
        pass


class Rig:
    """A batching session on a threadless scheduler and a fake clock, with the fixed policy."""

    def __init__(self, function=half_plus_two, spec=None, *, signatures=None, **options):
        self.clock = FakeClock()
        self.scheduler = threadless(self.clock)
        self.model = RecordingSession(function, spec)
        self.observer = RecordingObserver()
        self.session = BatchingSession(
            self.model,
            BatchingOptions(**{"batch_timeout_ms": 0, **options}),
            signatures=signatures,
            scheduler=self.scheduler,
            observer=self.observer,
        )

    def submit(self, feeds, fetches=None, targets=(), **options):
        return Caller(self.session, feeds, fetches, targets, **options)

    def step(self):
        return self.scheduler.step()

    def drain(self):
        drain(self.scheduler)

    def serve(self, *requests):
        """Submits all the feeds, runs what is due, and returns their callers."""
        callers = [self.submit(feeds) for feeds in requests]
        self.drain()
        return callers
