import gc
import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(params=[True, False], ids=["compiled", "python"])
def lane(request):
    """Runs a test on the compiled transport, which has a lane, and on the portable one."""
    return request.param


@pytest.fixture
def no_collector():
    """For what must be freed as its last reference goes, not when a cycle is next collected."""
    gc.disable()
    yield
    gc.enable()
