"""Merges tasks into the feeds of one run, and splits its outputs back."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import TypeAlias

import numpy as np

from carpool_batching.core.dtypes import NUMPY_DTYPES, STRING_DTYPES, Array
from carpool_batching.core.errors import Code, SessionError
from carpool_batching.core.layout import Buffer, Layout, TensorInfo, buffer_of, unflatten, with_rows
from carpool_batching.core.padding import Padding, longest
from carpool_batching.core.task import Task

# One task's outputs.
Part: TypeAlias = tuple[Layout, Sequence[Buffer]]


def join(tensor: TensorInfo, buffers: Sequence[Buffer]) -> Buffer:
    """One writable buffer of its own that holds all of `buffers`."""
    if tensor.dtype in STRING_DTYPES:
        return np.concatenate(buffers)
    return memoryview(bytearray().join(buffers))


def feeds_of(task: Task, copy: bool) -> dict[str, Array]:
    """The feeds of a task that runs as it came."""
    feeds = {}
    for tensor, buffer in zip(task.plan.layout, task.buffers, strict=True):
        array = tensor.view(buffer)
        # A message's bytes start anywhere, and compiled kernels assume that elements are aligned.
        feeds[tensor.name] = array.copy() if copy or not array.flags.aligned else array
    return feeds


def needs_padding(tasks: Sequence[Task]) -> Padding | None:
    """The padding to apply, if these tasks differ in length."""
    padding = tasks[0].plan.padding
    if padding is None or len({with_rows(plan.layout, 0) for plan in {t.plan for t in tasks}}) == 1:
        return None
    return padding


def merge(tasks: Sequence[Task], rows: int, padded_rows: int) -> dict[str, Array]:
    """Feeds of `padded_rows`, for tasks of one shape. Rows to spare repeat a real one."""
    first = tasks[0]
    feeds = {}
    for index, tensor in enumerate(with_rows(first.plan.layout, padded_rows)):
        buffers = [task.buffers[index] for task in tasks]
        if padded_rows > rows:
            buffers += [buffers[0][: len(buffers[0]) // first.plan.rows]] * (padded_rows - rows)
        feeds[tensor.name] = tensor.view(join(tensor, buffers))
    return feeds


def merge_padded(padding: Padding, tasks: Sequence[Task], padded_rows: int) -> dict[str, Array]:
    return {
        tensor.name: padding.merge([(t.plan.layout[i], t.buffers[i]) for t in tasks], padded_rows)
        for i, tensor in enumerate(tasks[0].plan.layout)
    }


def padded_bytes(tasks: Sequence[Task]) -> int:
    """The size of the input that these tasks make together."""
    layouts = {task.plan.layout for task in tasks}
    row_bytes = sum(
        math.prod(longest(set(tensors))) * NUMPY_DTYPES[tensors[0].dtype].itemsize
        for tensors in zip(*layouts, strict=True)
    )
    rows = tasks[0].plan.options.padded_rows(sum(task.rows for task in tasks))
    return rows * row_bytes + sum(task.nbytes - task.plan.nbytes for task in tasks)


def check_rows(layout: Layout, rows: int) -> None:
    for name, _, shape in layout:
        if shape[:1] != (rows,):
            raise SessionError(
                Code.FAILED_PRECONDITION,
                f"output {name!r} has shape {list(shape)}, but batching needs one row for each "
                f"of the {rows} input rows",
            )


def split(
    layout: Layout, buffers: Sequence[Buffer], tasks: Sequence[Task], padded_rows: int
) -> list[Part]:
    """Each task's rows of a run's outputs, without a copy. Tasks of one size share a layout."""
    sizes = [task.plan.rows for task in tasks]
    layouts = {rows: with_rows(layout, rows) for rows in set(sizes)}
    spans = list(pairwise(accumulate(sizes, initial=0)))
    by_output = []
    for whole in buffers:
        stride = len(whole) // (padded_rows or 1)
        by_output.append([whole[start * stride : end * stride] for start, end in spans])
    by_task = zip(*by_output, strict=True) if buffers else [()] * len(tasks)
    return list(zip(map(layouts.__getitem__, sizes), by_task, strict=True))


def split_padded(
    padding: Padding,
    layout: Layout,
    buffers: Sequence[Buffer],
    feeds: Mapping[str, Array],
    tasks: Sequence[Task],
) -> list[Part]:
    """Each task's rows of a run's outputs, cut back to its own lengths."""
    outputs = unflatten(layout, buffers).items()
    layouts = [task.plan.layout for task in tasks]
    by_output = [padding.split(name, output, feeds, layouts) for name, output in outputs]
    parts: list[Part] = []
    for place in range(len(tasks)):
        arrays = [cut[place] for cut in by_output]
        own = tuple(t._replace(shape=x.shape) for t, x in zip(layout, arrays, strict=True))
        parts.append((own, [buffer_of(array) for array in arrays]))
    return parts
