import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(params=[True, False], ids=["compiled", "python"])
def lane(request):
    """Runs a test on the compiled transport, which has a lane, and on the portable one."""
    return request.param
