from queue import SimpleQueue

import numpy as np

from carpool_batching import BatchingOptions, Code, PoolOptions, QueuedSession, Scheduler, Session
from carpool_batching.scheduling import dispatcher
from carpool_batching.scheduling.alarms import Alarms
from support.sessions import PATIENCE


def test_an_earlier_alarm_overtakes_and_a_cleared_one_is_forgotten():
    alarms, rung = Alarms(), SimpleQueue()
    for _ in range(5000):
        alarms.clear(alarms.set(1e18, lambda: rung.put("late")))
    alarms.set(0, lambda: 1 / 0)
    alarms.set(0, lambda: rung.put("now"))
    assert rung.get(timeout=PATIENCE) == "now"
    assert len(alarms._times) < 2000


class Echo(Session):
    def run(self, feeds, fetches=None, targets=(), options=None):
        return feeds


def test_each_request_waits_its_own_time_in_the_queue(monkeypatch):
    now, alarms, outcomes = [0.0], [], []
    monkeypatch.setattr(dispatcher.ALARMS, "set", lambda *alarm: alarms.append(alarm) or 1)
    scheduler = Scheduler({"default": PoolOptions(threads=0)}, clock=lambda: now[0])
    session = QueuedSession(Echo(), BatchingOptions(queue_timeout_ms=4000), scheduler=scheduler)
    for now[0] in (0.0, 3.0):
        session.submit({"x": np.ones(1)}, on_done=outcomes.append)
    [(now[0], ring)] = alarms
    ring()
    assert ([error.code for error in outcomes], alarms[1][0]) == ([Code.UNAVAILABLE], 3)
    scheduler.step()
    assert outcomes[1]["x"] == 1
