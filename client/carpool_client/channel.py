"""How both clients connect."""

import copy
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, Self, TypeAlias

import grpc
from grpc_health.v1.health_pb2_grpc import HealthStub

from carpool_client.requests import invalid
from carpool_protos.credentials import (
    CredentialsError,
    checked_token,
    read_certificates,
    read_key_pair,
)
from carpool_protos.v1 import inference_pb2 as pb
from carpool_protos.v1.inference_pb2_grpc import InferenceStub

Metadata: TypeAlias = Mapping[str, str | bytes]

_METADATA_NAME = re.compile(r"(?!grpc-)[0-9a-z_.-]+")
_OPTIONS: list[tuple[str, int | str]] = [
    # The default of 4 MiB is less than many an output. The server limits what is sent to it.
    ("grpc.max_receive_message_length", 2**31 - 1),
    # The default back-off grows to two minutes, long after a restarted server is back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Despite its name, this is how long a call waits for a host that does not answer.
    ("grpc.min_reconnect_backoff_ms", 4000),
    # Pings, only during calls, find a host that has vanished without closing the connection.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    # Sooner than a server would close an idle connection, which gRPC logs as an error.
    ("grpc.client_idle_timeout_ms", 240_000),
    # Over the records of a DNS name, which is looked up again whenever a connection ends.
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
]
# The steps of a sequence keep to one record of a DNS name, which each client picks by chance.
_STICKY = '{"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": true}}]}'


@dataclass(frozen=True, kw_only=True)
class Tls:
    """Paths of PEM files. `Tls()` trusts the public authorities."""

    ca: str | Path | None = None
    """The authorities that may have signed the server's certificate."""
    cert: str | Path | None = None
    """With `key`, for a server that demands a certificate of its clients."""
    key: str | Path | None = None
    server_name: str | None = None
    """The name in the server's certificate, where it is not the one in the address."""


class Channels:
    """One channel for each address. `api` is `grpc` or `grpc.aio`."""

    def __init__(
        self, api: ModuleType, address: str | Sequence[str], tls: Tls | None, token: str | None
    ) -> None:
        listed = address.split(",") if isinstance(address, str) else address
        addresses = [each.strip() for each in listed]
        if not (addresses and all(addresses)):
            raise ValueError(f"address is {address!r}, expected HOST:PORT or several of them")
        self.metadata: tuple[tuple[str, str | bytes], ...] | None = None
        if token is not None:
            self.metadata = (("authorization", f"Bearer {checked_token(token.strip(), 'token')}"),)
        options, connect = _OPTIONS, api.insecure_channel
        if tls is not None:
            name = [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
            options = [*_OPTIONS, *name]
            connect = partial(api.secure_channel, credentials=_credentials(tls))
        self.all = [connect(each, options=options) for each in addresses]
        sticky = [*options, ("grpc.service_config", _STICKY)]
        self.sticky: list[Any] = []
        """Those that sequences have needed so far."""
        self.stubs: list[dict[str, Any]] = [
            _stubs(channel) | _Sticky(partial(connect, each, options=sticky), self.sticky).stubs()
            for each, channel in zip(addresses, self.all, strict=True)
        ]

    def with_metadata(self, metadata: Metadata | None) -> Self:
        """The same channels, whose calls also carry this."""
        if not metadata:
            return self
        given = dict(_checked(name, value) for name, value in dict(metadata).items())
        other = copy.copy(self)
        other.metadata = tuple((dict(self.metadata or ()) | given).items())
        return other

    def call(self, replica: int, method: str, request: Any, timeout: float | None = None) -> Any:
        return self.stubs[replica][method](request, timeout=timeout, metadata=self.metadata)


def _checked(name: str, value: str | bytes) -> tuple[str, str | bytes]:
    """gRPC's own errors do not say which entry is at fault. These never quote a value."""
    if not (isinstance(name, str) and _METADATA_NAME.fullmatch(name := name.lower())):
        raise invalid(
            f"{name!r} cannot name metadata; use letters, digits, '-', '_' and '.', and do not "
            "start with 'grpc-'"
        )
    if name.endswith("-bin"):
        if not isinstance(value, bytes):
            raise invalid(f"metadata {name!r} must be bytes, since its name ends in '-bin'")
    elif not (isinstance(value, str) and value.isascii() and value.isprintable()):
        raise invalid(f"metadata {name!r} must be printable ASCII text, or be named '{name}-bin'")
    return name, value


def _credentials(tls: Tls) -> grpc.ChannelCredentials:
    cert = key = None
    if tls.cert and tls.key:
        cert, key = read_key_pair(Path(tls.cert), Path(tls.key))
    elif tls.cert or tls.key:
        raise CredentialsError("a client certificate and its key go together; give both")
    ca = read_certificates(Path(tls.ca)) if tls.ca else None
    return grpc.ssl_channel_credentials(ca, key, cert)


class _Sticky:
    """`Run` and `Stream` on a channel of their own, which is made at the first call."""

    def __init__(self, connect: Callable[[], Any], made: list[Any]) -> None:
        self._connect, self._made = connect, made
        self._lock = threading.Lock()
        self._stubs: dict[str, Any] = {}

    def stubs(self) -> dict[str, Any]:
        return {"Step": partial(self._call, "Run"), "StreamedStep": partial(self._call, "Stream")}

    def _call(self, method: str, request: bytes, **options: Any) -> Any:
        with self._lock:
            if not self._stubs:
                self._made.append(channel := self._connect())
                self._stubs = _stubs(channel)
        return self._stubs[method](request, **options)


def _stubs(channel: grpc.Channel | grpc.aio.Channel) -> dict[str, Any]:
    """The callable of each method, by name. `Run` and `RunStream` take encoded requests."""
    path = f"/{pb.DESCRIPTOR.services_by_name['Inference'].full_name}/"
    return {
        **vars(HealthStub(channel)),
        **vars(InferenceStub(channel)),  # type: ignore[no-untyped-call]
        "Run": channel.unary_unary(path + "Run", None, pb.RunResponse.FromString),
        "Stream": partial(
            _async_first_reply if isinstance(channel, grpc.aio.Channel) else _first_reply,
            channel.unary_stream(path + "Stream", None, pb.RunResponse.FromString),
        ),
        "RunStream": channel.stream_stream(
            path + "RunStream", None, pb.RunStreamResponse.FromString
        ),
    }


def _first_reply(stub: Any, request: bytes, **options: Any) -> tuple[Any, Any]:
    """With the call. Up to here it is tried again as any other is."""
    call = stub(request, **options)
    try:
        return next(call, None), call
    except BaseException:
        call.cancel()
        raise


async def _async_first_reply(stub: Any, request: bytes, **options: Any) -> tuple[Any, Any]:
    call = stub(request, **options)
    try:
        return await call.read() or None, call
    except BaseException:
        call.cancel()
        raise
