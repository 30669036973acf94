"""The generators of a model whose `run` yields. Each run of the session takes one a step on."""

import logging
from collections.abc import Callable, Generator, Mapping
from typing import Any

from carpool_batching import Code, SessionError, Tensors

logger = logging.getLogger(__name__)


class Generators:
    """See `carpool_batching.wrappers.streams` for the parameters. One thread uses it at a time."""

    def __init__(self, conform: Callable[[object], Tensors]) -> None:
        self._conform = conform
        self._open: dict[object, Generator[object, None, object]] = {}

    def start(
        self, generator: Generator[object, None, object], parameters: Mapping[str, Any]
    ) -> Tensors:
        number = parameters.get("stream")
        self._open[number] = generator
        reply = self._advance(number)
        if number is None:  # A warm-up, which must end even if the generator never would.
            self._close(number)
        return reply

    def turn(self, parameters: Mapping[str, Any]) -> Tensors:
        number = parameters["stream"]
        if parameters["turn"] == "close":
            self._close(number)
            return {}
        if number not in self._open:
            message = "the stream lost its worker process, which has been replaced"
            raise SessionError(Code.INTERNAL, message)
        return self._advance(number)

    def close(self) -> None:
        for number in list(self._open):
            self._close(number)

    def _advance(self, number: object) -> Tensors:
        try:
            return self._conform(next(self._open[number]))
        except StopIteration:
            del self._open[number]
            return {}
        except BaseException:
            self._close(number)
            raise

    def _close(self, number: object) -> None:
        try:
            if generator := self._open.pop(number, None):
                generator.close()
        except Exception:
            logger.exception("Model.run failed while its stream was being closed")
