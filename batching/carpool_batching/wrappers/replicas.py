"""Several copies of a model as one session."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from carpool_batching.core.session import DEFAULT_OPTIONS, RunOptions, Session, Tensors


class Replicas(Session):
    """Runs each call on a copy that is free. List a copy as often as it may be entered at once.

    A copy for which `is_down` is true gets no call while there is one for which it is not.
    """

    shares_memory = False

    def __init__(
        self, sessions: Sequence[Session], is_down: Callable[[Session], object] = lambda _: False
    ) -> None:
        if not sessions:
            raise ValueError("there must be at least one replica")
        self.spec = sessions[0].spec
        self._sessions = list(dict.fromkeys(sessions))
        self._is_down = is_down
        self._freed = threading.Condition()
        self._free = list(reversed(sessions))  # The last to be freed is the first to be taken.

    def run(
        self,
        feeds: Tensors,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Tensors:
        with self._freed:
            while (session := self._take()) is None:
                self._freed.wait()
        try:
            if not session.shares_memory:
                return session.run(feeds, fetches, targets, options)
            # Copied here, because the next call may have this copy before our caller has looked.
            return _copied(session.run(_copied(feeds), fetches, targets, options))
        finally:
            with self._freed:
                self._free.append(session)
                self._freed.notify_all()

    def _take(self) -> Session | None:
        for place in reversed(range(len(self._free))):
            if not self._is_down(self._free[place]):
                return self._free.pop(place)
        in_use = (session for session in self._sessions if session not in self._free)
        return self._free.pop() if self._free and all(map(self._is_down, in_use)) else None

    def close(self) -> None:
        with ExitStack() as closing:
            for session in self._sessions:
                closing.callback(session.close)


def _copied(tensors: Tensors) -> Tensors:
    return {name: tensor.copy() for name, tensor in tensors.items()}
