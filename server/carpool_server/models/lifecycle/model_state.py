"""One model's versions, and what to do next about them. It has no threads and reads no files.

The supervisor tells it what has happened, then calls `step`, publishes `entry`, and only then
starts the loads and closes the copies that the step returned.
"""

import logging
from collections.abc import Callable, Iterable, Set
from dataclasses import replace
from time import monotonic

from carpool_server.backends import LoadError
from carpool_server.models.lifecycle.class_names import NamesByVersion
from carpool_server.models.lifecycle.traffic import TrafficSplit
from carpool_server.models.lifecycle.version_state import VersionState
from carpool_server.models.loading.attempts import FilesChanging
from carpool_server.models.loading.pipelines import WaitingForModels
from carpool_server.models.recipes import Offer, Recipe
from carpool_server.models.version_policy import Selection, select_versions
from carpool_server.serving.registry import ModelEntry, State, VersionStatus
from carpool_server.serving.served import ServedVersion
from carpool_server.serving.sleeping import SleepingVersion
from carpool_server.serving.tryout import Tryout
from carpool_server.serving.waiting import WaitingRoom

logger = logging.getLogger(__name__)

_UNLOADED_VERSIONS_LISTED = 10
_NOT_YET = (State.LOADING, State.UNLOADED)


class ModelState:
    """`on_step_due` is called on any thread, with no lock held, when a step is due."""

    def __init__(self, name: str, on_step_due: Callable[[], object]) -> None:
        self.name = name
        self._on_step_due = on_step_due
        self.offer: Offer | None = None
        """None once the sources no longer have it."""
        self.held = False
        """Whether it was unloaded on request, and stays so whatever its files do."""
        self.is_wanted = False
        """Whether it has been asked for. Until then, `load = "on_demand"` loads nothing."""
        self._unopened: SleepingVersion | None = None
        self._put_off: Set[int] = frozenset()  # The versions that `_unopened` stands for.
        self._woken: list[SleepingVersion] = []  # Out of the registry, but their rooms are shut.
        self._versions: dict[int, VersionState] = {}
        self._chosen = Selection()
        self._tryouts: dict[int | str, Tryout] = {}
        self._traffic = TrafficSplit(name, on_step_due)
        self._observed: Offer | None = None  # `offer`, before each version got its class names.
        self._names = NamesByVersion()
        self._told_of_names: list[int] = []
        self._to_load: list[Recipe] = []
        self._to_close: list[ServedVersion] = []

    @property
    def loading(self) -> list[Recipe]:
        return [version.loading for version in self._versions.values() if version.loading]

    @property
    def copies(self) -> list[ServedVersion]:
        """Those that are open, and not yet given up."""
        return [copy for v in self._versions.values() for copy in (v.served, v.heir) if copy]

    @property
    def has_tryouts(self) -> bool:
        return bool(self._tryouts) or any(version.heir for version in self._versions.values())

    @property
    def rooms(self) -> list[WaitingRoom]:
        """Those outside `copies` in which requests may be waiting."""
        return [each.room for each in (self._unopened, *self._woken) if each]

    @property
    def is_awaited(self) -> bool:
        return any(room.is_asked for room in self.rooms)

    @property
    def may_sleep(self) -> list[ServedVersion]:
        """The loaded copies that the settings let go, and that their files would give again."""
        if not (self.offer and self.offer.policy.may_sleep) or self.is_pipeline:
            return []
        return [
            version.served
            for number, version in self._versions.items()
            if version.served and not (version.asleep or version.heir)
            if version.served_from == self.offer.recipes.get(number)
        ]

    def is_idle(self, copy: ServedVersion) -> bool:
        version = self._versions[copy.number]
        return not (self._unopened or version.loading or version.closing or copy.is_busy)

    def sleep(self, copy: ServedVersion, successor: Callable[[], ServedVersion]) -> None:
        room = WaitingRoom(copy.settings.batching, self._on_step_due)
        stand_in = SleepingVersion.of(copy, room, successor)
        self._to_close += self._versions[copy.number].sleep(stand_in, self._tryout_for(stand_in))

    @property
    def is_closing(self) -> bool:
        return any(version.closing for version in self._versions.values())

    @property
    def is_pipeline(self) -> bool:
        return self.offer is not None and self.offer.is_pipeline

    @property
    def waiting_for(self) -> set[str]:
        """The models that a pipeline lacks."""
        return {name for version in self._versions.values() for name in _lacks(version.failure)}

    @property
    def fallbacks_to_fetch(self) -> frozenset[int]:
        """What the policy picks in place of versions that failed, and is still at its URL."""
        if not (self.offer and self.offer.remote_versions and (failed := self._failed)):
            return frozenset()
        remote, policy = self.offer.remote_versions, self.offer.policy
        listed = remote.union(self.offer.recipes)
        return remote & select_versions(policy, on_disk=listed, loaded=set(), broken=failed).wanted

    @property
    def _failed(self) -> set[int]:
        return {number for number, v in self._versions.items() if v.state is State.FAILED}

    def observe(self, offer: Offer | None, now: float) -> bool:
        """Takes in a poll, and says whether it calls for a step."""
        if is_new := offer is not self._observed and offer != self._observed:
            self.offer = self._with_own_names(offer, now) if offer and offer.recipes else offer
        self._observed = offer
        if offer is None:
            self._names = NamesByVersion()
        return self.retry(FilesChanging) or is_new

    def retry(self, kind: type[LoadError]) -> bool:
        """Has the versions that failed in this way tried again. True if a step is due."""
        due = False
        for version in self._versions.values():
            if isinstance(version.failure, kind) and version.failed_from:
                version.failed_from, due = None, True
        return due

    def neighbour_changed(self, name: str) -> bool:
        """Tells a pipeline that another model serves something new. True if a step is due."""
        due = False
        for version in self._versions.values():
            if version.loading:
                version.outdated = True
            elif version.failure and name in (_lacks(version.failure) or [name]):
                version.failed_from, due = None, True
        return due

    def awaits(self, recipe: Recipe) -> bool:
        """False once the load has been abandoned. Whatever comes of it is then thrown away."""
        return any(recipe is loading for loading in self.loading)

    def loaded(self, served: ServedVersion, recipe: Recipe) -> None:
        """`recipe` has the files as they were when it ended, which is later than any poll."""
        version, recipe = self._versions[recipe.number], replace(recipe, wakes=False)
        if version.asleep and recipe == version.served_from:
            served = replace(served, load_id=version.asleep.load_id)
        served.meters.last_used = monotonic()
        if self.offer and recipe != version.loading:
            self.offer = replace(self.offer, recipes={**self.offer.recipes, recipe.number: recipe})
            self._observed = self.offer
        self._to_close += version.succeed(served, recipe, self._tryout_for(served))

    def failed(self, recipe: Recipe, failure: LoadError) -> None:
        self._to_close += self._versions[recipe.number].fail(failure)
        if not _lacks(failure):
            self.report_failures()

    def report_failures(self) -> None:
        """Logs each failure once. A pipeline's wait for its models is none while they load."""
        for number, version in self._versions.items():
            failure = version.failure
            if failure and not version.loading and str(failure) != version.reported:
                version.reported = str(failure)
                level = logging.WARNING if _lacks(failure) else logging.ERROR
                what = "did not reload, and serves as before" if version.served else "did not load"
                logger.log(level, "Model %s version %d %s: %s", self.name, number, what, failure)

    def closed(self, number: int) -> None:
        self._versions[number].closing -= 1

    def step(self) -> tuple[list[Recipe], list[ServedVersion]]:
        offer = self.offer if self.offer and not self.held else Offer()
        for version in self._versions.values():
            if settled := version.settle_tryout():
                self._to_close += settled
                self.report_failures()
        self.is_wanted |= self.is_awaited
        puts_off = offer.policy.load == "on_demand" and not self.is_wanted
        chosen = self._select(offer)
        # A version that is plainly broken fails here and now, and the policy may pick another.
        while self._begin_wanted(chosen, offer, puts_off):
            chosen = self._select(offer)
        if puts_off or not self._unopened:
            self._put_off = chosen.wanted if puts_off else frozenset()
        if self._put_off and not self._unopened:
            recipe = offer.recipes[max(self._put_off)]
            room = WaitingRoom(recipe.settings.batching, self._on_step_due)
            self._unopened = SleepingVersion(
                name=self.name,
                number=recipe.number,
                backend="text" if offer.looks_like_text else "",
                settings=recipe.settings,
                signatures={},
                room=room,
            )
        self._chosen = chosen = self._keeping_what_works(chosen, offer)
        for number, version in self._versions.items():
            if number in chosen.unload:
                self._to_close += version.retire()
            elif self._is_moot(number, version, offer.recipes.get(number)):
                version.abandon()
            if (asleep := version.asleep) and asleep.room.is_asked and not version.loading:
                assert version.served_from is not None
                self._to_load.append(version.begin(replace(version.served_from, wakes=True)))
        self.is_wanted |= bool(self.loading)
        self._woken += [copy for copy in self._to_close if isinstance(copy, SleepingVersion)]
        loaded = {n: v.served_from for n, v in self._versions.items() if v.served}
        self._chosen = self._traffic.update(offer.policy, chosen, loaded, self._on_trial.keys())
        self._forget_old_versions()
        work = self._to_load, self._to_close
        self._to_load, self._to_close = [], []
        return work

    def rooms_to_open(self, may_yet_load: Callable[[Iterable[str]], bool]) -> list[WaitingRoom]:
        """Call it after `step`, and open them once `entry` has been published."""
        if not (rooms := self.rooms):
            return []
        if self.loading:  # Those whose own version failed wait for the one that falls back.
            self._woken = [w for w in self._woken if w.number not in self.entry().versions]
        elif not may_yet_load(self.waiting_for):
            self._woken = []
            is_on_demand = self.offer and self.offer.policy.load == "on_demand"
            if self.is_wanted or not (self._put_off and is_on_demand):
                self._unopened, self._put_off = None, frozenset()
        return [room for room in rooms if room not in self.rooms]

    def entry(self) -> ModelEntry:
        offer = self.offer or Offer()
        statuses = {number: version.status for number, version in self._versions.items()}
        for number in self._put_off:
            if number not in statuses or statuses[number].state in _NOT_YET:
                statuses[number] = VersionStatus(State.SLEEPING)
        return ModelEntry(
            name=self.name,
            versions={n: v.served for n, v in self._versions.items() if v.served},
            default=self._chosen.default,
            # A label whose version is not loaded is listed too, so that callers are told why.
            labels={**offer.policy.labels, **self._chosen.labels},
            statuses=statuses,
            unopened=self._unopened,
            error=offer.error or _unmet_policy(offer),
            held=self.held,
            tryouts={
                **{n: v.tryout for n, v in self._versions.items() if v.heir and v.tryout},
                **self._tryouts,
            },
            shares=self._traffic.shares,
            rollout=self._traffic.rollout,
            on_trial={n: t for n, t in self._on_trial.items() if n in self._traffic.shares},
            withdrawn=self._traffic.withdrawn,
        )

    @property
    def _on_trial(self) -> dict[int, Tryout]:
        """The versions that have never answered, while the default is one that has."""
        number = self._chosen.default
        default = None if number is None else self._versions.get(number)
        if not (default and default.served and default.served.meters.has_answered):
            return {}
        others = ((n, v) for n, v in self._versions.items() if v is not default and not v.heir)
        return {number: version.tryout for number, version in others if version.tryout}

    def _tryout_for(self, copy: ServedVersion) -> Tryout | None:
        return None if copy.meters.has_answered else Tryout(copy, self._on_step_due)

    def _with_own_names(self, offer: Offer, now: float) -> Offer:
        listed = next(iter(offer.recipes.values())).class_names
        coming = offer.remote_versions if self.offer and self.offer.recipes else ()
        names = self._names.update(listed, offer.recipes.keys() | coming, self._failed, now)
        kept = [n for n, v in self._versions.items() if v.served and names.get(n, listed) != listed]
        for number in sorted(set(kept).difference(self._told_of_names)):
            logger.warning(
                "Model %s: version %d keeps its class names; the new ones are taken for a later "
                "version's",
                *(self.name, number),
            )
        self._told_of_names = kept
        recipes = {n: replace(recipe, class_names=names[n]) for n, recipe in offer.recipes.items()}
        return replace(offer, recipes=recipes)

    def _keeping_what_works(self, hoped: Selection, offer: Offer) -> Selection:
        """Holds back the changes that would move traffic to a version that has never answered."""
        self._tryouts = {}
        untried = {
            number: version.tryout
            for number, version in self._versions.items()
            if version.tryout and not version.heir and number != self._chosen.default
        }
        working = {n for n, v in self._versions.items() if untried and v.served and v.served.works}
        if not working:
            return hoped
        chosen = self._select(offer, as_if_loading=untried.keys())
        routes, now = ({**each.labels, "": each.default} for each in (hoped, chosen))
        for name, number in routes.items():
            if number in untried and now.get(name) in working:
                self._tryouts[name] = untried[number]
                routes[name] = now[name]
        default = routes.pop("")
        labels = {label: number for label, number in routes.items() if number is not None}
        unload = (chosen.unload | hoped.unload.intersection(untried)) - {default, *labels.values()}
        return Selection(hoped.wanted, unload, default, labels)

    def _select(self, offer: Offer, as_if_loading: Set[int] = frozenset()) -> Selection:
        versions = self._versions
        return select_versions(
            offer.policy,
            on_disk=offer.recipes.keys(),
            loaded={number for number, version in versions.items() if version.served}
            - as_if_loading,
            broken={
                number
                for number, recipe in offer.recipes.items()
                if number in versions and versions[number].failed_from == recipe
            },
            previous=self._chosen,
        )

    def _begin_wanted(self, chosen: Selection, offer: Offer, puts_off: bool) -> bool:
        """Says whether any failed at once."""
        any_failed = False
        for number in sorted(chosen.wanted.intersection(offer.recipes), reverse=True):
            recipe = offer.recipes[number]
            version = self._versions.setdefault(number, VersionState())
            if recipe in (version.served_from, version.failed_from):
                continue
            if version.loading and not recipe.overtakes(version.loading):
                continue
            if puts_off and not recipe.found.problem:
                version.abandon()
                continue
            recipe = version.begin(recipe)
            if problem := recipe.found.problem:
                self.failed(recipe, LoadError(problem.message))
                any_failed = True
            else:
                self._to_load.append(recipe)
        return any_failed

    def _is_moot(self, number: int, version: VersionState, recipe: Recipe | None) -> bool:
        """Whether the version's load or failure no longer matters."""
        if not (version.loading or version.failure) or (version.loading and version.loading.wakes):
            return False
        if recipe is None or recipe == version.served_from:
            return True
        if number in self._chosen.wanted:
            return False
        # While nothing serves, a fallback goes on loading, even if a newer version is tried again.
        if version.loading:
            return self._chosen.default is not None
        return recipe != version.failed_from

    def _forget_old_versions(self) -> None:
        idle = [n for n, v in self._versions.items() if v.state is State.UNLOADED]
        for number in idle[:-_UNLOADED_VERSIONS_LISTED]:
            del self._versions[number]


def _lacks(failure: LoadError | None) -> tuple[str, ...]:
    return failure.names if isinstance(failure, WaitingForModels) else ()


def _unmet_policy(offer: Offer) -> str:
    policy = offer.policy
    missing = {*policy.specific, *policy.labels.values(), *policy.weights}.difference(offer.recipes)
    if not missing:
        return ""
    asked, there = (", ".join(map(str, sorted(numbers))) for numbers in (missing, offer.recipes))
    return f"its settings ask for version {asked}, and its folder has only {there}"
