"""Which streams are open, within their limit and for as long as their tokens hold."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import TypeAlias

from carpool_batching import Code, SessionError
from carpool_server.settings import ServerSettings
from carpool_server.transports.budgets import StreamBudgets
from carpool_server.transports.calls import Endpoints, Hooks
from carpool_server.transports.errors import NotStarted

EndStream: TypeAlias = Callable[[SessionError], None]


class Admission:
    """Health's streams need no token, so they have their own limit, and crowd out no others."""

    def __init__(self, settings: ServerSettings, endpoints: Endpoints, hooks: Hooks) -> None:
        self._hooks = hooks
        self._probes = endpoints.probes
        self._max_streams = settings.max_open_streams
        self.budgets = StreamBudgets(max(settings.max_bytes_in_flight, settings.max_request_bytes))
        self._lock = threading.Lock()  # Guards the rest.
        self._streams: dict[object, tuple[str, str, EndStream]] = {}
        self._counts: Counter[bool] = Counter()  # By whether they are probes.

    def refusal(self, method: str, authorization: str) -> SessionError | None:
        refusal = self._hooks.guard(method, authorization) if self._hooks.guard else None
        if refusal:
            self._hooks.turned_away("token")
        return refusal

    def open_stream(
        self, stream: object, method: str, authorization: str, end: EndStream
    ) -> SessionError | None:
        """Unless it returns a refusal, `close_stream` must follow. Any thread may call `end`."""
        with self._lock:
            # Again, for a token that was revoked since the call was let in.
            if refusal := self.refusal(method, authorization):
                return refusal
            if self._counts[method in self._probes] < self._max_streams:
                self._counts[method in self._probes] += 1
                self._streams[stream] = method, authorization, end
                return None
        self._hooks.turned_away("streams")
        message = f"the server has {self._max_streams} streams open, which is its max_open_streams"
        return NotStarted(Code.UNAVAILABLE, message)

    def close_stream(self, stream: object) -> None:
        with self._lock:
            self._counts[self._streams.pop(stream)[0] in self._probes] -= 1

    def recheck_streams(self) -> None:
        """Ends those that would not be let in now."""
        with self._lock:
            streams = list(self._streams.values())
        for method, authorization, end in streams:
            if refusal := self.refusal(method, authorization):
                end(refusal)
