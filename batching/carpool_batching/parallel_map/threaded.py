"""A lazy iterator that keeps several calls of an asynchronous function in flight.

A feeder thread reads the input and starts the calls, so an input that blocks never holds back a
result. The feeder knows only the `_Flow`, never the iterator, so dropping the iterator closes it.
"""

import contextvars
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, Protocol, Self, TypeVar

from carpool_batching.parallel_map.window import Window

Element = TypeVar("Element")
Result_co = TypeVar("Result_co", covariant=True)


class FutureLike(Protocol[Result_co]):
    """What `concurrent.futures.Future` and gRPC's futures have in common."""

    def add_done_callback(self, callback: Callable[[Any], Any], /) -> object: ...
    def result(self) -> Result_co: ...
    def cancel(self) -> object: ...


def window_for(num_parallel_calls: int, ordered: bool) -> Window[Any, Any]:
    if num_parallel_calls < 1:
        raise ValueError(f"num_parallel_calls must be at least 1; got {num_parallel_calls}")
    return Window(num_parallel_calls, ordered=ordered)


def failed(error: BaseException) -> FutureLike[Any]:
    """Stands in for the call of an element that could not be read or started."""
    future: Future[Any] = Future()
    future.set_exception(error)
    return future


class _Flow(Generic[Result_co]):
    """What the feeder, the calls' callbacks and the readers share."""

    def __init__(self, window: Window[FutureLike[Result_co], FutureLike[Result_co]]) -> None:
        self._window = window
        # Guards the window. The garbage collector can call `close` on a thread that holds it, or
        # on the feeder just before it sleeps, so the lock and the doorbell are both reentrant.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._doorbell: SimpleQueue[None] = SimpleQueue()
        self._waiting_readers = 0

    def feed(
        self, function: Callable[[Element], FutureLike[Result_co]], inputs: Iterator[Element]
    ) -> None:
        while self._wait_for_room():
            try:
                element = next(inputs)
            except StopIteration:
                break
            except BaseException as error:
                self._add(failed(error))
            else:
                self._start(function, element)
        with self._lock:
            self._window.end()
            self._changed.notify_all()

    def take(self) -> FutureLike[Result_co]:
        with self._lock:
            while not self._window.ready:
                if self._window.finished:
                    raise StopIteration
                self._waiting_readers += 1
                try:
                    self._changed.wait()
                finally:
                    self._waiting_readers -= 1
            call = self._window.take()
        if self._doorbell.empty():
            self._doorbell.put(None)
        return call

    def close(self) -> None:
        with self._lock:
            running = self._window.close()
            self._changed.notify_all()
        self._doorbell.put(None)
        for call in running:
            call.cancel()

    def _wait_for_room(self) -> bool:
        # Without the lock: only this thread takes room away, and whoever makes room rings after.
        while not self._window.room and not self._window.closed:
            self._doorbell.get()
        return not self._window.closed

    def _start(
        self, function: Callable[[Element], FutureLike[Result_co]], element: Element
    ) -> None:
        if self._window.closed:
            return
        try:
            call = function(element)
            if not hasattr(call, "add_done_callback"):
                raise TypeError(f"the function returned {type(call).__name__}, expected a future")
        except BaseException as error:
            # In no variable: the error's traceback holds this frame, and later the reader's too,
            # so a cycle through it would keep a dropped map open.
            self._add(failed(error))
        else:
            self._add(call)

    def _add(self, call: FutureLike[Result_co]) -> None:
        with self._lock:
            ticket = None if self._window.closed else self._window.add(call)
        if ticket is None:
            call.cancel()
        else:
            call.add_done_callback(partial(self._complete, ticket, call))

    def _complete(self, ticket: int, call: FutureLike[Result_co], _: object) -> None:
        with self._lock:
            self._window.complete(ticket, call)
            if self._waiting_readers and self._window.ready:
                self._changed.notify_all()


class ParallelMap(Iterator[Result_co]):
    """The results of `function`, which returns a future, for each of `inputs`.

    Nothing is read before the first `next`. From then on, at most `num_parallel_calls` elements
    are between being read and being returned. An error from `function`, its future or `inputs` is
    raised in that element's place, and the next `next` goes on. `init` is called here, so that a
    mistake common to all elements is raised once, before any is read.

    `inputs` and `function` run on a thread of the map's own. Any thread may call `next` or `close`.
    """

    _flow: _Flow[Result_co] | None = None  # For `__del__`, if the constructor raises.

    def __init__(
        self,
        function: Callable[[Element], FutureLike[Result_co]],
        inputs: Iterable[Element],
        num_parallel_calls: int = 32,
        *,
        ordered: bool = True,
        init: Callable[[], object] | None = None,
    ) -> None:
        flow = _Flow[Result_co](window_for(num_parallel_calls, ordered))
        if init is not None:
            init()
        feed = partial(contextvars.copy_context().run, flow.feed, function, iter(inputs))
        # A daemon, because an input that is blocked cannot be interrupted.
        self._unstarted = [threading.Thread(target=feed, name="carpool-map", daemon=True)]
        self._take = flow.take
        self._flow = flow

    def __next__(self) -> Result_co:
        if self._unstarted:
            self._start_feeder()
        call = self._take()
        try:
            return call.result()
        except StopIteration as error:
            raise RuntimeError("the function raised StopIteration") from error
        finally:
            # An error's traceback holds this frame, which must not keep a dropped map open.
            del self, call

    def close(self) -> None:
        """Cancels the calls in flight and ends the iteration. Repeating it is harmless."""
        if self._flow is not None:
            self._flow.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def _start_feeder(self) -> None:
        try:
            feeder = self._unstarted.pop()
        except IndexError:
            return  # Another reader came first.
        feeder.start()


parallel_map = ParallelMap
