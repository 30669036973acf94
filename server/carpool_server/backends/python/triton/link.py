"""The worker's end of its side channel: replies, calls to models, cancellations and the log."""

import itertools
import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from carpool_batching import Code, SessionError, Tensors
from carpool_batching.process.channel import Channel
from carpool_server.backends.python.triton import messages

# For how long one reader may hold up `execute`, and with it every other request.
_PATIENCE_SECONDS = 5.0

Answer = Tensors | SessionError | None


class Link:
    """Any of the model's threads may use it."""

    current: "Link"

    def __init__(self, channel: Channel) -> None:
        self.shared_threads: set[int] = set()
        """Those that work for all requests."""
        self._channel = channel
        self._sending = threading.Lock()
        self._numbers = itertools.count()
        self._calls: dict[int, SimpleQueue[tuple[Answer, bool]]] = {}
        self._changed = threading.Condition()  # Guards the rest.
        self._unread: dict[int, tuple[int, int]] = {}
        self.cancelled: set[int] = set()
        threading.Thread(target=self._listen, name="carpool-link", daemon=True).start()

    def send(self, head: Sequence[object], tensors: Tensors | None = None) -> None:
        message = messages.aside(head, tensors)
        with self._sending, suppress(OSError):  # The server is ending this process.
            self._channel.send([message])

    def accept(self, numbers: Sequence[int]) -> None:
        with self._changed:
            self._unread |= dict.fromkeys(numbers, (0, 0))
        self.send(["accepted", numbers])

    def forget_cancellations(self, up_to: int) -> None:
        with self._changed:
            self.cancelled -= {n for n in self.cancelled if n <= up_to and n not in self._unread}

    def reply(self, number: int, answer: Answer, is_last: bool) -> None:
        """Waits while the request's reader is far behind."""
        tensors = None if isinstance(answer, SessionError) else answer
        patience = _PATIENCE_SECONDS if threading.get_ident() in self.shared_threads else None
        with self._changed:
            if tensors and not self._changed.wait_for(lambda: self._has_room(number), patience):
                self.cancelled.add(number)
                answer = SessionError(Code.RESOURCE_EXHAUSTED, "the replies were read too slowly")
                tensors = None
            elif number not in self._unread or (number in self.cancelled and not is_last):
                return
            count, size = self._unread.get(number, (0, 0))
            self._unread[number] = count + 1, size + messages.weight(tensors or {})
            if is_last:
                del self._unread[number]
        error = messages.error_fields(answer if isinstance(answer, SessionError) else None)
        self.send(["reply", number, is_last, tensors is not None, error], tensors)

    def call(self, request: dict[str, Any], feeds: Tensors) -> Iterator[tuple[Answer, bool]]:
        """Sends it now. Each answer comes with whether it is the last."""
        number = next(self._numbers)
        self._calls[number] = SimpleQueue()
        self.send(["call", number, request], feeds)
        answers = self._answers(number)
        next(answers)  # So that it is cleaned up even if it is never read.
        return answers

    def _answers(self, number: int) -> Iterator[tuple[Answer, bool]]:
        is_last = False
        try:
            yield None, False
            while not is_last:
                answer, is_last = self._calls[number].get()
                if not is_last:
                    self.send(["next", number])
                yield answer, is_last
        finally:
            del self._calls[number]
            if not is_last:  # On a thread, since the collector may get here in the midst of a send.
                threading.Thread(target=self.send, args=(["drop", number],), daemon=True).start()

    def _has_room(self, number: int) -> bool:
        count, size = self._unread.get(number, (0, 0))
        is_behind = count >= messages.MOST_UNREAD_REPLIES or size >= messages.MOST_UNREAD_BYTES
        return not is_behind or number in self.cancelled

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                head, tensors, _ = self._channel.receive()
                kind, number, *rest = json.loads(head)
                if kind == "answer":
                    is_last, has_outputs, error = rest
                    answer = messages.error_from(error) if error else None
                    if (inbox := self._calls.get(number)) is not None:
                        inbox.put((tensors if has_outputs else answer, is_last))
                    continue
                with self._changed:
                    if kind == "cancel":
                        self.cancelled.add(number)
                    elif number in self._unread:
                        count, size = self._unread[number]
                        self._unread[number] = count - rest[0], size - rest[1]
                    self._changed.notify_all()
