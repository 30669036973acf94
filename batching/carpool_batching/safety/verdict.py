"""What a check can conclude."""

import enum
from dataclasses import dataclass


class Finding(enum.Enum):
    SAFE = enum.auto()
    RANDOM = enum.auto()
    """Answers differ from run to run even alone, and no more than that in a batch."""
    UNVERIFIED = enum.auto()
    LEAKS = enum.auto()
    """A row's answer depends on the rows beside it, or on its place among them."""
    BAD_PADDING = enum.auto()
    """A row's answer changes when it is padded and trimmed."""
    CANNOT_MERGE = enum.auto()
    """Rows run alone but not together, or an output lacks a row for each."""


@dataclass(frozen=True)
class Verdict:
    finding: Finding
    reason: str
    """A clause for people, with no capital or full stop."""
    output: str | None = None
    """The output that differed."""
    unsteady: frozenset[str] = frozenset()
    """The outputs that differed between identical runs, by chance or by the model's state."""

    @property
    def unsafe(self) -> bool:
        return self.finding in (Finding.LEAKS, Finding.BAD_PADDING, Finding.CANNOT_MERGE)
