"""The logic of each client method, written once for both clients, as procedures."""

import math
from typing import Any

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
from carpool_client.servers import Deadline, Pause, Procedure, Servers
from carpool_protos.v1 import inference_pb2 as pb

_READY_POLL_SECONDS = 0.05
_READY_TRY_SECONDS = 2.0


class Methods:
    def __init__(self, replicas: Servers) -> None:
        self._replicas = replicas
        # Threads share it without a lock. At worst two of them ask for the same description.
        self._models: dict[tuple[str, Version], ModelInfo] = {}

    def run(self, header: Header, feeds: Feeds, timeout: float | None) -> Procedure[Outputs]:
        return read_outputs((yield from self.call("Run", header, feeds, timeout)))

    def call(
        self, method: str, header: Header, feeds: Feeds, timeout: float | None
    ) -> Procedure[Any]:
        deadline = Deadline(timeout)
        remembered = self._models.get((header.model, header.version))
        info = remembered or (yield from self.describe_for_casting(header, deadline, retry=False))
        first = RequestEncoder(header, info)
        try:
            return (yield from self._send(method, first, feeds, deadline))
        except InvalidArgument as error:
            if info is not remembered:
                raise
            # The model may have been replaced by one with other dtypes.
            fresh = yield from self.describe_for_casting(header, deadline, retry=True)
            if fresh is None or (info is not None and fresh.signatures == info.signatures):
                raise
            second = RequestEncoder(header, fresh)
            if error.may_have_run and (first.has_effects or second.has_effects):
                raise
        return (yield from self._send(method, second, feeds, deadline))

    def plan_map(self, header: Header, timeout: float | None) -> Procedure[MapPlan]:
        """Raises what would otherwise be the error of every element."""
        info = yield from self.describe(header.model, header.version, timeout, even_if_unready=True)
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

    def describe(
        self,
        model: str,
        version: Version,
        timeout: float | None,
        retry: bool = True,
        even_if_unready: bool = False,
    ) -> Procedure[ModelInfo]:
        request = pb.DescribeModelRequest(
            model=model, even_if_unready=even_if_unready, **version_fields(version)
        )
        reply = yield from self._replicas.call("DescribeModel", request, Deadline(timeout), retry)
        info = self._models[model, version] = read_model(reply)
        return info

    def list_models(self, timeout: float | None) -> Procedure[dict[str, ModelStatus]]:
        request, deadline = pb.ListModelsRequest(), Deadline(timeout)
        return read_statuses((yield from self._replicas.call("ListModels", request, deadline)))

    def wait_until_ready(
        self, model: str | None, version: Version, timeout: float | None
    ) -> Procedure[None]:
        deadline = Deadline(timeout)
        reason = "the server did not answer"
        while True:
            left = deadline.left()
            try_seconds = _READY_TRY_SECONDS if left is None else min(left, _READY_TRY_SECONDS)
            try:
                if model is not None:
                    yield from self.describe(model, version, try_seconds, retry=False)
                    return
                health = yield from self._replicas.call(
                    "Check", health_pb2.HealthCheckRequest(), Deadline(try_seconds), retry=False
                )
                if health.status == health.SERVING:
                    return
                reason = "the server is loading its models, can serve none of them, or is draining"
            except (NotFound, Unavailable) as error:
                reason = error.message
            except DeadlineExceeded:
                pass
            if deadline.left() == 0:
                message = f"not ready after {timeout:g} s: {reason}"
                raise DeadlineExceeded(grpc.StatusCode.DEADLINE_EXCEEDED, message)
            yield Pause(_READY_POLL_SECONDS)

    def _send(
        self, method: str, encoder: RequestEncoder, feeds: Feeds, deadline: Deadline
    ) -> Procedure[Any]:
        return self._replicas.call(
            method, encoder.encode(feeds), deadline, once=encoder.has_effects
        )

    def describe_for_casting(
        self, header: Header, deadline: Deadline, retry: bool
    ) -> Procedure[ModelInfo | None]:
        """If this fails, `Run` goes ahead and gives the error, so that the server counts it."""
        try:
            return (
                yield from self.describe(
                    header.model, header.version, deadline.left(), retry, even_if_unready=True
                )
            )
        except CarpoolError:
            return None
