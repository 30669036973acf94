"""Applies the `[inputs]` and `[outputs]` settings to what a model declares itself."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from carpool_batching import SessionSpec, TensorSpec
from carpool_server.backends import LoadError
from carpool_server.settings import InputSettings, ModelSettings, OutputSettings

_Dims = Sequence[int | str | None]
_TABLE_LIMITS = {"max_batch_size": 8192, "max_queued_rows": 65536}


def model_side(tensors: Mapping[str, OutputSettings]) -> dict[str, TensorSpec]:
    """The tensors as the model has them, for a format that does not say."""
    return {
        name: TensorSpec(
            given.dtype,
            _model_shape(given),
            optional=isinstance(given, InputSettings) and given.optional,
        )
        for name, given in tensors.items()
        if given.dtype
    }


def check_names(settings: ModelSettings, specs: Sequence[SessionSpec]) -> None:
    """A setting about a tensor that no signature has is a typing mistake."""
    inputs = dict.fromkeys(name for spec in specs for name in spec.inputs)
    outputs = dict.fromkeys(name for spec in specs for name in spec.outputs)
    for key, named, kind, known in (
        ("inputs", settings.inputs, "input", inputs),
        ("outputs", settings.outputs, "output", outputs),
        ("class_names", settings.class_names, "output", outputs),
        ("batching.pad", settings.batching.pad, "input", inputs),
        ("batching.trim", settings.batching.trim, "output", outputs),
        ("batching.trim", settings.batching.trim.values(), "input", inputs),
        ("batching.shared_inputs", settings.batching.shared_inputs, "input", inputs),
    ):
        for name in named:
            if name not in known:
                raise LoadError(f"{key}: there is no {kind} {name!r}, only {', '.join(known)}")


def with_scalars_reshaped(settings: ModelSettings, own: SessionSpec) -> ModelSettings:
    """A scalar may be declared with a shape that holds one element, as it must be in Triton."""

    def reshaped(tables: Mapping[str, OutputSettings], specs: Mapping[str, TensorSpec]) -> object:
        return {
            name: given.model_copy(update={"shape": (1,) * len(given.shape), "reshape": ()})
            if given.shape
            and given.reshape is None
            and {*given.shape} <= {1, -1}
            and name in specs
            and specs[name].shape == ()
            else given
            for name, given in tables.items()
        }

    inputs, outputs = reshaped(settings.inputs, own.inputs), reshaped(settings.outputs, own.outputs)
    return settings.model_copy(update={"inputs": inputs, "outputs": outputs})


def declared_spec(own: SessionSpec, settings: ModelSettings) -> SessionSpec:
    """What callers see. Raises `LoadError` where the settings contradict the model."""
    inputs, outputs = dict(own.inputs), dict(own.outputs)
    for name, given in settings.inputs.items():
        if name in inputs:
            key = f"inputs.{name}"
            declared = _declared(key, inputs[name], given, may_widen=not own.strict_shapes)
            inputs[name] = _bounded(key, declared, given.max_shape)
    listed = {name: given for name, given in settings.outputs.items() if name in outputs}
    if settings.execution.declared_outputs_only and listed:
        fed_back = settings.sequence.state.values() if settings.sequence else ()
        outputs = {name: outputs[name] for name in (*listed, *fed_back) if name in outputs}
    for name, output in listed.items():
        # Exporters often record the example's size for an output that is really free.
        outputs[name] = _declared(f"outputs.{name}", outputs[name], output, may_widen=True)
    stateful = own.stateful or own.takes_sequence_id or bool(settings.execution.stateful)
    return replace(own, inputs=inputs, outputs=outputs, stateful=stateful)


def with_room_for_tables(settings: ModelSettings) -> ModelSettings:
    """A row of a table is small, and a thousand cost its model little more than one."""
    batching = settings.batching
    given = {*batching.model_fields_set, "max_batch_size" if batching.allowed_batch_sizes else ""}
    limits = {key: value for key, value in _TABLE_LIMITS.items() if key not in given}
    return settings.model_copy(update={"batching": batching.model_copy(update=limits)})


def most_rows(spec: SessionSpec) -> int | None:
    """The most rows that the model takes in one run, if it says."""
    return _least(x.max_shape[0] for x in spec.inputs.values() if x.has_rows and x.max_shape)


def without_row_bounds(spec: SessionSpec) -> SessionSpec:
    inputs = {
        name: TensorSpec(x.dtype, x.dims, max_shape=(None, *x.max_shape[1:]), optional=x.optional)
        for name, x in spec.inputs.items()
        if x.has_rows and x.max_shape
    }
    return replace(spec, inputs={**spec.inputs, **inputs})


def _model_shape(given: OutputSettings) -> tuple[int, ...] | None:
    return given.shape if given.reshape is None else given.reshape


def _declared(key: str, own: TensorSpec, given: OutputSettings, may_widen: bool) -> TensorSpec:
    shape = _model_shape(given)
    if not own.accepts_dtype(given.dtype or own.dtype) or not _fits(own, shape, may_widen):
        wanted = TensorSpec(given.dtype or own.dtype, own.dims if shape is None else shape)
        raise LoadError(f"{key} is declared as {wanted}, but the model has {own}")
    if given.shape is None or shape is None:
        return own
    # Each dimension that stays free keeps its name and its bound, wherever it moves to.
    unknown = [None] * len(shape)
    each = zip(shape, own.dim_names or unknown, own.max_shape or unknown, strict=True)
    free = iter([(name, most) for size, name, most in each if size == -1])
    dims = [next(free) if size == -1 else (size, None) for size in given.shape]
    bounds = [most for _, most in dims]
    return TensorSpec(
        own.dtype,
        [dim for dim, _ in dims],
        max_shape=bounds if any(bounds) else None,
        optional=own.optional,
    )


def _fits(own: TensorSpec, shape: Sequence[int] | None, may_widen: bool) -> bool:
    if shape is None or own.shape is None:
        return True
    return len(shape) == len(own.shape) and all(
        fixed in (None, size) or (may_widen and size == -1)
        for fixed, size in zip(own.shape, shape, strict=True)
    )


def _bounded(key: str, own: TensorSpec, max_shape: Sequence[int] | None) -> TensorSpec:
    if max_shape is None:
        return own
    unknown = [None] * len(max_shape)
    dims: _Dims = unknown if own.dims is None else own.dims
    if len(dims) != len(max_shape) or any(
        isinstance(size, int) and 0 <= most < size
        for size, most in zip(dims, max_shape, strict=True)
    ):
        raise LoadError(
            f"{key}.max_shape needs one entry for each dimension of {own}, none below a fixed size"
        )
    bounds = [_least(both) for both in zip(max_shape, own.max_shape or unknown, strict=True)]
    return TensorSpec(own.dtype, dims, max_shape=bounds, optional=own.optional)


def _least(bounds: Iterable[int | None]) -> int | None:
    return min((most for most in bounds if most is not None and most >= 0), default=None)
