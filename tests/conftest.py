import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(params=[True, False], ids=["lane", "handlers"])
def lane(request):
    """Runs a test on the fast lane, and on the ordinary handlers that stand in for it."""
    return request.param
