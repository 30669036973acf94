"""A few threads for jobs that are mostly quick, and now and then never end."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

logger = logging.getLogger(__name__)

MAX_THREADS = 32
PATIENCE_SECONDS = 1.0


class Workers:
    """Runs `size` jobs at once, in order. One that outlasts `PATIENCE_SECONDS` stops counting.

    So slow jobs delay the rest by that long and no more, until there are `MAX_THREADS` of them.
    Threads end when nothing is waiting. They are daemons, since a job cannot be interrupted.
    """

    def __init__(self, name: str, size: int) -> None:
        self.max_threads = MAX_THREADS
        self._name = name
        self._size = size
        self._changed = threading.Condition()  # Guards the rest.
        self._waiting: deque[Callable[[], object]] = deque()
        # When each thread took up the job that it has.
        self._busy_since: dict[threading.Thread, float] = {}
        self._is_dispatching = False

    def submit(self, job: Callable[[], object]) -> None:
        with self._changed:
            self._waiting.append(job)
            if not self._is_dispatching:
                threading.Thread(target=self._dispatch, name=self._name, daemon=True).start()
                self._is_dispatching = True

    def wait_until_idle(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not (self._waiting or self._busy_since), timeout)

    def _dispatch(self) -> None:
        with self._changed:
            has_warned = False
            while self._waiting:
                is_full = len(self._busy_since) >= self.max_threads
                if is_full and not has_warned:
                    has_warned = True
                    logger.warning(
                        "All %d %s threads are slow or stuck, so other models must wait for one",
                        self.max_threads,
                        self._name,
                    )
                if is_full or self._prompt_jobs() >= self._size or not self._start_thread():
                    self._changed.wait(PATIENCE_SECONDS / 4)
            self._is_dispatching = False

    def _prompt_jobs(self) -> int:
        cutoff = time.monotonic() - PATIENCE_SECONDS
        return sum(since > cutoff for since in self._busy_since.values())

    def _start_thread(self) -> bool:
        # In a list, because a thread keeps its arguments, and so would keep the job, until it ends.
        first = [self._waiting[0]]
        thread = threading.Thread(target=self._work, args=(first,), name=self._name, daemon=True)
        try:
            thread.start()
        except RuntimeError:  # The system has no thread to spare. The job waits for the next try.
            return False
        self._waiting.popleft()
        self._busy_since[thread] = time.monotonic()
        return True

    def _work(self, next_job: list[Callable[[], object]]) -> None:
        thread = threading.current_thread()
        while next_job:
            try:
                next_job.pop()()
            except BaseException:
                logger.exception("A job on thread %s raised", self._name)
            with self._changed:
                del self._busy_since[thread]
                if self._waiting and self._prompt_jobs() < self._size:
                    next_job.append(self._waiting.popleft())
                    self._busy_since[thread] = time.monotonic()
                else:
                    self._changed.notify_all()
