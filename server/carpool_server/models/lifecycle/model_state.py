"""One model's versions, and what to do next about them. It has no threads and reads no files.

The supervisor tells it what has happened, then calls `step`, publishes `entry`, and only then
closes the copies that the step gave up.
"""

import logging
from collections.abc import Callable, Set
from dataclasses import dataclass, field, replace

from carpool_server.models.lifecycle.recipes import Offer, Recipe
from carpool_server.models.lifecycle.version_policy import Plan, plan_versions
from carpool_server.models.lifecycle.version_state import Attempt, Failure, Phase, VersionState
from carpool_server.serving.registry import ModelEntry
from carpool_server.serving.served import ServedVersion
from carpool_server.serving.tryout import Tryout

logger = logging.getLogger(__name__)

_UNLOADED_VERSIONS_LISTED = 10


@dataclass
class Step:
    load: list[Attempt] = field(default_factory=list)
    close: list[ServedVersion] = field(default_factory=list)


class ModelState:
    """`on_tryout_settled` is called on any thread, with no lock held, when a step is due."""

    def __init__(self, name: str, on_tryout_settled: Callable[[], object]) -> None:
        self.name = name
        self._on_tryout_settled = on_tryout_settled
        self.offer: Offer | None = None
        """None once the sources no longer have it."""
        self.held = False
        """Whether it was unloaded on request, and stays so whatever its files do."""
        self._versions: dict[int, VersionState] = {}
        self._plan = Plan()
        self._tryouts: dict[int | str, Tryout] = {}
        self._next = Step()

    @property
    def attempts(self) -> list[Attempt]:
        return [version.attempt for version in self._versions.values() if version.attempt]

    @property
    def copies(self) -> list[ServedVersion]:
        """Those that are open, and not yet given up."""
        return [copy for v in self._versions.values() for copy in (v.served, v.heir) if copy]

    @property
    def has_tryouts(self) -> bool:
        return bool(self._tryouts) or any(version.heir for version in self._versions.values())

    @property
    def is_closing(self) -> bool:
        return any(version.closing for version in self._versions.values())

    @property
    def is_pipeline(self) -> bool:
        return self.offer is not None and self.offer.is_pipeline

    @property
    def waiting_for(self) -> set[str]:
        """The models that a pipeline lacks."""
        return {n for v in self._versions.values() if v.failure for n in v.failure.waiting_for}

    def observe(self, offer: Offer | None) -> bool:
        """Takes in a poll, and says whether it calls for a step."""
        due = offer is not self.offer and offer != self.offer
        self.offer = offer
        for version in self._versions.values():
            if version.failure and version.failure.passing and version.failed_from:
                version.failed_from, due = None, True
        return due

    def forgive(self) -> None:
        """Has the versions that failed tried again, although nothing has changed."""
        for version in self._versions.values():
            version.failed_from = None

    def thread_freed(self) -> bool:
        """Tells it that a load that had hung has ended. True if a step is due."""
        due = False
        for version in self._versions.values():
            if version.failure and version.failure.lacked_a_thread:
                version.failed_from, due = None, True
        return due

    def neighbour_changed(self, name: str) -> bool:
        """Tells a pipeline that another model serves something new. True if a step is due."""
        due = False
        for version in self._versions.values():
            if version.attempt:
                version.attempt.outdated = True
            elif version.failure and name in (version.failure.waiting_for or [name]):
                version.failed_from, due = None, True
        return due

    def owns(self, attempt: Attempt) -> bool:
        return attempt in self.attempts

    def loaded(self, attempt: Attempt, served: ServedVersion, recipe: Recipe) -> None:
        """`recipe` has the files as they were when it ended, which is later than any poll."""
        tryout = None if served.meters.has_answered else Tryout(served, self._on_tryout_settled)
        self._next.close += self._versions[attempt.number].succeed(served, recipe, tryout)
        if self.offer and recipe != attempt.recipe:
            self.offer = replace(self.offer, recipes={**self.offer.recipes, attempt.number: recipe})

    def failed(self, attempt: Attempt, failure: Failure) -> None:
        version = self._versions[attempt.number]
        version.fail(failure)
        if attempt.outdated:
            version.failed_from = None
        if not failure.waiting_for:
            self.report_failures()

    def report_failures(self) -> None:
        """Logs each failure once. A pipeline's wait for its models is none while they load."""
        for number, version in self._versions.items():
            failure = version.failure
            if failure and not version.attempt and failure.message != version.reported:
                version.reported = failure.message
                level = logging.WARNING if failure.waiting_for else logging.ERROR
                what = "did not reload, and serves as before" if version.served else "did not load"
                logger.log(
                    level, "Model %s version %d %s: %s", self.name, number, what, failure.message
                )

    def closed(self, number: int) -> None:
        self._versions[number].closed()

    def step(self) -> Step:
        offer = self.offer if self.offer and not self.held else Offer()
        for version in self._versions.values():
            if settled := version.settle_tryout():
                self._next.close += settled
                self.report_failures()
        plan = self._replan(offer)
        # A version that is plainly broken fails here and now, and the policy may pick another.
        while self._begin_wanted(plan, offer):
            plan = self._replan(offer)
        self._plan = plan = self._keeping_what_works(plan, offer)
        for number, version in self._versions.items():
            if number in plan.unload:
                self._next.close += version.retire()
            elif self._is_moot(number, version, offer.recipes.get(number)):
                version.abandon()
        self._forget_old_versions()
        step, self._next = self._next, Step()
        return step

    def entry(self) -> ModelEntry:
        offer = self.offer or Offer()
        return ModelEntry(
            name=self.name,
            versions={n: v.served for n, v in self._versions.items() if v.served},
            default=self._plan.default,
            # A label whose version is not loaded is listed too, so that callers are told why.
            labels={**offer.policy.labels, **self._plan.labels},
            statuses={number: version.status for number, version in self._versions.items()},
            error=offer.error or _unmet_policy(offer),
            held=self.held,
            tryouts={
                **{n: v.tryout for n, v in self._versions.items() if v.heir and v.tryout},
                **self._tryouts,
            },
        )

    def _keeping_what_works(self, hoped: Plan, offer: Offer) -> Plan:
        """Holds back the changes that would move traffic to a version that has never answered."""
        self._tryouts = {}
        untried = {
            number: version.tryout
            for number, version in self._versions.items()
            if version.tryout and not version.heir and number != self._plan.default
        }
        working = {n for n, v in self._versions.items() if untried and v.served and v.served.works}
        if not working:
            return hoped
        plan = self._replan(offer, as_if_loading=untried.keys())
        routes, now = ({**each.labels, "": each.default} for each in (hoped, plan))
        for name, number in routes.items():
            if number in untried and now.get(name) in working:
                self._tryouts[name] = untried[number]
                routes[name] = now[name]
        default = routes.pop("")
        labels = {label: number for label, number in routes.items() if number is not None}
        unload = (plan.unload | hoped.unload.intersection(untried)) - {default, *labels.values()}
        return Plan(hoped.wanted, unload, default, labels)

    def _replan(self, offer: Offer, as_if_loading: Set[int] = frozenset()) -> Plan:
        versions = self._versions
        return plan_versions(
            offer.policy,
            on_disk=offer.recipes.keys(),
            loaded={number for number, version in versions.items() if version.served}
            - as_if_loading,
            broken={
                number
                for number, recipe in offer.recipes.items()
                if number in versions and versions[number].failed_from == recipe
            },
            previous=self._plan,
        )

    def _begin_wanted(self, plan: Plan, offer: Offer) -> bool:
        """Says whether any failed at once."""
        any_failed = False
        for number in sorted(plan.wanted.intersection(offer.recipes), reverse=True):
            recipe = offer.recipes[number]
            version = self._versions.setdefault(number, VersionState())
            if recipe in (version.served_from, version.failed_from):
                continue
            if version.attempt and not recipe.overtakes(version.attempt.recipe):
                continue
            attempt = Attempt(self.name, number, recipe)
            version.begin(attempt)
            if problem := recipe.found.problem:
                self.failed(attempt, Failure(problem.message))
                any_failed = True
            else:
                self._next.load.append(attempt)
        return any_failed

    def _is_moot(self, number: int, version: VersionState, recipe: Recipe | None) -> bool:
        """Whether the version's attempt or failure no longer matters."""
        if not (version.attempt or version.failure):
            return False
        if recipe is None or recipe == version.served_from:
            return True
        if number in self._plan.wanted:
            return False
        # While nothing serves, a fallback goes on loading, even if a newer version is tried again.
        if version.attempt:
            return self._plan.default is not None
        return recipe != version.failed_from

    def _forget_old_versions(self) -> None:
        idle = [n for n, v in self._versions.items() if v.phase is Phase.UNLOADED and not v.closing]
        for number in idle[:-_UNLOADED_VERSIONS_LISTED]:
            del self._versions[number]


def _unmet_policy(offer: Offer) -> str:
    policy = offer.policy
    missing = {*policy.specific, *policy.labels.values()}.difference(offer.recipes)
    if not missing:
        return ""
    asked, there = (", ".join(map(str, sorted(numbers))) for numbers in (missing, offer.recipes))
    return f"its settings ask for version {asked}, and its folder has only {there}"
