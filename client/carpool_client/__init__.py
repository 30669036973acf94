"""The Python client of Carpool: numpy arrays in, numpy arrays out."""

from carpool_client.async_client import AsyncClient
from carpool_client.client import Client
from carpool_client.errors import (
    CarpoolError,
    DeadlineExceeded,
    InternalError,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    Unavailable,
)
from carpool_client.results import ModelInfo, ModelStatus, Outputs, SignatureInfo, VersionStatus

__all__ = [
    "AsyncClient",
    "CarpoolError",
    "Client",
    "DeadlineExceeded",
    "InternalError",
    "InvalidArgument",
    "ModelInfo",
    "ModelStatus",
    "NotFound",
    "Outputs",
    "ResourceExhausted",
    "SignatureInfo",
    "Unavailable",
    "VersionStatus",
]
