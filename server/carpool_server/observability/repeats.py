"""Bounds how often one kind of message is logged, and counts what is left out."""

from collections.abc import Hashable
from typing import Generic, TypeVar

MOST_REPEATS = 20
PERIOD_SECONDS = 10.0

Message = TypeVar("Message")


class Repeats(Generic[Message]):
    """It has no clock and no lock: its owner calls `end_period` every `PERIOD_SECONDS`."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, int] = {}
        self._last_left_out: dict[Hashable, Message] = {}

    def __len__(self) -> int:
        return len(self._counts)

    def admits(self, kind: Hashable, message: Message) -> bool:
        self._counts[kind] = count = self._counts.get(kind, 0) + 1
        if count > MOST_REPEATS:
            self._last_left_out[kind] = message
        return count <= MOST_REPEATS

    def end_period(self) -> list[tuple[int, Message]]:
        """How many of each kind were left out, and the last. Those kinds start the next full."""
        last, counts = self._last_left_out, self._counts
        self._counts, self._last_left_out = dict.fromkeys(last, MOST_REPEATS), {}
        return [(counts[kind] - MOST_REPEATS, message) for kind, message in last.items()]


def left_out(count: int, last: str) -> str:
    return f"Left out {count} more like this: {last}"
