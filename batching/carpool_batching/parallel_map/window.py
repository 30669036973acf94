"""The bookkeeping of a parallel map: how many calls may start, and whose result is next.

It has no threads, locks or I/O. Its owner uses it from one thread, or under a lock.
"""

from typing import Generic, TypeVar

Call = TypeVar("Call")
Result = TypeVar("Result")


class Window(Generic[Call, Result]):
    """Up to `size` calls, each of which goes `add`, `complete`, `take`.

    A call keeps its place until its result is taken, so a slow reader holds back the input, and
    memory is bounded. A `Call` is whatever the owner needs in order to cancel one.
    """

    def __init__(self, size: int, *, ordered: bool = True) -> None:
        self.closed = False
        self._size = size
        self._ordered = ordered
        self._ended = False
        self._added = self._completed = self._taken = 0
        self._running: dict[int, Call] = {}  # By ticket.
        self._results: dict[int, Result] = {}  # By place in the output.

    @property
    def room(self) -> int:
        """How many more calls to start now."""
        return 0 if self._ended else max(0, self._size - self._added + self._taken)

    @property
    def ready(self) -> bool:
        """Whether `take` has a result to give."""
        return self._taken in self._results

    @property
    def finished(self) -> bool:
        """Whether no result will ever be ready again."""
        return self.closed or (self._ended and self._taken == self._added)

    def add(self, call: Call) -> int:
        """Returns the call's ticket, which is its index in the input.

        It works without `room` too, for input that comes several elements at a time, but not
        after `end` or `close`.
        """
        ticket = self._added
        self._added += 1
        self._running[ticket] = call
        return ticket

    def complete(self, ticket: int, result: Result) -> None:
        """Does nothing if the call has completed already or the window is closed."""
        if ticket in self._running:
            del self._running[ticket]
            self._results[ticket if self._ordered else self._completed] = result
            self._completed += 1

    def take(self) -> Result:
        """Gives the next result, which must be `ready`, and frees its place."""
        result = self._results.pop(self._taken)
        self._taken += 1
        return result

    def end(self) -> None:
        """Says that the input has no more elements."""
        self._ended = True

    def close(self) -> list[Call]:
        """Drops all results, and returns the calls to cancel.

        The newest comes first, so that cancelling one does not make way for the next to start.
        """
        self.closed = self._ended = True
        running, self._running, self._results = self._running, {}, {}
        return list(reversed(running.values()))
