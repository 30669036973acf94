"""The loaded copies of one version: how many, where, and how many runs they take at once."""

import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from pathlib import Path

from carpool_batching import (
    DEFAULT_OPTIONS,
    Code,
    PoolOptions,
    Replicas,
    RunOptions,
    Session,
    SessionError,
    SessionSpec,
    Tensors,
    WorkerProcess,
)
from carpool_batching.core.cpus import usable_cpus
from carpool_batching.core.errors import as_session_error
from carpool_server.backends import Backend, LoadError, LoadOptions
from carpool_server.backends.backend import TRITON_PYTHON
from carpool_server.backends.cuda_faults import CudaWatch
from carpool_server.backends.files import ModelFiles, load_copy
from carpool_server.models.loading.background import in_background
from carpool_server.models.loading.context import LoadContext
from carpool_server.models.loading.declared import model_side
from carpool_server.models.loading.samples import sample_by_column
from carpool_server.models.loading.snapshot import Snapshot
from carpool_server.serving.listed.link import Link
from carpool_server.settings import ModelSettings

logger = logging.getLogger(__name__)

_Copy = Mapping[str, Session]


class Copies:
    """Holds nothing until `load`. Whatever `load` raises, `close` frees what it had loaded."""

    def __init__(
        self,
        name: str,
        path: Path,
        backend: Backend,
        settings: ModelSettings,
        context: LoadContext,
        owns_folder: bool = False,
    ) -> None:
        execution = settings.execution
        pool = context.scheduler.pool(execution.pool).options
        self._name = name
        self._path = path
        self._owns_folder = owns_folder
        self._context = context
        self._files = ModelFiles(path)
        self._snapshot: Snapshot | None = None
        self._backend = backend
        self._settings = settings
        self._isolated = execution.isolation == "process" or (
            execution.isolation is None and backend.in_worker
        )
        self.links: list[Link] = []
        """For each worker of a model for Triton's Python backend, which always has workers."""
        self._isolated |= backend is TRITON_PYTHON
        self._intra_op_threads = execution.intra_op_threads or pool.intra_op_threads
        self._instances = execution.instances or self._default_instances(pool)
        self._sample = sample_by_column(settings) if backend.name == "tabular" else {}
        self.workers: list[WorkerProcess] = []
        self._copies: list[_Copy] = []
        # Each copy, as many times as it may be entered at once.
        self._slots: list[_Copy] = []
        # Trial runs that took too long, and may still be inside a copy.
        self._overdue: list[Future[Tensors]] = []
        self.answered = False
        """Whether any trial run has succeeded."""
        self.first_error: SessionError | None = None
        """That of the first trial run to fail, while none has succeeded."""

    def load(self) -> None:
        # These go back to the files later: a worker when it restarts, and Python whenever it likes.
        if self._isolated or self._backend.name == "python":
            self._snapshot = Snapshot(self._path, self._owns_folder)
            self._files = self._snapshot.files
        devices = [
            device
            for device in self._settings.execution.devices
            for _ in range(self._instances // self._runs_per_copy(device))
        ]
        if self._isolated:
            self._start_workers(devices)
        else:
            for device in devices:
                self._copies.append(load_copy(self._backend, self._files, self._options(device)))
                if self._is_stateful():
                    break
        if len(devices) > 1 and self._is_stateful():
            logger.warning(
                "Model %s is stateful, so it has one copy, on %s", self._name, devices[0]
            )
            self._keep_one()
        for copy, device in zip(self._copies, devices, strict=False):
            self._slots += [copy] * self._runs_per_copy(device)

    @property
    def specs(self) -> dict[str, SessionSpec]:
        """Of the signatures to serve."""
        specs = {key: session.spec for key, session in self._copies[0].items() if session.spec}
        only = self._settings.execution.signature
        if only and only not in specs:
            raise LoadError(f"there is no signature {only!r}, only {', '.join(specs)}")
        return {only: specs[only]} if only else specs

    @property
    def runs_at_once(self) -> int:
        return len(self._slots)

    @property
    def spoiled(self) -> bool:
        """Whether a trial run has hung, or has crashed a worker."""
        return bool(self._overdue) or any(worker.restarts for worker in self.workers)

    def renew_if_spoiled(self) -> None:
        if self.spoiled:
            self.close()
            self.load()

    def trouble(self) -> str:
        """Why no copy can answer just now, or nothing."""
        if workers := self.workers:
            troubles = [worker.trouble() for worker in workers]
            return troubles[0] if all(troubles) else ""
        sessions = (session for copy in self._copies for session in copy.values())
        return next((s.ruin for s in sessions if isinstance(s, CudaWatch) and s.ruin), "")

    def session(self, signature: str) -> Session:
        """It may be entered `runs_at_once` times at once."""
        if len(self._copies) == 1:
            return self._copies[0][signature]
        workers = {worker.sessions[signature]: worker for worker in self.workers}
        return Replicas(
            [slot[signature] for slot in self._slots],
            lambda session: workers and workers[session].trouble(),
        )

    def each(self, signature: str) -> list[Session]:
        return [copy[signature] for copy in self._copies]

    def losses(self) -> list[Callable[[], int]]:
        """For each copy, what counts the times that its memory was lost."""
        counts = [partial(getattr, worker, "restarts") for worker in self.workers]
        return [*counts] or [int] * len(self._copies)

    def trial_sessions(self, signature: str, seconds: float) -> list[Session]:
        """One for each copy. A run that takes longer than `seconds` fails, and spoils them all."""
        return [_Trial(copy[signature], seconds, self, self._overdue) for copy in self._copies]

    def close(self) -> None:
        copies, workers, overdue = self._copies, self.workers, self._overdue
        self._copies, self._slots, self.workers, self._overdue = [], [], [], []
        snapshot, self._snapshot = self._snapshot, None

        def close_all() -> None:
            wait(overdue)
            for copy in copies:
                _close(copy)
            if snapshot:
                snapshot.close()

        if not overdue:
            close_all()
            return
        for worker in workers:
            worker.kill()
        in_background(close_all)

    def _default_instances(self, pool: PoolOptions) -> int:
        """As many as fit the cores, where they cost no memory or the mode is made for them."""
        if self._settings.execution.devices != ("cpu",):
            return 1
        if not self._is_shareable() and self._settings.batching.mode != "map":
            return 1
        return max(1, min(pool.threads, usable_cpus() // self._intra_op_threads))

    def _is_shareable(self) -> bool:
        return self._backend.reentrant and not self._isolated

    def _runs_per_copy(self, device: str) -> int:
        # On a GPU each copy has its own stream, so one can copy while another computes.
        return self._instances if device == "cpu" and self._is_shareable() else 1

    def _is_stateful(self) -> bool:
        specs = self.specs.values()
        return self._settings.execution.stateful or any(spec.stateful for spec in specs)

    def _keep_one(self) -> None:
        """Each copy would have a state of its own."""
        while len(self._copies) > 1:
            _close(self._copies.pop())
        del self.workers[1:]

    def _start_workers(self, devices: Sequence[str]) -> None:
        if self._backend is TRITON_PYTHON:
            self.links = [Link(self._name, self._context.registry) for _ in devices]
        starts = [in_background(partial(self._start_worker, *each)) for each in enumerate(devices)]
        self.workers = [start.result() for start in starts if start.exception() is None]
        self._copies = [worker.sessions for worker in self.workers]
        for start in starts:
            start.result()
        options = self._options(devices[0])
        for signature, first in self._copies[0].items():
            spec = first.spec and self._backend.described(self._files.path, options, first.spec)
            for copy in self._copies:
                copy[signature].spec = spec

    def _start_worker(self, place: int, device: str) -> WorkerProcess:
        options = replace(self._options(device), instance=place)
        return WorkerProcess(
            partial(load_copy, self._backend, self._files, options),
            name=self._name,
            aside=self.links[place].attach if self.links else None,
            run_timeout=self._settings.execution.run_timeout_s,
            start_timeout=self._context.timeout_s,
            intra_op_threads=self._intra_op_threads,
        )

    def _options(self, device: str) -> LoadOptions:
        settings = self._settings
        return LoadOptions(
            name=self._name,
            device=device,
            runs_at_once=self._runs_per_copy(device),
            intra_op_threads=self._intra_op_threads,
            memory_arena=settings.execution.memory_arena,
            providers=settings.execution.providers,
            attrs=settings.attrs,
            imports=settings.execution.imports,
            tags=settings.execution.tags,
            inputs=model_side(settings.inputs),
            sample=self._sample,
            outputs=model_side(settings.outputs),
            stateful=bool(settings.execution.stateful),
            triton_config=settings.triton.config,
            text=settings.text,
            cache_dir=self._context.cache_dir,
            frozen=self._files.frozen,
        )


def _close(copy: _Copy) -> None:
    for session in copy.values():
        session.close()


class _Trial(Session):
    """Adds a run that takes too long to `overdue`, and starts none while that has any."""

    def __init__(
        self, session: Session, seconds: float, copies: Copies, overdue: list[Future[Tensors]]
    ) -> None:
        self.spec = session.spec
        self.shares_memory = session.shares_memory
        self._session = session
        self._seconds = seconds
        self._copies = copies
        self._overdue = overdue

    def run(
        self,
        feeds: Tensors,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Tensors:
        copies = self._copies
        try:
            outputs = self._in_time(partial(self._session.run, feeds, fetches, targets, options))
        except BaseException as raised:
            if not (copies.answered or copies.first_error):
                error = as_session_error(raised)
                # A new one, since the frames of the original would keep the model alive.
                copies.first_error = SessionError(error.code, error.message)
            raise
        copies.answered, copies.first_error = True, None
        return outputs

    def _in_time(self, run: Callable[[], Tensors]) -> Tensors:
        if not self._overdue:
            if wait([running := in_background(run)], self._seconds).done:
                return running.result()
            self._overdue.append(running)
        raise SessionError(Code.DEADLINE_EXCEEDED, f"a run took more than {self._seconds:g} s")
