"""The whole boundary with the crate. Only `take`, `drain`, `close` and `make_load` ever wait."""

from collections.abc import Sequence
from typing import Any, Self, TypeAlias

from carpool_server.transports.calls import Headers, Piece, ReplyPart
from carpool_server.transports.ports import Tls

CERTIFIED: str
"""The header on a request that is passed on from a caller with a verified certificate."""

class Front:
    def __init__(self, options: object, now: float) -> None: ...
    def listen(self, descriptor: int, is_unix: bool, is_grpc: bool, tls: Tls | None) -> None:
        """Serves a duplicate of a listening socket. Raises `ValueError` for unusable TLS files."""

    def take(self, is_cold: bool) -> list[tuple[Any, ...]] | None:
        """Waits for a turn's events, each a name and its arguments. `None` after `close`.

        A hot message of many megabytes is only lent, as a `memoryview`.
        """

    def learn(
        self,
        path: str,
        handler: object,
        tensors: int,
        pieces: Sequence[Piece],
        late: tuple[float, int, bytes] | None,
    ) -> bool: ...
    def forget_templates(self) -> None: ...
    def expect_replies(self, nbytes: int) -> None:
        """The room to keep for the reply to a request that is like none before it."""

    def forget_tokens(self) -> None: ...
    def drain(self, seconds: float, abandon: bool) -> bool:
        """Closes the listeners, and says whether every connection ended within `seconds`."""

    def is_running(self) -> bool: ...
    def close(self) -> None: ...

class Callers:
    """See `transports.calls.Callers`."""

    def __len__(self) -> int: ...
    def cut(self, count: int) -> Self: ...
    def any_gone(self) -> bool: ...
    def ids(self) -> list[bytes]: ...
    def headers(self, name: str) -> list[str]: ...
    def reply(
        self, parts: Sequence[ReplyPart], http: tuple[int, Headers] | None = None
    ) -> None: ...
    def fail(self, code: int, message: str, trailers: Headers) -> None: ...
    def let_in(self, path: str) -> None:
        """Lets them go on, and others with their token too, until `forget_tokens`."""

class Stream:
    def header(self, name: str) -> str: ...
    def read(self) -> None: ...
    def write(self, payload: bytes) -> None: ...
    def finish(self, code: int, message: str, trailers: Headers) -> None: ...

def copied(view: memoryview) -> bytes:
    """Without the GIL."""

class PartCounter:
    """`protocols.common.wire.count_parts`, for one type of message and without the GIL."""

    def __init__(self, to_follow: dict[int, Any]) -> None: ...
    def __call__(self, message: bytes, most_fields: int) -> tuple[int, int] | None: ...

# Its callers, the most that they send, its times of arrival, and the seconds when sending ends.
_Step: TypeAlias = tuple[int, int, list[float], float]

def make_load(
    calls: object, warm_up: _Step, measured: _Step
) -> tuple[list[float], float, dict[int, int], tuple[int, str] | None, int, float, float]:
    """For `carpool bench`. It returns the fields of a `Tally`, with status codes as numbers."""
