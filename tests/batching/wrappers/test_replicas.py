from concurrent.futures import ThreadPoolExecutor

import pytest

from carpool_batching import Replicas
from support.sessions import PATIENCE, GatedSession, RecordingSession, floats


def test_a_copy_is_entered_only_as_often_as_it_is_listed():
    once, twice = GatedSession(), GatedSession()
    replicas = Replicas([once, twice, twice])
    with ThreadPoolExecutor(4) as callers:
        answers = [callers.submit(replicas.run, floats(2 * x)) for x in range(4)]
        freed, _, _ = once.next_run(), twice.next_run(), twice.next_run()
        freed.release()
        once.next_run()
        once.open()
        twice.open()
        assert [answer.result(PATIENCE)["y"].item() for answer in answers] == [2, 3, 4, 5]
    assert (len(once.calls), len(twice.calls)) == (2, 2)


def test_a_copy_that_raised_is_free_again():
    replicas = Replicas([RecordingSession()])
    with pytest.raises(TypeError):
        replicas.run({})
    assert replicas.run(floats(2))["y"] == 3


def test_every_copy_is_closed_even_if_one_raises():
    copies = [RecordingSession() for _ in range(3)]
    copies[1].close = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        Replicas(copies).close()
    assert [copy.closed for copy in copies] == [True, False, True]


def test_there_must_be_one():
    with pytest.raises(ValueError, match="at least one"):
        Replicas([])
