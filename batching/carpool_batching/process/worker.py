"""A child process that is replaced when it dies, and the sessions that run in it.

The thread that makes a call holds the worker's lock, and it is the one that notices a death, starts
the replacement or waits for one. Between calls a keeper thread takes the same steps, but never
waits while it holds the lock.
"""

import contextlib
import functools
import logging
import math
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from carpool_batching.core.errors import Code, SessionClosed, SessionError
from carpool_batching.core.layout import Buffer
from carpool_batching.core.session import DEFAULT_OPTIONS, RunOptions, Session, Tensors
from carpool_batching.core.spec import SessionSpec
from carpool_batching.process import messages
from carpool_batching.process.backoff import Backoff
from carpool_batching.process.channel import Channel
from carpool_batching.process.factory import Factory, dump_factory
from carpool_batching.process.handle import ChildLost, ChildProcess

_log = logging.getLogger(__name__)

_CHECK_CLOSED_EVERY_S = 0.1
_TEND_EVERY_S = 0.25
# A replacement is overdue once it has taken this long, and this many times what the first load did.
_OVERDUE_S, _OVERDUE_LOADS = 5.0, 3


class WorkerProcess:
    """Runs the sessions that `factory` makes in one spawned child, one call at a time.

    The constructor returns when they are loaded. If the factory raises, so does the constructor:
    a `SessionError` with the same message, whose `__cause__` shows the child's traceback.

    A child is killed if one run takes `run_timeout` seconds, if loading takes `start_timeout`, or
    if closing takes `close_timeout`. `intra_op_threads` caps its numeric libraries' threads.
    `aside` is given, to keep, our end of each child's `side_channel`.
    """

    def __init__(
        self,
        factory: Factory,
        *,
        name: str,
        run_timeout: float | None = None,
        start_timeout: float | None = None,
        close_timeout: float = 10.0,
        intra_op_threads: int | None = None,
        backoff: Backoff | None = None,
        aside: Callable[[Channel], object] | None = None,
    ) -> None:
        _require_positive(
            run_timeout=run_timeout,
            start_timeout=start_timeout,
            close_timeout=close_timeout,
            intra_op_threads=intra_op_threads,
        )
        self.name = name
        self.restarts = 0
        """How many children have been started in place of another."""
        self._title = f"the worker process of {name!r}"
        self._spawn = functools.partial(
            ChildProcess, name, dump_factory(factory), intra_op_threads, aside
        )
        self._run_timeout = run_timeout
        self._start_timeout = start_timeout or math.inf
        self._close_timeout = close_timeout
        self._closed = threading.Event()

        self._lock = threading.Lock()  # Guards the next five, and is held throughout a call.
        self._backoff = backoff or Backoff()
        self._start_error: Exception | None = None
        self._loaded = False
        self._lost_at = began = self._backoff.clock()
        self._child: ChildProcess | None = self._spawn()
        try:
            self._specs = self._await_specs(self._child, math.inf)
        except BaseException:
            self._drop_child()
            raise
        self._loaded = True
        self._patience = max(_OVERDUE_S, _OVERDUE_LOADS * (self._backoff.clock() - began))
        self._open_signatures = set(self._specs)
        self.sessions: dict[str, Session] = {
            signature: _Signature(self, signature, spec) for signature, spec in self._specs.items()
        }
        keeping = functools.partial(_keep, weakref.ref(self), self._closed)
        self._keeper = threading.Thread(target=keeping, name="carpool-keeper", daemon=True)
        self._keeper.start()

    @property
    def pid(self) -> int | None:
        """The id of the latest child; `None` between children and after closing."""
        child = self._child
        return None if child is None else child.pid

    def trouble(self) -> str:
        """Why a run would not be answered, or nothing. An ordinary restart only delays it."""
        if self._loaded or self._closed.is_set():
            return ""
        if error := self._start_error:
            return f"{self._title} could not restart: {error}"
        if self._backoff.clock() - self._lost_at > self._patience:
            return f"{self._title} has been restarting for over {self._patience:.0f} s"
        return ""

    def close(self) -> None:
        """Lets a run in progress finish, closes the child's sessions and ends it."""
        self._closed.set()
        while not self._lock.acquire(timeout=self._close_timeout):
            if child := self._child:
                child.kill()
        try:
            self._drop_child(grace=self._close_timeout if self._loaded else 0.0)
        finally:
            self._lock.release()
        self._keeper.join()

    def kill(self) -> None:
        """Like `close`, but with no wait for a run in progress or for the child's sessions."""
        self._closed.set()
        if child := self._child:
            child.kill()
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _close_signature(self, signature: str) -> None:
        self._open_signatures.discard(signature)
        if not self._open_signatures:
            self.close()

    def _tend(self) -> None:
        """Takes the next step towards a loaded child, unless a call is there to take it."""
        if self._loaded and (child := self._child) and not child.has_hung_up():
            return
        if not self._lock.acquire(blocking=False):
            return
        try:
            if self._closed.is_set():
                return
            if self._loaded and self._child and self._child.has_hung_up():
                self._child.exchange(None, None)  # To learn its fate.
            elif not self._loaded and not self._backoff.remaining():
                self._load_replacement(deadline=time.monotonic())
        except ChildLost as lost:
            self._replace(str(lost))
        finally:
            self._lock.release()

    def _run(self, call: messages.Call) -> Tensors:
        if call.signature not in self._open_signatures:
            raise SessionClosed
        encoded = messages.encode_call(call)
        deadline = math.inf if call.options.deadline is None else call.options.deadline
        with self._lock:
            try:
                return self._call_child(encoded, deadline)
            except ChildLost as lost:
                if lost.during_call:
                    raise self._blame_run(lost) from None
            # The model never saw the call. Only one more try, in case its size is what kills.
            try:
                return self._call_child(encoded, deadline)
            except ChildLost as lost:
                raise self._blame_run(lost) from None

    def _blame_run(self, lost: ChildLost) -> SessionError:
        if self._closed.is_set():
            return SessionError(Code.UNAVAILABLE, f"{self._title} was closed during the run")
        return SessionError(Code.INTERNAL, f"{self._title} {lost}")

    def _call_child(self, encoded: list[Buffer], deadline: float) -> Tensors:
        child = self._loaded_child(deadline)
        try:
            reply = child.exchange(encoded, self._run_timeout)
        except ChildLost as lost:
            self._replace(str(lost))
            raise
        except BaseException:
            self._drop_child()
            raise
        try:
            outputs = messages.decode_outputs(reply)
        except messages.ProcessRuined as ruin:
            self._replace(f"can run nothing more ({ruin})")
            # The process that is ruined is not this one.
            raise SessionError(ruin.code, ruin.message) from ruin.__cause__
        except SessionError:
            self._backoff.answered()
            raise
        self._backoff.answered()
        return outputs

    def _replace(self, fate: str) -> None:
        """Starts the next child now if that is allowed, so that it loads before it is needed."""
        self._drop_child()
        if self._closed.is_set():
            return
        _log.warning("%s %s; replacing it", self._title, fate)
        self._backoff.crashed()
        if not self._backoff.remaining():
            with contextlib.suppress(OSError):  # The next run tries again, and reports it.
                self._restart()

    def _restart(self) -> ChildProcess:
        self._child = self._spawn()
        self.restarts += 1
        return self._child

    def _drop_child(self, grace: float = 0.0) -> None:
        if self._loaded:
            self._lost_at = self._backoff.clock()
        child, self._child, self._loaded = self._child, None, False
        if child is not None:
            child.close(grace)

    def _loaded_child(self, deadline: float) -> ChildProcess:
        while not self._closed.is_set():
            if self._child is not None and self._loaded:
                return self._child
            if time.monotonic() >= deadline:
                raise SessionError(
                    Code.DEADLINE_EXCEEDED, f"the deadline passed while {self._title} restarted"
                )
            if not (pause := self._backoff.remaining()):
                self._load_replacement(deadline)
            elif self._start_error is None:
                self._closed.wait(min(pause, deadline - time.monotonic()))
            else:
                # No waiting here: nothing suggests that the next child will do better.
                raise SessionError(
                    Code.UNAVAILABLE, f"{self._title} could not restart: {self._start_error}"
                ) from self._start_error
        raise SessionClosed

    def _load_replacement(self, deadline: float) -> None:
        try:
            if self._await_specs(self._child or self._restart(), deadline) != self._specs:
                raise SessionError(Code.INTERNAL, "the model's inputs or outputs have changed")
        except _StillLoading:
            return
        except (SessionError, OSError) as error:
            self._drop_child()
            _log.warning("%s could not restart: %s", self._title, error, exc_info=error)
            self._start_error = error
            self._backoff.failed_to_start()
            return
        self._loaded, self._start_error = True, None
        self._backoff.started()

    def _await_specs(self, child: ChildProcess, deadline: float) -> messages.Specs:
        while not child.has_spoken(min(_CHECK_CLOSED_EVERY_S, deadline - time.monotonic())):
            if time.monotonic() - child.started_at >= self._start_timeout:
                raise SessionError(
                    Code.INTERNAL, f"{self._title} did not load within {self._start_timeout:g} s"
                )
            if self._closed.is_set() or time.monotonic() >= deadline:
                raise _StillLoading
        try:
            return messages.decode_specs(child.exchange(None, None))
        except ChildLost as lost:
            raise SessionError(Code.INTERNAL, f"{self._title} {lost} while loading") from None


def _keep(reference: weakref.ref[WorkerProcess], closed: threading.Event) -> None:
    """The reference is weak, so that a worker that is dropped unclosed still ends its child."""
    while not closed.wait(_TEND_EVERY_S) and (worker := reference()):
        try:
            worker._tend()
        except Exception:
            _log.exception("%s could not be looked after", worker._title)
        del worker


class _StillLoading(Exception):
    """The caller has stopped waiting for a child, which goes on loading for the next."""


class _Signature(Session):
    """One of a worker's sessions."""

    shares_memory = False

    def __init__(self, worker: WorkerProcess, signature: str, spec: SessionSpec | None) -> None:
        self.worker = worker
        self.spec = spec
        self._signature = signature

    def run(
        self,
        feeds: Tensors,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Tensors:
        return self.worker._run(messages.Call(self._signature, feeds, fetches, targets, options))

    def close(self) -> None:
        self.worker._close_signature(self._signature)


class ProcessSession(_Signature):
    """The session that `factory` makes, run in a child. `settings` are those of `WorkerProcess`."""

    def __init__(
        self, factory: Callable[[], Session], *, name: str = "session", **settings: Any
    ) -> None:
        worker = WorkerProcess(functools.partial(_only_session, factory), name=name, **settings)
        super().__init__(worker, "", worker.sessions[""].spec)


def _only_session(factory: Callable[[], Session]) -> Mapping[str, Session]:
    return {"": factory()}


def _require_positive(**settings: float | None) -> None:
    for name, value in settings.items():
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be a positive, finite number; got {value}")
