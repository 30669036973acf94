"""Request batching for any Python program."""

from carpool_batching.async_parallel_map import AsyncParallelMap, async_parallel_map
from carpool_batching.batching_session import BatchingSession
from carpool_batching.cancellation import CancellationToken
from carpool_batching.errors import Code, InvalidInput, SessionClosed, SessionError
from carpool_batching.graph import GraphSession
from carpool_batching.made_up import made_up_feeds
from carpool_batching.map_session import MapSession
from carpool_batching.observer import Drop, Observer, RunReport
from carpool_batching.options import BatchingOptions, Signature
from carpool_batching.parallel_map import ParallelMap, parallel_map
from carpool_batching.policy import Instances
from carpool_batching.pool import PoolOptions
from carpool_batching.process import Backoff, ProcessSession, WorkerProcess
from carpool_batching.queued_session import QueuedSession
from carpool_batching.replicas import Replicas
from carpool_batching.result import CloseReason, Result, RunMetadata
from carpool_batching.safety import Finding, Verdict, check_batch_safety
from carpool_batching.scheduled import ScheduledSession
from carpool_batching.scheduler import Scheduler
from carpool_batching.session import DEFAULT_OPTIONS, FunctionSession, RunOptions, Session, Tensors
from carpool_batching.spec import SessionSpec, TensorSpec
from carpool_batching.window import Window

__all__ = [
    "DEFAULT_OPTIONS",
    "AsyncParallelMap",
    "Backoff",
    "BatchingOptions",
    "BatchingSession",
    "CancellationToken",
    "CloseReason",
    "Code",
    "Drop",
    "Finding",
    "FunctionSession",
    "GraphSession",
    "Instances",
    "InvalidInput",
    "MapSession",
    "Observer",
    "ParallelMap",
    "PoolOptions",
    "ProcessSession",
    "QueuedSession",
    "Replicas",
    "Result",
    "RunMetadata",
    "RunOptions",
    "RunReport",
    "ScheduledSession",
    "Scheduler",
    "Session",
    "SessionClosed",
    "SessionError",
    "SessionSpec",
    "Signature",
    "TensorSpec",
    "Tensors",
    "Verdict",
    "Window",
    "WorkerProcess",
    "async_parallel_map",
    "check_batch_safety",
    "made_up_feeds",
    "parallel_map",
]
