"""A text signature's spec. It also holds what the queue and the text routes need to know."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from carpool_batching import SessionSpec

if TYPE_CHECKING:  # It needs the extra, and the routes are there without it.
    from carpool_server.backends.text.reader import Reader


@dataclass(frozen=True, kw_only=True)
class TextSpec(SessionSpec):
    reader: "Reader" = field(compare=False, repr=False)
    task: str
    hub_name: str
    labels: tuple[str, ...]
    pooling: str
