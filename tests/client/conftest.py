import asyncio
import threading

import pytest

from carpool_client import AsyncClient, Client
from support.scripted import scripted  # noqa: F401


class Driven:
    """An `AsyncClient` or its map, behind the blocking interface, so that one test fits both."""

    def __init__(self, inner, loop):
        self._inner = inner
        self._loop = loop

    def __getattr__(self, name):
        return lambda *a, **k: self._wait(lambda: getattr(self._inner, name)(*a, **k))

    def _wait(self, start):
        async def call():
            return await start()

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    def map(self, *arguments, **options):
        return DrivenMap(self._wait(self._inner.map(*arguments, **options).__aenter__), self._loop)


class DrivenMap(Driven):
    def __iter__(self):
        return self

    def __next__(self):
        outputs = self._wait(lambda: anext(self._inner, None))
        if outputs is None:
            raise StopIteration
        return outputs

    def close(self):
        self.aclose()


@pytest.fixture
def lane():
    """The transports have tests of their own."""
    return True


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request):
    """Makes clients of each kind in turn, and closes them afterwards."""
    loop, clients = asyncio.new_event_loop(), []
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    async def make_async(address, options):
        return Driven(AsyncClient(address, **options), loop)

    def make(address, **options):
        if request.param == "blocking":
            clients.append(Client(address, **options))
        else:
            making = asyncio.run_coroutine_threadsafe(make_async(address, options), loop)
            clients.append(making.result())
        return clients[-1]

    yield make
    for client in clients:
        client.close()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def client(scripted, connect):  # noqa: F811
    return connect(scripted.address, retries=1)
