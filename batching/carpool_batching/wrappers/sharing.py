"""Inputs that apply to a whole run, such as a threshold. Requests merge if theirs are equal.

A request is queued as a task of its rows alone. The shared values go in that task's plan, and in
its key, so nothing that merges, pads or splits rows needs to know of them.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from hashlib import blake2b

from carpool_batching.core.dtypes import STRING_DTYPES
from carpool_batching.core.session import DEFAULT_OPTIONS, RunOptions, Session, Tensors
from carpool_batching.core.task import CallbackTask, Plan, Task, settle_strings


def without_inputs(plan: Plan, names: Collection[str]) -> Plan:
    layout = tuple(tensor for tensor in plan.layout if tensor.name not in names)
    return replace(
        plan,
        layout=layout,
        nbytes=sum(tensor.length for tensor in layout if tensor.dtype not in STRING_DTYPES),
        strings=tuple(i for i, tensor in enumerate(layout) if tensor.dtype in STRING_DTYPES),
    )


class RowsOf(CallbackTask):
    __slots__ = ("_request",)

    def __init__(self, request: Task, plan: Plan) -> None:
        """`plan` is the request's `of_rows`."""
        settle_strings(request)
        with_rows = {tensor.name for tensor in plan.layout}
        rows, shared, digest, nbytes = [], {}, blake2b(), plan.nbytes
        for tensor, buffer in zip(request.plan.layout, request.buffers, strict=True):
            if tensor.name in with_rows:
                rows.append(buffer)
                continue
            shared[tensor.name] = value = tensor.view(buffer).copy()
            is_text = tensor.dtype in STRING_DTYPES
            data = ascii(value.tolist()).encode() if is_text else value.tobytes()
            digest.update(f"{tensor} {len(data)} ".encode() + data)
            nbytes += len(data)
        plan = replace(plan, key=plan.key + digest.hexdigest(), shared=shared, nbytes=nbytes)
        self._request = request
        super().__init__(plan, rows, request.complete, request.deadline, request.priority, request)

    def can_move(self) -> bool:
        return self._request.can_move()


class WithShared(Session):
    """A session whose shared inputs have these values, so that the rest all have rows."""

    def __init__(self, session: Session, shared: Tensors) -> None:
        self.spec = session.spec and session.spec.without(shared)
        self.shares_memory = session.shares_memory
        self._session = session
        self._shared = shared

    def run(
        self,
        feeds: Tensors,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Tensors:
        shared = {name: value.copy() for name, value in self._shared.items()}
        return self._session.run({**feeds, **shared}, fetches, targets, options)
