import pytest

from support.kserve import Triton, repository
from support.servers import serving


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    return repository(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="package")
def servers(models):
    """By whether their transport is the compiled one."""
    options = {"max_request_bytes": 2**21, "poll_interval_s": 0}
    with serving(models, **options) as fast, serving(models, lane=False, **options) as ordinary:
        yield {True: fast, False: ordinary}


@pytest.fixture
def server(servers):
    return servers[True]


@pytest.fixture
def grpc_client(servers, lane):
    with Triton(servers[lane], "grpc") as client:
        yield client


@pytest.fixture(params=["grpc", "http"])
def kind(request):
    return request.param


@pytest.fixture(
    params=[("grpc", True), ("grpc", False), ("http", True)], ids=["compiled", "python", "http"]
)
def triton(request, servers):
    kind, lane = request.param
    with Triton(servers[lane], kind) as client:
        yield client
