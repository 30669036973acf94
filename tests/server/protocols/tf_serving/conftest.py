import pytest

from support.servers import serving
from support.tf_serving import join_signatures, repository, stub_for


@pytest.fixture(scope="package")
def servers(tmp_path_factory):
    """By whether their transport is the compiled one."""
    models = repository(tmp_path_factory.mktemp("models"))
    options = {"max_request_bytes": 2**20, "poll_interval_s": 0}
    with serving(models, **options) as fast, serving(models, lane=False, **options) as ordinary:
        for server in (fast, ordinary):
            join_signatures(server, "both", r="regressor", c="classifier", m="misshapen", h="half")
        yield {True: fast, False: ordinary}


@pytest.fixture
def server(servers):
    return servers[True]


@pytest.fixture
def stub(servers, lane):
    with stub_for(servers[lane]) as connected:
        yield connected
