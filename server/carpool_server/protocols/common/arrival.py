"""Counts the requests that a protocol refuses before they reach the gateway."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from carpool_batching import SessionError
from carpool_server.serving.gateway import Gateway, Header
from carpool_server.serving.registry import Unopened


@dataclass(slots=True)
class Arrival:
    """A `with` block in which a request is read, and which notes what is known of it so far.

    A `SessionError` that leaves the block is counted against the version that was named by then.
    """

    gateway: Gateway
    header: Header
    request_id: str = ""
    reword: Callable[[Header, SessionError], SessionError] | None = None
    """Gives the error that the caller is told in place of the one that was counted."""

    def names(self, model: str, version: int | None, label: str) -> None:
        self.header = Header(self.header.api, model, (), version, label)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if isinstance(error, SessionError) and not isinstance(error, Unopened):
            api, model, _, version, label, *_ = self.header
            self.gateway.count_refusal(
                api, error, model, version, label, self.header.signature, request_id=self.request_id
            )
            if self.reword:
                raise self.reword(self.header, error) from None
