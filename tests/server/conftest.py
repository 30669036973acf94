import pytest

from carpool_server.models.loading import attempts
from carpool_server.settings import writers


@pytest.fixture(autouse=True)
def no_pauses_for_writers(monkeypatch):
    """A test's writes are over before the server reads them."""
    monkeypatch.setattr(attempts, "QUIET_SECONDS", 0)
    monkeypatch.setattr(writers, "QUIET_SECONDS", 0)
    monkeypatch.setattr(writers, "EMPTY_SECONDS", 0)
