"""How to put one signature behind a queue.

The check, the warm-up and the server each build their own queue from it, so that what is tried is
what is served.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

from carpool_batching import (
    BatchingOptions,
    BatchingSession,
    MapSession,
    QueuedSession,
    Session,
    SessionSpec,
    Verdict,
)
from carpool_batching.safety import CheckedSession, Extremes
from carpool_batching.scheduling.trial import trial_options, trial_scheduler
from carpool_server.models.loading.declared import (
    declared_spec,
    most_rows,
    with_scalars_reshaped,
    without_row_bounds,
)
from carpool_server.models.loading.reshaping import ReshapingSession
from carpool_server.serving.served import Mode
from carpool_server.settings import BatchingSettings, ModelSettings


@dataclass(frozen=True)
class Blueprint:
    settings: ModelSettings
    own_spec: SessionSpec
    spec: SessionSpec
    """With the settings applied."""
    options: BatchingOptions
    among_many: bool
    """Whether the model has other signatures, which the settings may be meant for."""
    effect_free: bool
    """Whether its graph shows that a run changes nothing, so that real requests may be repeated."""
    mode: Mode = "off"
    note: str = ""
    """Why it has that mode, in a sentence or two for people."""
    verdict: Verdict | None = None

    @classmethod
    def of(
        cls, own: SessionSpec, settings: ModelSettings, among_many: bool, knows_state: bool = False
    ) -> Self:
        settings = with_scalars_reshaped(settings, own)
        spec = declared_spec(own, settings)
        options = _batching_options(settings.batching, spec if among_many else None, most_rows(own))
        options = replace(options, shared_inputs=_shared_inputs(spec, settings.batching))
        # Nothing shows what a custom operator does.
        effect_free = knows_state and not (spec.stateful or settings.execution.imports)
        return cls(settings, own, spec, options, among_many, effect_free)

    def in_mode(self, mode: Mode, note: str, verdict: Verdict | None = None) -> Self:
        return replace(self, mode=mode, note=note, verdict=verdict)

    def paddings(self) -> list[Self]:
        """The ways to pad every input that are worth a check: with its outputs trimmed, and not."""
        inputs, outputs = (
            [name for name, x in tensors.items() if x.shape is None or None in x.shape[1:]]
            for tensors in (self.spec_of_rows.inputs, self.spec.outputs)
        )
        if not inputs or self.options.pad or not self.settings.batching.pad_all:
            return []
        zeros: dict[str, float | str | bytes] = {"string": "", "bytes": b"", "bool": False}
        pad = {name: zeros.get(self.spec.inputs[name].dtype, 0) for name in inputs}
        trims = [dict.fromkeys(outputs, inputs[0]), {}] if outputs else [{}]
        return [replace(self, options=replace(self.options, pad=pad, trim=trim)) for trim in trims]

    @property
    def spec_of_rows(self) -> SessionSpec:
        return self.spec.without(self.options.shared_inputs)

    @property
    def is_trusted(self) -> bool:
        """Whether the settings ask for merging even with no evidence."""
        return self.settings.batching.mode != "auto" or not self.settings.batching.safety_check

    @property
    def precision(self) -> str:
        """A GPU multiplies float32 in TF32, which has the digits of float16."""
        if self.settings.text and self.settings.text.precision != "float32":
            return self.settings.text.precision
        return "float64" if self.settings.execution.is_on_cpu else "float16"

    @property
    def extremes(self) -> Extremes:
        return Extremes.ALL if self.settings.execution.is_on_cpu else Extremes.FINITE_FLOATS

    def is_checked_in_service(self, verdict: Verdict) -> bool:
        """Whether real requests could change its mode."""
        batching = self.settings.batching
        is_open = batching.safety_check and batching.mode != "batch" and not verdict.unsafe
        return is_open and self.effect_free and self.options.max_batch_size > 1

    def adapt(self, session: Session, mode: Mode) -> Session:
        """The model as its queue sees it."""
        spec = self.spec
        if mode == "batch" and most_rows(self.own_spec):
            # The model's own bound is on a run. A larger request is split, so it is no error.
            spec = declared_spec(without_row_bounds(self.own_spec), self.settings)
        tensors = (*self.settings.inputs.values(), *self.settings.outputs.values())
        if spec == self.own_spec and all(tensor.reshape is None for tensor in tensors):
            return session
        return ReshapingSession(session, spec, self.settings)

    def checked_queue(self, session: Session, verdict: Verdict, **queueing: Any) -> CheckedSession:
        return CheckedSession(
            self.adapt(session, "batch"),
            self.options,
            verdict=verdict,
            trusted=self.is_trusted,
            precision=self.precision,
            extremes=self.extremes,
            **queueing,
        )

    def trial_queue(self, session: Session, mode: Mode) -> QueuedSession:
        """For `run_together`. It needs no closing."""
        trial = replace(self, mode=mode, options=trial_options(self.options))
        return trial.queue(session, scheduler=trial_scheduler())

    def queue(self, session: Session, **queueing: Any) -> QueuedSession:
        mode, options, batching = self.mode, self.options, self.settings.batching
        session = self.adapt(session, mode)
        if mode == "map":
            return MapSession(
                session,
                options,
                shared_inputs=options.shared_inputs,
                max_rows_in_flight=batching.max_rows_in_flight,
                **queueing,
            )
        return (BatchingSession if mode == "batch" else QueuedSession)(session, options, **queueing)


def _shared_inputs(spec: SessionSpec, settings: BatchingSettings) -> tuple[str, ...]:
    """Where merging is asked for, an input that cannot have rows is shared without being named."""
    implied = without_rows(spec) if settings.mode in ("batch", "prefer_batch") else []
    return tuple(name for name in spec.inputs if name in (*settings.shared_inputs, *implied))


def without_rows(spec: SessionSpec) -> list[str]:
    """The required inputs of a fixed size, if there are others beside them that have rows."""
    required = spec.required
    if not any(x.has_rows for x in required.values()):
        return []
    return [
        name
        for name, x in required.items()
        if x.shape == () or (x.shape and spec.strict_shapes and not x.has_rows)
    ]


def _batching_options(
    settings: BatchingSettings, only: SessionSpec | None, row_bound: int | None
) -> BatchingOptions:
    """With `only`, the tables are cut down to the tensors of that one signature."""
    pad = {name: v for name, v in settings.pad.items() if only is None or name in only.inputs}
    largest = min(settings.max_batch_size, row_bound or settings.max_batch_size)
    allowed = settings.allowed_batch_sizes
    return BatchingOptions(
        max_batch_size=largest,
        batch_timeout_ms=settings.batch_timeout_ms,
        allowed_batch_sizes=allowed and (*(size for size in allowed if size < largest), largest),
        max_batch_bytes=settings.max_batch_bytes,
        max_queued_rows=settings.max_queued_rows,
        max_queued_bytes=settings.max_queued_bytes,
        queue_timeout_ms=settings.queue_timeout_ms,
        pad=pad,
        trim={
            output: source
            for output, source in settings.trim.items()
            if only is None or (output in only.outputs and source in only.inputs)
        },
        rerun_failed=settings.rerun_failed,
    )
