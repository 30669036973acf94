"""Request batching for any Python program."""

from carpool_batching.cancellation import CancellationToken
from carpool_batching.errors import Code, InvalidInput, SessionClosed, SessionError
from carpool_batching.process import Backoff, ProcessSession, WorkerProcess
from carpool_batching.session import DEFAULT_OPTIONS, FunctionSession, RunOptions, Session, Tensors
from carpool_batching.spec import SessionSpec, TensorSpec

__all__ = [
    "DEFAULT_OPTIONS",
    "Backoff",
    "CancellationToken",
    "Code",
    "FunctionSession",
    "InvalidInput",
    "ProcessSession",
    "RunOptions",
    "Session",
    "SessionClosed",
    "SessionError",
    "SessionSpec",
    "TensorSpec",
    "Tensors",
    "WorkerProcess",
]
