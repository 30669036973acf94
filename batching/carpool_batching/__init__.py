"""Request batching for any Python program."""

from carpool_batching.core.cancellation import CancellationToken
from carpool_batching.core.errors import Code, InvalidInput, SessionClosed, SessionError
from carpool_batching.core.measure import Measure, RowLength
from carpool_batching.core.observer import Drop, Observer, RunReport
from carpool_batching.core.options import BatchingOptions, PoolOptions, Signature
from carpool_batching.core.result import CloseReason, Result, RunMetadata
from carpool_batching.core.session import (
    DEFAULT_OPTIONS,
    FunctionSession,
    RunOptions,
    Session,
    Tensors,
)
from carpool_batching.core.spec import SessionSpec, TensorSpec
from carpool_batching.graph import GraphSession
from carpool_batching.parallel_map.asynchronous import AsyncParallelMap, async_parallel_map
from carpool_batching.parallel_map.threaded import ParallelMap, parallel_map
from carpool_batching.parallel_map.window import Window
from carpool_batching.policy import Instances
from carpool_batching.process import Backoff, ProcessSession, WorkerProcess
from carpool_batching.safety import Finding, Verdict, check_batch_safety
from carpool_batching.safety.made_up import made_up_feeds
from carpool_batching.scheduling.scheduled import ScheduledSession
from carpool_batching.scheduling.scheduler import Scheduler
from carpool_batching.wrappers.batching import BatchingSession
from carpool_batching.wrappers.map import MapSession
from carpool_batching.wrappers.queued import QueuedSession
from carpool_batching.wrappers.replicas import Replicas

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
    "Measure",
    "Observer",
    "ParallelMap",
    "PoolOptions",
    "ProcessSession",
    "QueuedSession",
    "Replicas",
    "Result",
    "RowLength",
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
