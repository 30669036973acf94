"""What the gRPC and REST sides share: their options, and what becomes of a failed request."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from carpool_batching import InvalidInput, RunMetadata, SessionError
from carpool_server.protocols.common.arrival import Arrival
from carpool_server.protocols.common.question import GrpcQuestion
from carpool_server.protocols.tf_serving.apis import CLASSIFY_METHOD, PREDICT_METHOD, REGRESS_METHOD
from carpool_server.protocols.tf_serving.errors import in_tf_terms
from carpool_server.protocols.tf_serving.examples import Method
from carpool_server.serving.gateway import Gateway, Header
from carpool_server.serving.served import ServedVersion
from carpool_server.transports.calls import Callers, Headers
from carpool_server.transports.errors import as_status, for_the_caller

ANY_METHOD = (PREDICT_METHOD, CLASSIFY_METHOD, REGRESS_METHOD)


class Recorder(Protocol):
    """What TF Serving's own metrics are told of each request."""

    def count(self, header: Header, status: str) -> None: ...
    def succeeded(self, header: Header, seconds: float, run: RunMetadata) -> None: ...
    def count_examples(self, model: str, examples: int) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Options:
    max_request_bytes: int
    as_tensor_content: bool = False
    """Whether `Predict` replies with `tensor_content` in place of the typed fields."""
    check_method_names: bool = False
    """Whether a signature is refused for a call that its method name does not declare."""
    rest_timeout_s: float = math.inf
    tell_readiness: bool = False
    """Whether a model's status has KServe's `name` and `ready`, which TF Serving's type lacks."""
    allow_cors: bool = False
    metrics: Recorder | None = None


class Shared:
    def __init__(self, gateway: Gateway, options: Options) -> None:
        self.gateway = gateway
        self.options = options

    def resolve(self, header: Header) -> ServedVersion:
        return self.gateway.registry.resolve(header.model, header.version, header.label)

    def check_method(self, version: ServedVersion, signature: str, *allowed: str) -> None:
        """Only a SavedModel declares methods, so other models always pass."""
        method = version.signature(signature).spec.method
        if self.options.check_method_names and method and method not in allowed:
            raise InvalidInput(
                f"Expected signature method_name to be {' or '.join(allowed)}. Was: {method}"
            )

    def fetches(self, version: ServedVersion, signature: str, method: Method) -> tuple[str, ...]:
        self.check_method(version, signature, method.name)
        return method.fetches(version.signature(signature).spec)

    def arrival(self, header: Header, request_id: str = "") -> Arrival:
        return Arrival(self.gateway, header, request_id, partial(self.failed, submitted=False))

    def succeeded(self, header: Header, seconds: float, run: RunMetadata, count: int = 1) -> None:
        if metrics := self.options.metrics:
            for _ in range(count):
                metrics.succeeded(header, seconds, run)

    def failed(
        self, header: Header, error: Exception, submitted: bool = True, count: int = 1
    ) -> SessionError:
        """What the caller is told. Only TF Serving's own metrics count it here."""
        told = in_tf_terms(
            for_the_caller(error), header, self.gateway.registry, submitted=submitted
        )
        if self.options.metrics:
            for _ in range(count):
                self.options.metrics.count(header, told.code.name)
        return told


class TfQuestion(GrpcQuestion):
    __slots__ = ("shared",)

    def __init__(self, shared: Shared, header: Header) -> None:
        super().__init__(shared.gateway, header)
        self.shared = shared

    def told(self, error: SessionError, has_started: bool) -> SessionError:
        return self.shared.failed(self.header, error)

    def fail(self, callers: Callers, error: SessionError, has_started: bool, more: Headers) -> None:
        if count := len(callers):
            callers.fail(*as_status(self.shared.failed(self.header, error, count=count)))

    def succeeded(self, seconds: float, run: RunMetadata, count: int) -> None:
        self.shared.succeeded(self.header, seconds, run, count)
