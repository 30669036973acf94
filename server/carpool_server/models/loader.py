"""Makes a version that is ready for requests out of a model's files and its settings."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from carpool_batching import (
    BatchingOptions,
    BatchingSession,
    Instances,
    MapSession,
    QueuedSession,
    Replicas,
    Scheduler,
    Session,
    SessionError,
    SessionSpec,
    TensorSpec,
    WorkerProcess,
)
from carpool_batching.cpus import usable_cpus
from carpool_server.backends import Backend, LoadError, LoadOptions, backend_for
from carpool_server.models.modes import choose_mode
from carpool_server.models.served import ServedSignature, ServedVersion
from carpool_server.observability.meters import VersionMeters
from carpool_server.settings import BatchingSettings, ModelSettings, OutputSettings

logger = logging.getLogger(__name__)

# A replacement for a worker process that takes longer than this to load counts as failed.
_WORKER_START_SECONDS = 600.0


def load_version(
    name: str, number: int, path: Path, settings: ModelSettings, scheduler: Scheduler
) -> ServedVersion:
    """Blocks while it loads. If it raises `LoadError`, it leaves nothing behind."""
    backend = backend_for(path)
    copies = _Copies(name, backend, settings, scheduler)
    meters = VersionMeters()
    with ExitStack() as on_failure:
        try:
            sessions = copies.load(path, on_failure)
            _check_names(settings, sessions)
            queueing = {
                "scheduler": scheduler,
                "pool": settings.execution.pool,
                "instances": Instances(copies.runs_at_once),
                "observer": meters,
            }
            signatures = {
                key: _serve(session, settings, queueing, among_many=len(sessions) > 1)
                for key, session in sessions.items()
            }
        except (SessionError, ValueError) as error:
            raise LoadError(str(error)) from error
        on_failure.pop_all()
    workers = copies.workers
    return ServedVersion(
        name=name,
        number=number,
        backend=backend.name,
        settings=settings,
        signatures=signatures,
        meters=meters,
        isolated=bool(workers),
        restarts=lambda: sum(worker.restarts for worker in workers),
    )


class _Copies:
    """How many copies of a model to load, where, and how many runs each may have at once."""

    def __init__(
        self, name: str, backend: Backend, settings: ModelSettings, scheduler: Scheduler
    ) -> None:
        execution = settings.execution
        pool = scheduler.pool(execution.pool).options
        self._name = name
        self._backend = backend
        self._settings = settings
        self._isolated = execution.isolation == "process" or (
            execution.isolation is None and backend.name == "python"
        )
        self._intra_op_threads = execution.intra_op_threads or pool.intra_op_threads
        self._instances = execution.instances or self._default_instances(max(1, pool.threads))
        self.runs_at_once = self._instances * len(execution.devices)
        self.workers: list[WorkerProcess] = []

    def load(self, path: Path, on_failure: ExitStack) -> dict[str, Session]:
        """One session for each signature, which may be entered `runs_at_once` times at once."""
        slots: list[Mapping[str, Session]] = []
        for instance in range(self._instances):
            for place, device in enumerate(self._settings.execution.devices):
                # On a GPU each copy has its own stream, so one can copy while another computes.
                shared = self._backend.reentrant and not self._isolated and device == "cpu"
                slots.append(
                    slots[place] if shared and instance else self._one(path, device, on_failure)
                )
        if all(slot is slots[0] for slot in slots):
            return dict(slots[0])
        return {key: Replicas([slot[key] for slot in slots]) for key in slots[0]}

    def _default_instances(self, threads: int) -> int:
        fit_the_cores = min(threads, max(1, usable_cpus() // self._intra_op_threads))
        if self._settings.batching.mode == "map":
            return fit_the_cores
        # A copy costs memory, and a Python model may count on being the only one.
        on_cpu = self._settings.execution.devices == ("cpu",)
        return fit_the_cores if self._backend.reentrant and on_cpu and not self._isolated else 1

    def _one(self, path: Path, device: str, on_failure: ExitStack) -> Mapping[str, Session]:
        settings = self._settings
        options = LoadOptions(
            device=device,
            intra_op_threads=self._intra_op_threads,
            attrs=settings.attrs,
            imports=settings.execution.imports,
            tags=settings.execution.tags,
            inputs=_declared(settings.inputs),
            outputs=_declared(settings.outputs),
        )
        load = partial(self._backend.load, path, options)
        if self._isolated:
            worker = WorkerProcess(
                load,
                name=self._name,
                run_timeout=settings.execution.run_timeout_s,
                start_timeout=_WORKER_START_SECONDS,
                intra_op_threads=self._intra_op_threads,
            )
            self.workers.append(worker)
            sessions = worker.sessions
        else:
            sessions = load()
        for session in sessions.values():
            on_failure.callback(session.close)
        return sessions


def _serve(
    session: Session, settings: ModelSettings, queueing: dict[str, Any], among_many: bool
) -> ServedSignature:
    assert session.spec is not None, "every backend declares its signatures"
    session.spec = spec = _bounded(session.spec, settings)
    batching = settings.batching
    options = _batching_options(batching, spec if among_many else None)
    mode, note = choose_mode(session, spec, options, settings, among_many)
    served: QueuedSession
    if mode == "batch":
        served = BatchingSession(session, options, **queueing)
    elif mode == "map":
        shared = [name for name in batching.shared_inputs if name in spec.inputs]
        in_flight = batching.max_rows_in_flight
        served = MapSession(
            session, options, shared_inputs=shared, max_rows_in_flight=in_flight, **queueing
        )
    else:
        served = QueuedSession(session, options, **queueing)
    return ServedSignature(served, served.spec or spec, mode, note)


def _batching_options(settings: BatchingSettings, only: SessionSpec | None) -> BatchingOptions:
    """With `only`, the tables are cut down to the tensors of that one signature."""
    pad = {name: v for name, v in settings.pad.items() if only is None or name in only.inputs}
    return BatchingOptions(
        max_batch_size=settings.max_batch_size,
        batch_timeout_ms=settings.batch_timeout_ms,
        allowed_batch_sizes=settings.allowed_batch_sizes,
        max_batch_bytes=settings.max_batch_bytes,
        max_queued_rows=settings.max_queued_rows,
        max_queued_bytes=settings.max_queued_bytes,
        pad=pad,
        trim={
            output: source
            for output, source in settings.trim.items()
            if only is None or (output in only.outputs and source in pad)
        },
        rerun_failed=settings.rerun_failed,
    )


def _check_names(settings: ModelSettings, sessions: Mapping[str, Session]) -> None:
    """A setting about a tensor that no signature has is a typing mistake."""
    specs = [session.spec for session in sessions.values() if session.spec]
    inputs = dict.fromkeys(name for spec in specs for name in spec.inputs)
    outputs = dict.fromkeys(name for spec in specs for name in spec.outputs)
    for key, named, kind, known in (
        ("inputs", settings.inputs, "input", inputs),
        ("outputs", settings.outputs, "output", outputs),
        ("batching.pad", settings.batching.pad, "input", inputs),
        ("batching.trim", settings.batching.trim, "output", outputs),
        ("batching.shared_inputs", settings.batching.shared_inputs, "input", inputs),
    ):
        for name in named:
            if name not in known:
                raise LoadError(f"{key}: there is no {kind} {name!r}, only {', '.join(known)}")


def _bounded(spec: SessionSpec, settings: ModelSettings) -> SessionSpec:
    inputs = dict(spec.inputs)
    for name, given in settings.inputs.items():
        if name in inputs and given.max_shape is not None:
            own = inputs[name]
            most = [None if size == -1 else size for size in given.max_shape]
            dims = [None] * len(most) if own.dims is None else own.dims
            if len(most) != len(dims):
                raise LoadError(f"inputs.{name}.max_shape needs one entry for each of {own}")
            inputs[name] = TensorSpec(own.dtype, dims, max_shape=most, optional=own.optional)
    return replace(spec, inputs=inputs)


def _declared(tensors: Mapping[str, OutputSettings]) -> dict[str, TensorSpec]:
    return {name: TensorSpec(t.dtype, t.shape) for name, t in tensors.items() if t.dtype}
