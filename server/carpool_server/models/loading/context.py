"""What every load takes from the server that it is for."""

from dataclasses import dataclass, field
from pathlib import Path

from carpool_batching import Scheduler
from carpool_server.serving.registry import Registry


@dataclass(frozen=True)
class LoadContext:
    scheduler: Scheduler
    registry: Registry = field(default_factory=Registry)
    timeout_s: float | None = None
    """A worker process that takes this long to load is killed. A thread cannot be."""
    cache_dir: Path | None = None
