"""Request batching for any Python program."""

from carpool_batching.cancellation import CancellationToken
from carpool_batching.errors import Code, InvalidInput, SessionClosed, SessionError
from carpool_batching.session import DEFAULT_OPTIONS, FunctionSession, RunOptions, Session, Tensors
from carpool_batching.spec import SessionSpec, TensorSpec

__all__ = [
    "DEFAULT_OPTIONS",
    "CancellationToken",
    "Code",
    "FunctionSession",
    "InvalidInput",
    "RunOptions",
    "Session",
    "SessionClosed",
    "SessionError",
    "SessionSpec",
    "TensorSpec",
    "Tensors",
]
