"""Several copies of a model as one session."""

from collections.abc import Sequence
from contextlib import ExitStack
from queue import LifoQueue

from carpool_batching.session import DEFAULT_OPTIONS, RunOptions, Session, Tensors


class Replicas(Session):
    """Runs each call on a copy that is free. List a copy as often as it may be entered at once."""

    shares_memory = False

    def __init__(self, sessions: Sequence[Session]) -> None:
        if not sessions:
            raise ValueError("there must be at least one replica")
        self.spec = sessions[0].spec
        self._sessions = list(dict.fromkeys(sessions))
        self._free: LifoQueue[Session] = LifoQueue()
        for session in reversed(sessions):
            self._free.put(session)

    def run(
        self,
        feeds: Tensors,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Tensors:
        session = self._free.get()
        try:
            if not session.shares_memory:
                return session.run(feeds, fetches, targets, options)
            # Copied here, because the next call may have this copy before our caller has looked.
            return _copied(session.run(_copied(feeds), fetches, targets, options))
        finally:
            self._free.put(session)

    def close(self) -> None:
        with ExitStack() as closing:
            for session in self._sessions:
                closing.callback(session.close)


def _copied(tensors: Tensors) -> Tensors:
    return {name: tensor.copy() for name, tensor in tensors.items()}
