"""Shows callers other shapes, bounds or fewer outputs than the model itself has."""

from collections.abc import Sequence

from carpool_batching import (
    DEFAULT_OPTIONS,
    Code,
    RunOptions,
    Session,
    SessionError,
    SessionSpec,
    Tensors,
    TensorSpec,
)
from carpool_batching.core.dtypes import Array
from carpool_server.settings import ModelSettings

# From one shape to another, whose free dimensions (-1) pair up in order.
_Change = tuple[Sequence[int], Sequence[int]]


class ReshapingSession(Session):
    """Has `spec`, and applies the `reshape` settings on the way in and out. It copies nothing."""

    spec: SessionSpec

    def __init__(self, session: Session, spec: SessionSpec, settings: ModelSettings) -> None:
        self.spec = spec
        self.shares_memory = session.shares_memory
        self._session = session
        self._all_outputs = tuple(spec.outputs)
        self._inward: dict[str, _Change] = {
            name: (given.shape, given.reshape)
            for name, given in settings.inputs.items()
            if given.shape is not None and given.reshape is not None
        }
        self._outward: dict[str, _Change] = {
            name: (given.reshape, given.shape)
            for name, given in settings.outputs.items()
            if given.shape is not None and given.reshape is not None
        }

    def run(
        self,
        feeds: Tensors,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Tensors:
        feeds = _reshaped(feeds, self._inward, "input", Code.INVALID_ARGUMENT)
        outputs = self._session.run(feeds, fetches or self._all_outputs, targets, options)
        return _reshaped(outputs, self._outward, "the model's output", Code.INTERNAL)

    def close(self) -> None:
        self._session.close()


def _reshaped(tensors: Tensors, changes: dict[str, _Change], kind: str, code: Code) -> Tensors:
    def change(name: str, array: Array) -> Array:
        before, after = changes[name]
        if len(before) != array.ndim or any(
            size not in (-1, actual) for size, actual in zip(before, array.shape, strict=True)
        ):
            expected = TensorSpec("bool", before).shape_text()
            raise SessionError(
                code, f"{kind} {name!r} has shape {list(array.shape)}, expected {expected}"
            )
        free = (actual for size, actual in zip(before, array.shape, strict=True) if size == -1)
        return array.reshape([next(free) if size == -1 else size for size in after])

    return {name: change(name, x) if name in changes else x for name, x in tensors.items()}
