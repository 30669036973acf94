"""The bound on repeats in the log. A test ends each period itself."""

import io
import logging

import pytest

from carpool_server.observability.logs import BoundedHandler


@pytest.fixture
def log():
    logger = logging.Logger("carpool_server.any")
    logger.addHandler(handler := BoundedHandler(io.StringIO()))
    logger.lines = lambda: handler.stream.getvalue().splitlines()
    logger.end_period = handler.end_period
    yield logger
    handler.close()


def test_a_flood_is_one_line_a_period_until_it_ends(log):
    def flood(count):
        for n in range(count):
            log.error("Caller %d is wrong", n)
        log.end_period()

    for count in (500, 7, 0, 1):
        flood(count)
    assert log.lines() == [
        *(f"Caller {n} is wrong" for n in range(20)),
        "Left out 480 more like this: Caller 499 is wrong",
        "Left out 7 more like this: Caller 6 is wrong",
        "Caller 0 is wrong",
    ]


def test_the_count_is_told_at_exit(log):
    for _ in range(21):
        log.warning("Again")
    log.handlers[0].close()
    assert log.lines()[20:] == ["Left out 1 more like this: Again"]


def test_many_models_files_and_debugging_are_not_repeats(log):
    for n in range(100):
        log.info("Model %s version %d loaded", "m", n)
        log.error("Model %s: broken", f"m{n}")
        log.warning("%s: odd", f"file{n}")
        log.debug("A request failed")
    assert len(log.lines()) == 400
