"""Which address a call goes to, and when it is tried again. There is no I/O here.

A procedure is a generator that yields the calls that it wants made, and is sent their replies or
thrown their errors. `Client` makes the calls by blocking, and `AsyncClient` by awaiting.
"""

import itertools
import math
import random
import time
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple, TypeAlias, TypeVar

import grpc

from carpool_client.errors import CarpoolError, Unavailable
from carpool_protos.v1 import inference_pb2 as pb

T = TypeVar("T")

DEFAULT_RETRIES = 6
# With the default retries, the pauses come to between 1.1 and 2.2 s.
_FIRST_PAUSE_SECONDS = 0.01
_PAUSE_GROWTH = 3
_LONGEST_PAUSE_SECONDS = 1.0
# Without a deadline, no retry starts later than this after the first failure.
_PATIENCE_SECONDS = 5.0
# For how long new calls pass over an address that was unavailable.
_SHUNNED_SECONDS = 0.25
# Messages merge when they are joined, so this marks any encoded request.
_REPEAT = pb.RunRequest(repeat=True).SerializeToString()


class Rpc(NamedTuple):
    replica: int
    method: str
    request: Any
    timeout: float | None


class Pause(NamedTuple):
    seconds: float


Procedure: TypeAlias = Generator[Rpc | Pause, Any, T]


class Deadline:
    """One timeout, spread over however many calls a method makes."""

    __slots__ = ("at",)

    def __init__(self, timeout: float | None) -> None:
        self.at = math.inf if timeout is None else time.monotonic() + timeout

    def left(self) -> float | None:
        return None if self.at == math.inf else max(0.0, self.at - time.monotonic())


class Servers:
    """Threads share it without a lock. At worst the turns are a little uneven."""

    def __init__(self, count: int, retries: int) -> None:
        if retries < 0:
            raise ValueError(f"retries is {retries}, expected 0 or more")
        self.count = count
        self.retries = retries
        self.closed = False
        # Many short-lived clients must not all begin with the first address.
        self._turns = itertools.count(random.randrange(count))
        self._shunned_until = [0.0] * count

    def pick(self) -> int:
        if self.count == 1:
            return 0
        now = time.monotonic()
        healthy = [n for n, until in enumerate(self._shunned_until) if until <= now]
        choices = healthy or range(self.count)
        return choices[next(self._turns) % len(choices)]

    def shun(self, replica: int) -> None:
        self._shunned_until[replica] = time.monotonic() + _SHUNNED_SECONDS

    def call(
        self, method: str, request: Any, deadline: Deadline, retry: bool = True, once: bool = False
    ) -> Procedure[Any]:
        replica = self.pick()
        try:
            return (yield Rpc(replica, method, request, deadline.left()))
        except Unavailable as error:
            self.shun(replica)
            if not retry:
                raise
            return (yield from self.retry(replica, error, method, request, deadline, once))

    def retry(
        self,
        replica: int,
        error: Unavailable,
        method: str,
        request: Any,
        deadline: Deadline,
        once: bool,
    ) -> Procedure[Any]:
        """Goes on after `replica` has failed. It raises the last error when it gives up.

        With `once`, a `Run` that may have started is not sent again. Without, it goes marked as a
        repeat, since only the server knows whether the version that would run it now is stateful.
        """
        is_repeat = False
        give_up = deadline.at if deadline.at < math.inf else time.monotonic() + _PATIENCE_SECONDS
        for pause in self._pauses():
            if method in ("Run", "Stream") and error.may_have_run and not is_repeat:
                if once:
                    raise _not_sent_again(error) from None
                is_repeat, request = True, request + _REPEAT
            if self.closed or time.monotonic() + pause >= give_up:
                break
            if pause:
                yield Pause(pause)
                if self.closed:
                    break
            replica = (replica + 1) % self.count
            try:
                return (yield Rpc(replica, method, request, deadline.left()))
            except Unavailable as latest:
                self.shun(replica)
                error = Unavailable(latest.code, latest.message, is_repeat or latest.may_have_run)
            except CarpoolError as latest:
                is_refused = latest.code is grpc.StatusCode.FAILED_PRECONDITION
                if is_repeat and is_refused and not latest.may_have_run:
                    raise _not_sent_again(error) from None
                latest.may_have_run |= is_repeat
                raise
        # A copy, since an error that this frame holds would in turn hold the frame.
        raise Unavailable(error.code, error.message, error.may_have_run) from None

    def _pauses(self) -> Iterator[float]:
        """The wait before each further attempt: none until every address has had its turn."""
        if self.retries:
            yield from [0.0] * (self.count - 1)
        seconds = _FIRST_PAUSE_SECONDS
        for _ in range(self.retries):
            yield seconds * random.uniform(0.5, 1)
            yield from [0.0] * (self.count - 1)
            seconds = min(seconds * _PAUSE_GROWTH, _LONGEST_PAUSE_SECONDS)


def _not_sent_again(error: Unavailable) -> Unavailable:
    message = (
        f"{error.message}; the request may have changed the model's state, so it was not run again"
    )
    return Unavailable(error.code, message)
