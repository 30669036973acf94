"""The server's end of one instance's side channel, through each of the workers that it has."""

import json
import logging
import threading
from collections.abc import Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Protocol

from carpool_batching import Code, SessionError, Tensors
from carpool_batching.process.channel import Channel
from carpool_server.backends.python.triton import messages
from carpool_server.serving.listed.calls import Calls
from carpool_server.serving.registry import Registry

logger = logging.getLogger(__name__)


class Listener(Protocol):
    """Of one decoupled request."""

    is_accepted: bool

    def returned(self) -> None: ...

    def push(self, answer: messages.Answer, is_last: bool) -> None: ...


class Link:
    def __init__(self, model: str, registry: Registry) -> None:
        self.listeners: dict[int, Listener] = {}
        self._model = model
        self._registry = registry
        self._outbox: SimpleQueue[bytes] | None = None

    def attach(self, channel: Channel) -> None:
        """Takes a new worker's channel. Its two threads end with that worker."""
        self._outbox = outbox = SimpleQueue[bytes]()
        for work in (self._listen, _write):
            name = f"carpool-link-{self._model}"
            threading.Thread(target=work, args=(channel, outbox), name=name, daemon=True).start()

    def send(self, *head: object) -> None:
        """It never blocks."""
        if (outbox := self._outbox) is not None:
            outbox.put(messages.aside(head))

    def cancel(self, number: int) -> None:
        self.send("cancel", number)

    def _listen(self, channel: Channel, outbox: SimpleQueue[bytes]) -> None:
        calls, accepted = Calls(self._model, self._registry, outbox.put), set[int]()
        try:
            while True:
                head, tensors, _ = channel.receive()
                self._hear(json.loads(head), tensors, calls, accepted)
        except (EOFError, OSError):
            pass
        finally:
            outbox.put(b"")
            calls.close()
            lost = "the stream lost its worker process, which has been replaced"
            for listener in filter(None, map(self.listeners.get, accepted)):
                listener.push(SessionError(Code.INTERNAL, lost), True)

    def _hear(
        self, head: Sequence[Any], tensors: Tensors, calls: Calls, accepted: set[int]
    ) -> None:
        match head:
            case ["reply", number, is_last, remark]:
                if listener := self.listeners.get(number):
                    listener.push(messages.answer_from(remark, tensors), is_last)
            case ["accepted", numbers]:
                accepted.intersection_update(list(self.listeners))
                accepted.update(numbers)
                for listener in filter(None, map(self.listeners.get, numbers)):
                    listener.is_accepted = True
            case ["returned", numbers]:
                for listener in filter(None, map(self.listeners.get, numbers)):
                    listener.returned()
            case ["call", number, request]:
                calls.start(number, request, tensors)
            case ["metric", number, [action, name, given]]:
                calls.measure(number, action, name, given)
            case ["next", number]:
                calls.ask(number)
            case ["drop", number]:
                calls.drop(number)
            case ["log", level, text]:
                logger.log(level, "Model %s: %s", self._model, text, extra={"model": self._model})


def _write(channel: Channel, outbox: SimpleQueue[bytes]) -> None:
    """An empty message comes last, from the thread that read the channel."""
    while message := outbox.get():
        with suppress(OSError):
            channel.send([message])
    channel.close()
