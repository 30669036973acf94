"""Reaches a model on a server, for `run` and `bench`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import grpc

from carpool_batching import InvalidInput, SessionSpec
from carpool_batching.core.tables import MATRIX_SIGNATURE
from carpool_client import AsyncClient, CarpoolError, Client, ModelInfo, NotFound, Tls
from carpool_protos.credentials import read_tokens
from carpool_server.cli.common.errors import UserError, did_you_mean
from carpool_server.cli.common.text_models import text_signature
from carpool_server.common.names import listed

AnyClient = TypeVar("AnyClient", Client, AsyncClient)

ANSWER_SECONDS = 10.0
_ADDRESS = re.compile(r"unix:.+|(?:\[[^\]]+\]|[^\s:/]+):([0-9]{1,5})")


@dataclass(frozen=True)
class Connection:
    """How to reach the server. Every client of the command line comes from `open`."""

    address: str
    retries: int
    tls: Tls | None = None
    token: str | None = field(default=None, repr=False)

    @classmethod
    def of_flags(
        cls,
        address: str,
        retries: int,
        use_tls: bool,
        ca: Path | None,
        server_name: str | None,
        cert: Path | None,
        key: Path | None,
        token_file: Path | None,
    ) -> Self:
        token = read_tokens(token_file).found[0] if token_file else None
        tls = Tls(ca=ca, cert=cert, key=key, server_name=server_name)
        return cls(address, retries, tls if use_tls or tls != Tls() else None, token)

    def open(self, kind: type[AnyClient]) -> AnyClient:
        matches = [_ADDRESS.fullmatch(each.strip()) for each in self.address.split(",")]
        if not all(match and int(match[1] or 0) <= 65535 for match in matches):
            raise UserError(f"--server is {self.address!r}; give HOST:PORT, as in localhost:8500")
        return kind(self.address, tls=self.tls, token=self.token, retries=self.retries)


@dataclass(frozen=True)
class Target:
    """One signature of a model that the server is known to have."""

    connection: Connection
    model: str
    version: str | None
    signature: str
    spec: SessionSpec
    """With only the outputs that are asked for."""
    mode: str
    number: int
    """What `version` stood for when the model was described."""
    max_request_bytes: int
    info: ModelInfo

    def pinned(self) -> Self:
        return replace(self, version=str(self.number))

    @property
    def choices(self) -> dict[str, Any]:
        """The keywords of a client's `run` and `map`."""
        fetches = list(self.spec.outputs)
        return {"fetches": fetches, "signature": self.signature, "version": self.version}


def find_target(
    connection: Connection,
    model: str,
    version: str | None,
    signature: str | None,
    fetches: Sequence[str] | None,
    source: Path | None = None,
) -> Target:
    info = _describe(connection, model, version)
    name = signature or text_signature(info, source) or info.default_signature
    is_matrix = source and source.suffix.lower() == ".npy" and info.backend == "tabular"
    if is_matrix and not signature and MATRIX_SIGNATURE in info.signatures:
        name = MATRIX_SIGNATURE
    if name not in info.signatures:
        wanted = f"signature {signature!r}" if signature else "default signature"
        raise UserError(
            f"model {model!r} has no {wanted}; give --signature one of {listed(info.signatures)}"
        )
    found = info.signatures[name]
    try:
        outputs = SessionSpec({}, found.outputs).resolve_fetches(fetches)
    except InvalidInput as error:
        raise UserError(f"--fetch: {error}") from None
    spec = replace(found.spec, outputs={output: found.outputs[output] for output in outputs})
    return Target(
        connection,
        model,
        version,
        name,
        spec,
        found.batching_mode,
        info.version,
        info.max_request_bytes,
        info,
    )


def _describe(connection: Connection, model: str, version: str | None) -> ModelInfo:
    # One round of retries, since one of several addresses may be down.
    with replace(connection, retries=1).open(Client) as client:
        try:
            known = client.list_models(ANSWER_SECONDS)
        except CarpoolError as error:
            raise UserError(_why_unreachable(connection, error)) from None
        try:
            return client.describe(model, version, ANSWER_SECONDS)
        except CarpoolError as error:
            is_typo = isinstance(error, NotFound) and model not in known
            raise UserError(error.message + did_you_mean(model, known if is_typo else ())) from None
        except ValueError:  # Protobuf cannot hold it.
            raise UserError(f"there is no model {model!r} with version {version!r}") from None


def _why_unreachable(connection: Connection, error: CarpoolError) -> str:
    address = connection.address
    if error.code is grpc.StatusCode.UNAUTHENTICATED:
        return f"the server at {address} refused: {error.message}; check --token-file"
    if error.code is grpc.StatusCode.UNIMPLEMENTED:
        return f"the server at {address} is not Carpool; check --server"
    if error.code not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
        return f"the server at {address} answered {error}"
    if connection.tls and "refused" not in error.message:
        return (
            f"TLS to {address} failed ({error.message.partition('last error: ')[2] or error}); "
            "check that the server has TLS, and --server-ca, --server-name and --client-cert"
        )
    if "Socket closed" in error.message or "reset by peer" in error.message:
        return f"the server at {address} closed the connection; if it has TLS, give --tls"
    cause = "it is an HTTP port" if "http1" in error.message else error.message.rpartition(": ")[2]
    return (
        f"no gRPC server answers at {address} ({cause}); start one with `carpool serve`, or give "
        "--server the address that it prints after `gRPC on`"
    )
