"""The Python client of Carpool: numpy arrays in, numpy arrays out."""

from carpool_client.async_client import AsyncClient
from carpool_client.async_mapping import AsyncMap
from carpool_client.channel import Tls
from carpool_client.client import Client
from carpool_client.errors import (
    CarpoolError,
    DeadlineExceeded,
    InternalError,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
)
from carpool_client.mapping import Map
from carpool_client.results import ModelInfo, ModelStatus, Outputs, SignatureInfo, VersionStatus
from carpool_client.sequences import AsyncSequenceCall, SequenceCall

__all__ = [
    "AsyncClient",
    "AsyncMap",
    "AsyncSequenceCall",
    "CarpoolError",
    "Client",
    "DeadlineExceeded",
    "InternalError",
    "InvalidArgument",
    "Map",
    "ModelInfo",
    "ModelStatus",
    "NotFound",
    "Outputs",
    "ResourceExhausted",
    "SequenceCall",
    "SignatureInfo",
    "Tls",
    "Unauthenticated",
    "Unavailable",
    "VersionStatus",
]
