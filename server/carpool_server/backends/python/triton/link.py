"""The worker's end of its side channel: replies, calls to models, cancellations and the log."""

import itertools
import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from queue import SimpleQueue

from carpool_batching import Code, SessionError, Tensors
from carpool_batching.process.channel import Channel
from carpool_server.backends.python.triton import messages
from carpool_server.backends.python.triton.messages import Answer

# For how long one reader may hold up `execute`, and with it every other request.
_PATIENCE_SECONDS = 5.0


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
        self._unread: dict[int, int] = {}
        self.cancelled: set[int] = set()
        threading.Thread(target=self._listen, name="carpool-link", daemon=True).start()

    def send(self, head: Sequence[object], tensors: Tensors | None = None) -> None:
        message = messages.aside(head, tensors)
        with self._sending, suppress(OSError):  # The server is ending this process.
            self._channel.send([message])

    def accept(self, numbers: Sequence[int]) -> None:
        with self._changed:
            self._unread |= dict.fromkeys(numbers, 0)
        self.send(["accepted", numbers])

    def forget_cancellations(self, up_to: int) -> None:
        with self._changed:
            self.cancelled -= {n for n in self.cancelled if n <= up_to and n not in self._unread}

    def reply(self, number: int, answer: Answer, is_last: bool) -> None:
        """Waits while the request's reader is far behind."""
        patience = _PATIENCE_SECONDS if threading.get_ident() in self.shared_threads else None
        with self._changed:
            if not (is_last or self._changed.wait_for(lambda: self._has_room(number), patience)):
                self.cancelled.add(number)
                answer = SessionError(Code.RESOURCE_EXHAUSTED, "the replies were read too slowly")
                is_last = True
            elif number not in self._unread or (number in self.cancelled and not is_last):
                return
            elif is_last:
                del self._unread[number]
            else:
                self._unread[number] += messages.weight(answer)
        head = "reply", number, is_last, messages.remark_on(answer)
        self.send(head, messages.tensors_of(answer))

    def call(
        self, request: object, feeds: Tensors, kind: str = "call"
    ) -> Iterator[tuple[Answer, bool]]:
        """Sends it now. Each answer comes with whether it is the last."""
        number = next(self._numbers)
        self._calls[number] = SimpleQueue()
        self.send([kind, number, request], feeds)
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
        return self._unread.get(number, 0) < messages.MOST_UNREAD_BYTES or number in self.cancelled

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                head, tensors, _ = self._channel.receive()
                kind, number, *rest = json.loads(head)
                if kind == "answer":
                    is_last, remark = rest
                    if (inbox := self._calls.get(number)) is not None:
                        inbox.put((messages.answer_from(remark, tensors), is_last))
                    continue
                with self._changed:
                    if kind == "cancel":
                        self.cancelled.add(number)
                    elif number in self._unread:
                        self._unread[number] -= rest[0]
                    self._changed.notify_all()
