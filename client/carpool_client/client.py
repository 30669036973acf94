"""The blocking client."""

import time
from collections.abc import Generator, Iterable, Sequence
from functools import partial
from typing import Any, Self

import grpc

from carpool_client import forking
from carpool_client.channel import Channels, Metadata, Tls
from carpool_client.errors import error_of
from carpool_client.mapping import Map
from carpool_client.methods import Methods
from carpool_client.replies import replies
from carpool_client.requests import Feeds, Header, Version
from carpool_client.results import ModelInfo, ModelStatus, Outputs
from carpool_client.sequences import SequenceCall
from carpool_client.servers import DEFAULT_RETRIES, Pause, Procedure, Servers, T


class Client:
    """A connection to a server, such as `Client("localhost:8500")`. Threads may share it.

    A failed call raises `CarpoolError`. Timeouts are seconds. A `version` is a number or a label.

    Calls go in turn to several addresses, and to the records of a DNS name. One that fails as
    UNAVAILABLE is tried at the other addresses, and then for `retries` more rounds, after growing
    pauses. A stateful model never gets a request again that may have started. Any other may run
    it twice, unless `retries=0`.
    """

    def __init__(
        self,
        address: str | Sequence[str] = "localhost:8500",
        *,
        tls: Tls | None = None,
        token: str | None = None,
        retries: int = DEFAULT_RETRIES,
    ) -> None:
        if forking.forked_while_busy:
            raise forking.refusal()
        self._channels = Channels(grpc, address, tls, token)
        self._replicas = Servers(len(self._channels.all), retries)
        self._methods = Methods(self._replicas)

    def run(
        self,
        model: str,
        feeds: Feeds,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        signature: str | None = None,
        version: Version = None,
        timeout: float | None = None,
        *,
        priority: int = 0,
        request_id: str | None = None,
        metadata: Metadata | None = None,
    ) -> Outputs:
        """Runs one request, and returns the outputs named in `fetches`, or all of them.

        `feeds` is a dict of inputs by name, a DataFrame, a list of records, or text for a model
        with one input. Lists and float64 are cast to the model's dtypes where no meaning is lost.
        A higher `priority` goes first. `request_id` names the request in the server's log and
        traces. `metadata` is sent as gRPC's, such as a `traceparent`.
        """
        header = Header(model, version, signature, fetches, targets, priority, request_id)
        channels = self._channels.with_metadata(metadata)
        return self._do(self._methods.run(header, feeds, timeout), channels)

    def map(
        self,
        model: str,
        inputs: Iterable[Feeds],
        fetches: Sequence[str] | None = None,
        *,
        num_parallel_calls: int = 32,
        ordered: bool = True,
        signature: str | None = None,
        version: Version = None,
        timeout: float | None = None,
        priority: int = 0,
        metadata: Metadata | None = None,
    ) -> Map:
        """A lazy iterator over the outputs for each of `inputs`, far cheaper than `run` for each.

        At most `num_parallel_calls` elements are between being read and being returned. An
        element's error is raised in its place, and iteration can go on. `timeout` is for each
        element. Closing the iterator cancels what is in flight. An unknown model is raised here.
        """
        header = Header(model, version, signature, fetches, (), priority)
        channels = self._channels.with_metadata(metadata)
        plan = self._do(self._methods.plan_map(header, timeout), channels)
        return Map(channels, self._replicas, plan, inputs, num_parallel_calls, ordered)

    def stream(
        self,
        model: str,
        feeds: Feeds,
        fetches: Sequence[str] | None = None,
        *,
        signature: str | None = None,
        version: Version = None,
        timeout: float | None = None,
        priority: int = 0,
        request_id: str | None = None,
        metadata: Metadata | None = None,
    ) -> Generator[Outputs, None, None]:
        """The replies of a model that yields, as they come. `timeout` is for them all.

        Closing the iterator, or dropping it, stops the model. Nothing is retried after a reply.
        """
        header = Header(model, version, signature, fetches, (), priority, request_id)
        channels = self._channels.with_metadata(metadata)
        yield from replies(
            *self._do(self._methods.call("Stream", header, feeds, timeout), channels)
        )

    def sequence(
        self,
        model: str,
        *,
        signature: str | None = None,
        version: Version = None,
        priority: int = 0,
        metadata: Metadata | None = None,
    ) -> SequenceCall:
        """For `with`. Each `run` of it is a step, and the server keeps the state between them."""
        header = Header(model, version, signature, None, (), priority)
        do = partial(self._do, channels=self._channels.with_metadata(metadata))
        return SequenceCall(self._methods, self._replicas, header, do)

    def describe(
        self, model: str, version: Version = None, timeout: float | None = None
    ) -> ModelInfo:
        """The signatures of a loaded version, and how each is batched."""
        return self._do(self._methods.describe(model, version, timeout))

    def list_models(self, timeout: float | None = None) -> dict[str, ModelStatus]:
        """Every model that the server knows of, loaded or not."""
        return self._do(self._methods.list_models(timeout))

    def wait_until_ready(
        self, model: str | None = None, version: Version = None, timeout: float | None = 60.0
    ) -> None:
        """Waits for a model to be served, or with none named, for the server to be ready."""
        self._do(self._methods.wait_until_ready(model, version, timeout))

    def close(self) -> None:
        self._replicas.closed = True
        if forking.forked_while_busy:
            return
        for channel in (*self._channels.all, *self._channels.sticky):
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _do(self, procedure: Procedure[T], channels: Channels | None = None) -> T:
        if forking.forked_while_busy:
            raise forking.refusal()
        forking.busy.add(procedure)
        try:
            action = next(procedure)
            while True:
                if isinstance(action, Pause):
                    time.sleep(action.seconds)
                    action = next(procedure)
                    continue
                try:
                    reply: Any = (channels or self._channels).call(*action)
                except grpc.RpcError as error:
                    failure = error_of(error)
                else:
                    action = procedure.send(reply)
                    continue
                action = procedure.throw(failure)
        except StopIteration as stop:
            result: T = stop.value
            return result
        finally:
            forking.busy.discard(procedure)
