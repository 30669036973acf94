import pytest

from benchmarks.harness.calls import WAYS_IN
from support.black_box import black_box


@pytest.fixture(scope="session")
def _shared(tmp_path_factory):
    config = f"models.m.batching.max_queued_rows = {len(WAYS_IN)}"
    with black_box(tmp_path_factory.mktemp("black_box"), config) as server:
        yield server


@pytest.fixture
def server(_shared):
    """One process for many tests. `m` queues as many rows as there are ways in."""
    yield _shared
    assert _shared.send("Run", 21).answer() == 42, "the test left the server unwell"
