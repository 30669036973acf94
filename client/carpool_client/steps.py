"""The logic of each client method, written once for both clients.

A method is a generator that yields the calls that it wants made, and is sent their replies or
thrown their errors. `Client` makes the calls by blocking, and `AsyncClient` by awaiting.
"""

import math
import time
from collections.abc import Generator
from typing import Any, NamedTuple, TypeAlias, TypeVar

import grpc
from grpc_health.v1 import health_pb2

from carpool_batching import InvalidInput, SessionSpec
from carpool_client.errors import (
    CarpoolError,
    DeadlineExceeded,
    InvalidArgument,
    NotFound,
    Unavailable,
)
from carpool_client.exchange import MapPlan
from carpool_client.requests import (
    Feeds,
    Header,
    RequestEncoder,
    Version,
    as_names,
    invalid,
    version_fields,
)
from carpool_client.results import (
    ModelInfo,
    ModelStatus,
    Outputs,
    read_model,
    read_outputs,
    read_statuses,
)
from carpool_protos.v1 import inference_pb2 as pb

T = TypeVar("T")

_READY_POLL_SECONDS = 0.05
_READY_TRY_SECONDS = 2.0


class Rpc(NamedTuple):
    method: str
    request: Any
    timeout: float | None


class Pause(NamedTuple):
    seconds: float


Steps: TypeAlias = Generator[Rpc | Pause, Any, T]


class Deadline:
    """One timeout, spread over however many calls a method makes."""

    def __init__(self, timeout: float | None) -> None:
        self._at = math.inf if timeout is None else time.monotonic() + timeout

    def left(self) -> float | None:
        return None if self._at == math.inf else max(0.0, self._at - time.monotonic())


class Methods:
    def __init__(self) -> None:
        # Threads share it without a lock. At worst two of them ask for the same description.
        self._models: dict[tuple[str, Version], ModelInfo] = {}

    def run(self, header: Header, feeds: Feeds, timeout: float | None) -> Steps[Outputs]:
        deadline = Deadline(timeout)
        remembered = self._models.get((header.model, header.version))
        info = remembered or (yield from self._describe_for_casting(header, deadline))
        try:
            request = RequestEncoder(header, info).encode(feeds)
            return read_outputs((yield Rpc("Run", request, deadline.left())))
        except InvalidArgument:
            if info is not remembered:
                raise
            # The model may have been replaced by one with other dtypes.
            fresh = yield from self._describe_for_casting(header, deadline)
            if fresh is None or (info is not None and fresh.signatures == info.signatures):
                raise
        request = RequestEncoder(header, fresh).encode(feeds)
        return read_outputs((yield Rpc("Run", request, deadline.left())))

    def plan_map(self, header: Header, timeout: float | None) -> Steps[MapPlan]:
        """Raises what would otherwise be the error of every element."""
        info = yield from self.describe(header.model, header.version, timeout)
        signature = info.signatures.get(header.signature or info.default_signature)
        if signature is None:
            wanted = f"signature {header.signature!r}" if header.signature else "default signature"
            choices = ", ".join(map(repr, info.signatures))
            raise invalid(f"model {info.name!r} has no {wanted}; choose from {choices}")
        try:
            SessionSpec({}, signature.outputs).resolve_fetches(as_names(header.fetches))
        except InvalidInput as error:
            raise invalid(error.message) from None
        seconds = math.inf if timeout is None else timeout
        return MapPlan(RequestEncoder(header, info), info.max_request_bytes, seconds)

    def describe(self, model: str, version: Version, timeout: float | None) -> Steps[ModelInfo]:
        request = pb.DescribeModelRequest(model=model, **version_fields(version))
        info = read_model((yield Rpc("DescribeModel", request, Deadline(timeout).left())))
        self._models[model, version] = info
        return info

    def list_models(self, timeout: float | None) -> Steps[dict[str, ModelStatus]]:
        request = pb.ListModelsRequest()
        return read_statuses((yield Rpc("ListModels", request, Deadline(timeout).left())))

    def wait_until_ready(
        self, model: str | None, version: Version, timeout: float | None
    ) -> Steps[None]:
        deadline = Deadline(timeout)
        reason = "the server did not answer"
        while True:
            left = deadline.left()
            try_seconds = _READY_TRY_SECONDS if left is None else min(left, _READY_TRY_SECONDS)
            try:
                if model is not None:
                    yield from self.describe(model, version, try_seconds)
                    return
                health = yield Rpc("Check", health_pb2.HealthCheckRequest(), try_seconds)
                if health.status == health.SERVING:
                    return
                reason = "the server is loading its models, or is draining"
            except (NotFound, Unavailable) as error:
                reason = error.message
            except DeadlineExceeded:
                pass
            if deadline.left() == 0:
                message = f"not ready after {timeout:g} s: {reason}"
                raise DeadlineExceeded(grpc.StatusCode.DEADLINE_EXCEEDED, message)
            yield Pause(_READY_POLL_SECONDS)

    def _describe_for_casting(self, header: Header, deadline: Deadline) -> Steps[ModelInfo | None]:
        """If this fails, `Run` goes ahead and gives the error, so that the server counts it."""
        try:
            return (yield from self.describe(header.model, header.version, deadline.left()))
        except CarpoolError:
            return None
