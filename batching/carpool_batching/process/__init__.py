"""Sessions that run in a child process, where a crash, a hang or a busy GIL harms nobody else."""

from carpool_batching.process.backoff import Backoff
from carpool_batching.process.messages import ProcessRuined
from carpool_batching.process.worker import ProcessSession, WorkerProcess

__all__ = ["Backoff", "ProcessRuined", "ProcessSession", "WorkerProcess"]
