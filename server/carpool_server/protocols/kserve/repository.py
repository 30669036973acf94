"""Triton's repository calls. A model's name is only a key: never a path, and never code."""

from collections.abc import Collection, Iterator

from carpool_batching import Code, SessionError
from carpool_server.models.manager import ModelManager
from carpool_server.protocols.kserve.errors import unsupported
from carpool_server.serving.registry import ModelEntry, Registry, State


class Repository:
    """`load` and `unload` block until they are done."""

    def __init__(self, registry: Registry, manager: ModelManager, managed: bool) -> None:
        self._registry = registry
        self._manager = manager
        self._managed = managed

    def index(self, only_ready: bool) -> list[dict[str, str]]:
        return [
            {"name": name, "version": version, "state": state, "reason": reason}
            for name, entry in sorted(self._registry.entries.items())
            for version, state, reason in _states(entry)
            if state == "READY" or not only_ready
        ]

    def load(self, model: str, parameters: Collection[str]) -> None:
        self._check_managed()
        for name in parameters:
            if name == "config" or name.startswith("file:"):
                raise unsupported(
                    f"parameter {name[:200]!r} is not supported: a model and its settings come "
                    "only from the server's own sources"
                )
        self._manager.load(model)

    def unload(self, model: str) -> None:
        self._check_managed()
        self._manager.unload(model)

    def _check_managed(self) -> None:
        if not self._managed:
            raise SessionError(
                Code.PERMISSION_DENIED,
                "clients may not load or unload models; to allow it, put "
                "`model_management = true` in the server's --config file",
            )


def _states(entry: ModelEntry) -> Iterator[tuple[str, str, str]]:
    if not entry.statuses:
        yield "", "UNAVAILABLE" if entry.error else "LOADING", entry.error
    for number, status in sorted(entry.statuses_now().items()):
        if status.state is State.UNLOADED:
            yield str(number), "UNAVAILABLE", entry.error or "unloaded"
        elif status.state is State.SLEEPING:
            yield str(number), "READY", entry.error
        else:
            state = "UNAVAILABLE" if status.state is State.FAILED else status.state.name
            yield str(number), state, status.error or entry.error
