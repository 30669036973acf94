"""All that a protocol sees of a transport, and all that a transport sees of a protocol."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import TypeAlias

from aiohttp.web import Response, RouteDef
from google.protobuf.descriptor import ServiceDescriptor

from carpool_batching import CancellationToken, SessionError

# A deadline further off than this is grpcio's way to say that there is none.
FOREVER_SECONDS = 1e9


class Call(ABC):
    """A gRPC call with one reply. Any thread may answer it, once, and is never blocked."""

    __slots__ = ()

    deadline: float
    """In seconds of `time.monotonic`; infinity if there is none."""

    @abstractmethod
    def reply(self, payload: bytes) -> None: ...

    @abstractmethod
    def fail(self, error: SessionError) -> None: ...


class Stream(ABC):
    """A gRPC call with many messages each way. Any thread may use it, and is never blocked.

    Reading only when there is room and writing only after `on_written` gives back-pressure.
    """

    deadline: float

    @abstractmethod
    def read(self) -> None:
        """Asks for one `on_message` or `on_end`. Only one read may be outstanding."""

    @abstractmethod
    def write(self, payload: bytes) -> None:
        """Only one write may be outstanding."""

    @abstractmethod
    def finish(self, error: SessionError | None = None) -> None:
        """Ends the call, after the outstanding write if there is one. A repeat does nothing."""


class StreamListener(ABC):
    """Hears what happens on a stream, on any thread, even two at once. It must not block.

    If a method raises `SessionError`, the stream finishes with it.
    """

    @abstractmethod
    def on_message(self, payload: bytes) -> None:
        """The first read is made by the transport. Each later one must be asked for."""

    @abstractmethod
    def on_end(self) -> None:
        """The caller will send nothing more."""

    @abstractmethod
    def on_written(self) -> None: ...

    @abstractmethod
    def on_drain(self) -> None:
        """The server is stopping: answer what has been accepted, then finish."""

    @abstractmethod
    def on_closed(self) -> None:
        """The call is over, for whatever reason. Cancel what is still in flight."""


# Must not block. It either raises `SessionError` or sees to it that the call is answered. What it
# returns is cancelled if the caller goes away.
UnaryHandler: TypeAlias = Callable[[Call, bytes], CancellationToken | None]
StreamHandler: TypeAlias = Callable[[Stream], StreamListener]
# Has a thread to itself, so it may block. It returns the reply or raises `SessionError`.
ColdHandler: TypeAlias = Callable[[bytes], bytes]
# From a method's path or a route's pattern, and the `authorization` header, to why the call is
# refused, if it is. Must not block.
Guard: TypeAlias = Callable[[str, str], SessionError | None]


@dataclass(frozen=True, kw_only=True)
class Endpoints:
    """What one protocol serves. gRPC methods are keyed by their path, `/package.Service/Name`."""

    hot: Mapping[str, UnaryHandler] = field(default_factory=dict)
    streams: Mapping[str, StreamHandler] = field(default_factory=dict)
    cold: Mapping[str, ColdHandler] = field(default_factory=dict)
    services: Sequence[ServiceDescriptor] = ()
    """For reflection and health."""
    http: Sequence[RouteDef] = ()
    probes: Set[str] = frozenset()
    """The methods and route patterns that answer anyone."""
    sign_in_pages: Set[str] = frozenset()
    """The routes whose page holds no data and asks for a token, so it goes with their 401."""
    management: Set[str] = frozenset()
    """The methods and route patterns that change what is served."""
    refusals: Mapping[str, Callable[[SessionError], Response]] = field(default_factory=dict)
    """For routes whose clients expect errors of their own shape, how to refuse a token."""

    @staticmethod
    def union(parts: Sequence["Endpoints"]) -> "Endpoints":
        return Endpoints(
            hot={path: handler for part in parts for path, handler in part.hot.items()},
            streams={path: handler for part in parts for path, handler in part.streams.items()},
            cold={path: handler for part in parts for path, handler in part.cold.items()},
            services=[service for part in parts for service in part.services],
            http=[route for part in parts for route in part.http],
            probes={path for part in parts for path in part.probes},
            sign_in_pages={path for part in parts for path in part.sign_in_pages},
            management={path for part in parts for path in part.management},
            refusals={path: shape for part in parts for path, shape in part.refusals.items()},
        )
