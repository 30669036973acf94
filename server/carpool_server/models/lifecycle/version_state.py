"""The life of one version of a model. It has no threads and does no I/O.

A version holds at most one `served` copy, which takes requests, and one `attempt` to make the next.
The copy gives way only to `retire` or to a successful attempt, whose copy waits as the `heir` if it
has not answered and the served one has. An attempt that is no longer the
version's own has been abandoned, and whatever comes of it is thrown away.
"""

import enum
import math
from dataclasses import dataclass

from carpool_server.models.lifecycle.recipes import Recipe
from carpool_server.serving.registry import State, VersionStatus
from carpool_server.serving.served import ServedVersion
from carpool_server.serving.tryout import Tryout


class Phase(enum.Enum):
    UNLOADED = enum.auto()
    LOADING = enum.auto()
    FAILED = enum.auto()
    READY = enum.auto()
    RELOADING = enum.auto()
    """One copy takes requests while the next is loaded from newer files or settings."""
    UNLOADING = enum.auto()


_TRANSITIONS: dict[Phase, dict[str, Phase]] = {
    Phase.UNLOADED: {"begin": Phase.LOADING},
    Phase.LOADING: {
        "begin": Phase.LOADING,
        "succeed": Phase.READY,
        "fail": Phase.FAILED,
        "abandon": Phase.UNLOADED,
    },
    Phase.FAILED: {"begin": Phase.LOADING, "abandon": Phase.UNLOADED},
    Phase.READY: {
        "begin": Phase.RELOADING,
        "abandon": Phase.READY,
        "retire": Phase.UNLOADING,
        "reject": Phase.FAILED,
    },
    Phase.RELOADING: {
        "begin": Phase.RELOADING,
        "succeed": Phase.READY,
        "fail": Phase.READY,
        "abandon": Phase.READY,
    },
    Phase.UNLOADING: {"begin": Phase.LOADING, "closed": Phase.UNLOADED},
}


@dataclass(eq=False)
class Attempt:
    name: str
    number: int
    recipe: Recipe
    started: float = math.inf
    """When a thread took it up."""
    outdated: bool = False
    """A model that this pipeline may use has changed since, so a failure would prove nothing."""


@dataclass(frozen=True)
class Failure:
    message: str
    passing: bool = False
    """The files were in flux, so the next poll tries again even if they look as they did."""
    waiting_for: frozenset[str] = frozenset()
    """The models that a pipeline lacks."""
    lacked_a_thread: bool = False
    """It never began, since loads that had hung held every thread."""


class VersionState:
    def __init__(self) -> None:
        self.phase = Phase.UNLOADED
        self.served: ServedVersion | None = None
        self.served_from: Recipe | None = None
        """What the newest copy was made from, which is the heir if there is one."""
        self.heir: ServedVersion | None = None
        self.tryout: Tryout | None = None
        """That of the newest copy, until it has answered."""
        self._older_from: Recipe | None = None
        self.attempt: Attempt | None = None
        self.failure: Failure | None = None
        """The latest. It stays during a retry."""
        self.reported = ""
        """What the log has said of it, so that a retry that fails alike adds nothing."""
        self.failed_from: Recipe | None = None
        """What is not worth trying again."""
        self.closing = 0
        """Copies that take no more requests, and are finishing those that they have."""

    @property
    def status(self) -> VersionStatus:
        state = State.READY if self.phase is Phase.RELOADING else State[self.phase.name]
        return VersionStatus(state, self.failure.message if self.failure else "")

    def begin(self, attempt: Attempt) -> None:
        self._move("begin")
        self.attempt, self.failed_from = attempt, None

    def succeed(
        self, served: ServedVersion, recipe: Recipe, tryout: Tryout | None
    ) -> list[ServedVersion]:
        """Like the others that return copies, it returns those that are now to be closed."""
        self._move("succeed")
        if self.heir is None:
            self._older_from = self.served_from
        replaced, self.heir, self.served_from, self.tryout = self.heir, served, recipe, tryout
        self.attempt = self.failure = None
        self.reported = ""
        return self._to_close(replaced) + self.settle_tryout()

    def settle_tryout(self) -> list[ServedVersion]:
        """Acts on what the newest copy has done with the requests that it was tried on."""
        if self.tryout and self.tryout.candidate.meters.has_answered:
            self.tryout = None
        if self.tryout and self.tryout.failure and not self.attempt:
            self.failure, self.failed_from = Failure(self.tryout.failure), self.served_from
            if self.heir:
                rejected, self.heir, self.served_from = self.heir, None, self._older_from
            else:
                self._move("reject")
                rejected, self.served, self.served_from = self.tryout.candidate, None, None
            self.tryout = None
            return self._to_close(rejected)
        if self.heir and not (self.tryout and self.served and self.served.works):
            replaced, self.served, self.heir = self.served, self.heir, None
            return self._to_close(replaced)
        return []

    def fail(self, failure: Failure) -> None:
        self._move("fail")
        assert self.attempt is not None
        self.failure, self.failed_from, self.attempt = failure, self.attempt.recipe, None

    def abandon(self) -> None:
        """Forgets the attempt in progress, and any that failed."""
        self._move("abandon")
        self.attempt = self.failure = self.failed_from = None
        self.reported = ""

    def retire(self) -> list[ServedVersion]:
        self.abandon()
        self._move("retire")
        retired = self._to_close(self.served, self.heir)
        self.served = self.heir = self.served_from = self.tryout = None
        return retired

    def closed(self) -> None:
        self.closing -= 1
        if self.phase is Phase.UNLOADING and not self.closing:
            self._move("closed")

    def _to_close(self, *copies: ServedVersion | None) -> list[ServedVersion]:
        closing = [copy for copy in copies if copy]
        self.closing += len(closing)
        return closing

    def _move(self, event: str) -> None:
        self.phase = _TRANSITIONS[self.phase][event]
