"""Queues the rows of a request by their measured lengths.

A request is held while a thread measures it, a short turn at a time. Its rows are then sorted and
cut into small pieces, each as wide as its longest row, which the policy groups with other callers'.
"""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from carpool_batching.core.errors import SessionError, as_outcome, as_session_error
from carpool_batching.core.layout import Buffer, Layout, buffer_of, unflatten, with_rows
from carpool_batching.core.measure import Measure, RowLength, cut_by_length
from carpool_batching.core.result import Result
from carpool_batching.core.task import Outcome, Plan, Task
from carpool_batching.scheduling.dispatcher import Dispatcher
from carpool_batching.scheduling.runner import reason_to_drop
from carpool_batching.scheduling.scheduler import Scheduler
from carpool_batching.wrappers.fan_out import FanOut, check_agreement

_TURN_SECONDS = 2e-3
# The most pieces' worth of elements in one run, from any callers.
_PIECES_PER_RUN = 4
# The share of a piece that may be padding, counted against a full piece.
_MOST_PADDING = 1 / 16
_MOST_PLANS = 4096


class MeasuredResult(Result):
    __slots__ = ("lengths",)

    lengths: Sequence[RowLength]


class Measurer:
    def __init__(
        self, measure: Measure, dispatcher: Dispatcher, scheduler: Scheduler, in_flight: int
    ) -> None:
        self.measure = measure
        self.dispatcher = dispatcher
        self.scheduler = scheduler
        self._in_flight = in_flight
        self._thread = ThreadPoolExecutor(1, "carpool-measure")
        self._plans: dict[tuple[Plan, int, int], Plan] = {}

    def add(self, task: Task) -> None:
        """Accepts a task that has rows, or raises why not."""
        self.dispatcher.hold(task)
        self._thread.submit(self._take_turn, task, self._lengths(task), [])

    def close(self) -> None:
        """Call it once the dispatcher has closed."""
        self._thread.shutdown()

    def piece_plan(self, whole: Plan, rows: int, width: int) -> Plan:
        plan = self._plans.get((whole, rows, width))
        if plan is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans = {}
            fitting = _PIECES_PER_RUN * self.measure.piece_elements // width
            plan = self._plans[whole, rows, width] = replace(
                whole,
                layout=with_rows(whole.layout, rows),
                rows=rows,
                nbytes=whole.nbytes // whole.rows * rows,
                width=width,
                max_rows=max(rows, min(whole.max_rows, fitting)),
            )
        return plan

    def _lengths(self, task: Task) -> Iterator[RowLength]:
        feeds = unflatten(task.plan.layout, task.buffers)
        yield from self.measure.lengths(feeds, task.plan.parameters)

    def _take_turn(self, task: Task, rest: Iterator[RowLength], lengths: list[RowLength]) -> None:
        if reason := reason_to_drop(task, self.scheduler.clock()):
            self.dispatcher.drop_held(task, reason)
            return
        turn_ends = time.perf_counter() + _TURN_SECONDS
        try:
            for length in rest:
                lengths.append(length)
                if len(lengths) < task.rows and time.perf_counter() > turn_ends:
                    self._thread.submit(self._take_turn, task, rest, lengths)
                    return
            pieces = _ByLength(task, lengths, self)
        except Exception as error:
            self.dispatcher.release(task, as_outcome(as_session_error(error)))
            return
        pieces.launch(self._in_flight)
        self.scheduler.wake()


class _ByLength(FanOut):
    def __init__(self, request: Task, lengths: list[RowLength], measurer: Measurer) -> None:
        plan = request.plan
        if len(lengths) != plan.rows:
            raise ValueError(f"{len(lengths)} lengths were measured for {plan.rows} rows")
        self._lengths = lengths
        self._measurer = measurer
        self._widths = [max(1, length.elements) for length in lengths]
        most_rows = plan.max_rows if plan.merges else 1
        most = measurer.measure.piece_elements
        self._pieces = cut_by_length(self._widths, most_rows, most, most * _MOST_PADDING)
        super().__init__(request, len(self._pieces), measurer.dispatcher, measurer.scheduler)

    def piece(self, index: int) -> tuple[Plan, list[Buffer]]:
        whole, rows = self.request.plan, self._pieces[index]
        plan = self._measurer.piece_plan(whole, len(rows), self._widths[rows[-1]])
        return plan, _taken(whole.layout, self.request.buffers, rows)

    def joined_layout(self, layouts: Sequence[Layout]) -> Layout:
        whole = [with_rows(layout, self.request.plan.rows) for layout in layouts]
        check_agreement(whole, "piece")
        return whole[0]

    def join(self) -> Outcome:
        joined = self._results[0] if self.request.plan.rows == 1 else super().join()
        if isinstance(joined, SessionError):
            return joined
        order = [row for piece in self._pieces for row in piece]
        places = sorted(range(len(order)), key=order.__getitem__)
        buffers = _taken(joined.layout, joined.buffers, places)
        result = MeasuredResult(joined.layout, buffers, joined.names, joined.metadata)
        result.lengths = self._lengths
        return result


def _taken(layout: Layout, buffers: Sequence[Buffer], rows: list[int]) -> list[Buffer]:
    if layout[0].shape[0] == 1:
        return list(buffers)
    return [buffer_of(t.view(buffer)[rows]) for t, buffer in zip(layout, buffers, strict=True)]
