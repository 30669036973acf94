"""The parallel map for asyncio.

A feeder task reads the input and starts a task for each element. The event loop's thread owns all
state, except in `_ThreadedInput`. The feeder knows only the `_Flow`, never the iterator, so
dropping the iterator closes it.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import inspect
import threading
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, Self, TypeAlias, TypeVar

from carpool_batching.parallel_map.threaded import FutureLike, failed, window_for
from carpool_batching.parallel_map.window import Window

Element = TypeVar("Element")
Result = TypeVar("Result")

_Window: TypeAlias = Window[asyncio.Future[Any] | None, FutureLike[Any]]


class _ThreadedInput(AsyncIterator[Element]):
    """Reads an ordinary iterator, which may block, on a thread.

    The thread reads as far ahead as the window has room, so one wake-up serves many elements.
    """

    def __init__(self, inputs: Iterator[Element], window: _Window) -> None:
        self._window = window
        self._asked = 0  # Elements that the thread was told to read and the loop has yet to take.
        self._arrived = asyncio.Event()
        self._loop_is_waiting = False  # Set by the loop, cleared by the thread that wakes it.
        self._orders: SimpleQueue[bool] = SimpleQueue()
        self._elements: deque[tuple[Any, BaseException | None]] = deque()
        read = partial(self._read, inputs, asyncio.get_running_loop())
        context = contextvars.copy_context()
        threading.Thread(target=context.run, args=(read,), name="carpool-map", daemon=True).start()

    async def __anext__(self) -> Element:
        while self._asked < self._window.room:
            self._asked += 1
            self._orders.put(True)
        while not self._elements:
            self._arrived.clear()
            self._loop_is_waiting = True
            if not self._elements:  # Or one came before the thread could see the flag.
                await self._arrived.wait()
        self._asked -= 1
        element: Element
        element, error = self._elements.popleft()
        if error is None:
            return element
        try:
            raise error
        finally:
            del error  # A cycle through this frame would keep a dropped map open.

    def close(self) -> None:
        self._orders.put(False)

    def _read(self, inputs: Iterator[Element], loop: asyncio.AbstractEventLoop) -> None:
        while self._orders.get() and not self._window.closed:
            try:
                self._elements.append((next(inputs), None))
            except StopIteration:
                self._elements.append((None, StopAsyncIteration()))
                return
            except BaseException as error:
                self._elements.append((None, error))
            finally:
                if self._loop_is_waiting:
                    self._loop_is_waiting = False
                    _call_on(loop, self._arrived.set)


class _Flow(Generic[Element]):
    """What the feeder, the calls' callbacks and the readers share."""

    def __init__(
        self,
        function: Callable[[Element], Awaitable[Any]],
        inputs: Iterator[Element] | AsyncIterator[Element],
        window: _Window,
        init: Callable[[], object] | None,
    ) -> None:
        self._function = function
        self._inputs = inputs
        self._init = init
        self._initialising = asyncio.Lock()
        self._changed = asyncio.Event()
        self._has_room = asyncio.Event()
        self._cancelled: list[asyncio.Future[Any]] = []
        self.window = window
        self.feeder: asyncio.Task[None] | None = None

    async def initialise(self) -> None:
        async with self._initialising:
            if self._init is None or self.window.closed:
                return
            try:
                if inspect.isawaitable(pending := self._init()):
                    await pending
            except Exception:
                self.close()
                raise
            self._init = None

    async def take(self) -> FutureLike[Any]:
        if self.feeder is None:
            await self.initialise()
            if self.feeder is None and not self.window.closed:
                self.feeder = asyncio.create_task(self._feed(), name="carpool-map")
        while not self.window.ready:
            if self.window.finished:
                raise StopAsyncIteration
            self._changed.clear()
            await self._changed.wait()
        self._has_room.set()
        return self.window.take()

    def close(self) -> None:
        if not self.window.closed:
            self._cancelled = [task for task in (self.feeder, *self.window.close()) if task]
            for task in self._cancelled:
                task.cancel()
            self._changed.set()

    async def wait_closed(self) -> None:
        await asyncio.gather(*self._cancelled, return_exceptions=True)

    async def _feed(self) -> None:
        try:
            if isinstance(self._inputs, AsyncIterator):
                await self._feed_from(self._inputs)
            else:
                with contextlib.closing(_ThreadedInput(self._inputs, self.window)) as inputs:
                    await self._feed_from(inputs)
        except BaseException as error:
            # Unless the map was closed, the reader must not take this for the end of the input.
            self._fail(_reportable(error))
            if not isinstance(error, Exception):
                raise
        finally:
            self.window.end()
            self._changed.set()

    async def _feed_from(self, inputs: AsyncIterator[Element]) -> None:
        while not self.window.closed:
            if not self.window.room:
                self._has_room.clear()
                await self._has_room.wait()
                continue
            try:
                element = await anext(inputs)
            except StopAsyncIteration:
                return
            except Exception as error:
                self._fail(error)
            else:
                self._start(element)

    def _start(self, element: Element) -> None:
        if self.window.closed:
            return
        try:
            task = asyncio.ensure_future(self._function(element))
        except Exception as error:
            self._fail(error)
        else:
            task.add_done_callback(partial(self._on_done, self.window.add(task)))

    def _on_done(self, ticket: int, task: asyncio.Future[Any]) -> None:
        try:
            task.exception()  # Or asyncio would log an error that closing has discarded.
        except asyncio.CancelledError as error:
            self._complete(ticket, failed(_reportable(error)))
        else:
            self._complete(ticket, task)

    def _fail(self, error: BaseException) -> None:
        if not self.window.closed:
            self._complete(self.window.add(None), failed(error))

    def _complete(self, ticket: int, call: FutureLike[Any]) -> None:
        self.window.complete(ticket, call)
        if self.window.ready:
            self._changed.set()


class AsyncParallelMap(AsyncIterator[Result]):
    """`ParallelMap` for a coroutine function, over an async or an ordinary iterable.

    `init` may be a coroutine function. It runs on `async with`, or else on the first `anext`, and
    its error ends the iteration. Cancelling an `anext` loses no result. An ordinary iterable is
    read on a thread, so it may block.
    """

    _flow: _Flow[Any]

    def __init__(
        self,
        function: Callable[[Element], Awaitable[Result]],
        inputs: Iterable[Element] | AsyncIterable[Element],
        num_parallel_calls: int = 32,
        *,
        ordered: bool = True,
        init: Callable[[], object] | None = None,
    ) -> None:
        window = window_for(num_parallel_calls, ordered)
        iterator = aiter(inputs) if isinstance(inputs, AsyncIterable) else iter(inputs)
        self._flow = _Flow(function, iterator, window, init)

    async def __anext__(self) -> Result:
        call: FutureLike[Result] = await self._flow.take()
        try:
            return call.result()
        except StopAsyncIteration as error:
            raise RuntimeError("the function raised StopAsyncIteration") from error
        finally:
            del self, call  # As in `ParallelMap.__next__`.

    async def aclose(self) -> None:
        """Cancels the calls in flight and waits for them to end. Repeating it is harmless."""
        self._flow.close()
        await self._flow.wait_closed()

    async def __aenter__(self) -> Self:
        await self._flow.initialise()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __del__(self) -> None:
        if hasattr(self, "_flow") and self._flow.feeder is not None:
            _call_on(self._flow.feeder.get_loop(), self._flow.close)


async_parallel_map = AsyncParallelMap


def _call_on(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    with contextlib.suppress(RuntimeError):  # The loop is closed, and its tasks with it.
        loop.call_soon_threadsafe(callback)


def _reportable(error: BaseException) -> BaseException:
    """asyncio's own `CancelledError` would read as the cancellation of the reader."""
    if isinstance(error, asyncio.CancelledError):
        return concurrent.futures.CancelledError(*error.args)
    return error
