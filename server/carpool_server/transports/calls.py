"""All that a protocol sees of a transport, and all that a transport sees of a protocol."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, Self, TypeAlias

from aiohttp.web import Response, RouteDef
from google.protobuf.descriptor import ServiceDescriptor

from carpool_batching import CancellationToken, SessionError
from carpool_batching.core.layout import Buffer
from carpool_server.transports.budgets import StreamBudgets

Headers: TypeAlias = Sequence[tuple[str, str]]
# Of a request: fixed bytes; a tensor's place in the layout with its length, or with its dtype and
# nesting in JSON; or the id, as its length, or as None for the inside of a JSON string.
Piece: TypeAlias = bytes | tuple[int, int] | tuple[int, str, Sequence[int]] | int | None
# Of a reply: fixed bytes; each caller's share of a buffer, raw or as JSON with a dtype and a shape;
# or the caller's id, if it gave one, after a protobuf tag or between two texts.
ReplyPart: TypeAlias = (
    bytes | tuple[Buffer] | tuple[Buffer, str, Sequence[int]] | int | tuple[bytes, bytes]
)


class Callers(Protocol):
    """Those who sent the requests of a bundle, in order. Any thread may answer them, once."""

    def __len__(self) -> int: ...

    def cut(self, count: int) -> Self:
        """Takes out the first of them."""

    def any_gone(self) -> bool: ...

    def ids(self) -> list[bytes]: ...

    def headers(self, name: str) -> list[str]:
        """Each one's header or metadata of this name, or an empty text."""

    def reply(
        self, parts: Sequence[ReplyPart], http: tuple[int, Headers] | None = None
    ) -> None: ...

    def fail(self, code: int, message: str, trailers: Headers) -> None:
        """For gRPC. An HTTP error is a reply."""


# Gets callers, their tensors end to end, and their rising deadlines if any has one. It must not
# block, and sees to it that all are answered.
BundleHandler: TypeAlias = Callable[[Callers, Sequence[Buffer], Sequence[float] | None], None]


class Lesson(NamedTuple):
    """Tells a transport to give the requests that are made of `pieces` to `handler`, in bundles."""

    handler: BundleHandler
    tensors: int
    pieces: Sequence[Piece]
    late: tuple[float, int, bytes] | None = None
    """For HTTP: the seconds that a request has, and the status and the JSON that it then gets."""


Teach: TypeAlias = Callable[[Lesson], None]


class Call(ABC):
    """A gRPC call with one reply. Any thread may answer it, once, and is never blocked."""

    __slots__ = ()

    deadline: float
    """In seconds of `time.monotonic`; infinity if there is none."""
    teach: Teach | None = None
    """Set if the transport can learn requests like this one."""

    @abstractmethod
    def header(self, name: str) -> str:
        """Its metadata of this name, or an empty text."""

    @abstractmethod
    def reply(self, payload: bytes) -> None: ...

    def reply_with(self, pieces: Sequence[Buffer]) -> None:
        """For a transport that can join them without the GIL."""
        self.reply(b"".join(pieces))

    @abstractmethod
    def fail(self, error: SessionError) -> None: ...


class Stream(ABC):
    """A gRPC call with many messages each way. Any thread may use it, and is never blocked.

    Reading only when there is room and writing only after `on_written` gives back-pressure.
    """

    deadline: float
    budgets: StreamBudgets

    @abstractmethod
    def header(self, name: str) -> str:
        """Its metadata of this name, or an empty text."""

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
    uncommon_headers: Set[str] = frozenset()
    """A request that has one of these, in lower case, always goes to its handler by itself."""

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
            uncommon_headers={name for part in parts for name in part.uncommon_headers},
        )


@dataclass(frozen=True, kw_only=True)
class Hooks:
    """What a transport asks and tells the server. None of them may block."""

    guard: Guard | None
    after_turn: Callable[[], None]
    """Called when a burst of requests has been handed to its handlers."""
    on_departures: Callable[[], None]
    """Called when some of any bundle's callers may have gone."""
    turn_took: Callable[[float], None]
    turned_away: Callable[[str], None]
    """Gets the reason for each call that was refused unread."""
    largest_answer: Callable[[], int]
    """In bytes, for one row of any model that is served."""


class Ports(ABC):
    """A transport. Making one takes the ports, or raises `ListenError`."""

    grpc_address: str
    http_port: int | None = None

    @abstractmethod
    def start(self) -> None: ...

    def stalled_seconds(self) -> float:
        """For how long hot methods have gone unattended. Cold ones answer regardless."""
        return 0.0

    def models_changed(self) -> None:  # noqa: B027 (only one that learns has anything to forget)
        """It must not block."""

    @abstractmethod
    def tokens_revoked(self) -> None: ...

    @abstractmethod
    def stop(self, grace_seconds: float) -> None:
        """Takes no new calls, and waits for those in progress, up to the grace."""

    @abstractmethod
    def close(self) -> None:
        """Ends its threads, after `stop`."""
