"""The life of one version of a model. It has no threads and does no I/O.

A version holds at most one `served` copy, which takes requests, and is `loading` at most one more.
The copy gives way only to `retire` or to a load that succeeds, whose copy waits as the `heir` if it
has not answered and the served one has. Methods that return copies return those to be closed.
While it sleeps, `served` is a stand-in, which the next load replaces whatever comes of that.
"""

from dataclasses import replace

from carpool_server.backends import LoadError
from carpool_server.models.recipes import Recipe
from carpool_server.serving.registry import State, VersionStatus
from carpool_server.serving.served import ServedVersion
from carpool_server.serving.sleeping import SleepingVersion
from carpool_server.serving.tryout import Tryout


class VersionState:
    def __init__(self) -> None:
        self.served: ServedVersion | None = None
        self.served_from: Recipe | None = None
        """What the newest copy was made from, which is the heir if there is one."""
        self.heir: ServedVersion | None = None
        self.tryout: Tryout | None = None
        """That of the newest copy, until it has answered."""
        self._older_from: Recipe | None = None
        self.loading: Recipe | None = None
        """A load of any other object, even an equal one, has been abandoned."""
        self.outdated = False
        """A model that this pipeline may use changed during its load, so failing proves nothing."""
        self.failure: LoadError | None = None
        """The latest. It stays during a retry."""
        self.reported = ""
        """What the log has said of it, so that a retry that fails alike adds nothing."""
        self.failed_from: Recipe | None = None
        """What is not worth trying again."""
        self.closing = 0
        """Copies that take no more requests, and are finishing those that they have."""

    @property
    def asleep(self) -> SleepingVersion | None:
        return self.served if isinstance(self.served, SleepingVersion) else None

    @property
    def state(self) -> State:
        if self.served:
            return State.SLEEPING if self.asleep else State.READY
        if self.loading:
            return State.LOADING
        if self.failure:
            return State.FAILED
        return State.UNLOADING if self.closing else State.UNLOADED

    @property
    def status(self) -> VersionStatus:
        return VersionStatus(self.state, str(self.failure or ""))

    def begin(self, recipe: Recipe) -> Recipe:
        self.loading, self.failed_from, self.outdated = replace(recipe), None, False
        return self.loading

    def succeed(
        self, served: ServedVersion, recipe: Recipe, tryout: Tryout | None
    ) -> list[ServedVersion]:
        if self.heir is None:
            self._older_from = self.served_from
        replaced, self.heir, self.served_from, self.tryout = self.heir, served, recipe, tryout
        self.abandon()
        return self._to_close(replaced) + self.settle_tryout()

    def settle_tryout(self) -> list[ServedVersion]:
        """Acts on what the newest copy has done with the requests that it was tried on."""
        if self.tryout and self.tryout.candidate.meters.has_answered:
            self.tryout = None
        if self.tryout and self.tryout.failure and not self.loading:
            self.failure, self.failed_from = LoadError(self.tryout.failure), self.served_from
            rejected, self.tryout = self.tryout.candidate, None
            if self.heir:
                self.heir, self.served_from = None, self._older_from
            else:
                self.served = self.served_from = None
            return self._to_close(rejected)
        works = self.served and self.served.works and not self.asleep
        if self.heir and not (self.tryout and works):
            replaced, self.served, self.heir = self.served, self.heir, None
            return self._to_close(replaced)
        return []

    def fail(self, failure: LoadError) -> list[ServedVersion]:
        failed_from = None if self.outdated else self.loading
        lost = self.retire() if self.asleep else []
        self.failure, self.failed_from, self.loading = failure, failed_from, None
        return lost

    def sleep(self, stand_in: SleepingVersion, tryout: Tryout | None) -> list[ServedVersion]:
        awake, self.served, self.tryout = self.served, stand_in, tryout
        stand_in.meters.sleeps += 1
        return self._to_close(awake)

    def abandon(self) -> None:
        """Forgets the load in progress, and any that failed."""
        self.loading = self.failure = self.failed_from = None
        self.reported = ""

    def retire(self) -> list[ServedVersion]:
        self.abandon()
        retired = self._to_close(self.served, self.heir)
        self.served = self.heir = self.served_from = self.tryout = None
        return retired

    def _to_close(self, *copies: ServedVersion | None) -> list[ServedVersion]:
        closing = [copy for copy in copies if copy]
        self.closing += len(closing)
        return closing
