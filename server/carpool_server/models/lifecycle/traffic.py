"""One model's division of its traffic, and the versions that have been withdrawn from it."""

import logging
from collections.abc import Callable, Mapping, Set
from dataclasses import replace

from carpool_server.models.recipes import Recipe
from carpool_server.models.version_policy import Selection, share_traffic
from carpool_server.serving.rollout import Rollout
from carpool_server.settings import VersionSettings

logger = logging.getLogger(__name__)


class TrafficSplit:
    """A version stays withdrawn until the weights change, or what it is made from does."""

    def __init__(self, name: str, on_verdict: Callable[[], object]) -> None:
        self._name = name
        self._on_verdict = on_verdict
        self.shares: Mapping[int, float] = {}
        self.rollout: Rollout | None = None
        """Only while several versions have a share."""
        self.withdrawn: Mapping[int, str] = {}
        self._weights: Mapping[str, float] = {}
        self._loaded: Mapping[int, Recipe | None] = {}

    def update(
        self,
        policy: VersionSettings,
        routes: Selection,
        loaded: Mapping[int, Recipe | None],
        on_trial: Set[int],
    ) -> Selection:
        """Gives the routes with a default that has not been withdrawn."""
        same = {n for n, recipe in loaded.items() if self._loaded.get(n) == recipe}
        if policy.traffic != self._weights:
            same = set()
        verdicts = {n: why for n, why in self._verdicts.items() if n in same}
        for number, why in verdicts.items():
            logger.error(
                "Model %s version %d is withdrawn from its share of the traffic: %s",
                *(self._name, number, why),
            )
        self.withdrawn = {n: why for n, why in self.withdrawn.items() if n in same} | verdicts
        if routes.default in self.withdrawn:
            others = [n for n in self.shares if n in loaded and n not in self.withdrawn]
            others.sort(key=lambda n: -policy.weights.get(n, 0))
            routes = replace(routes, default=next(iter(others), routes.default))
        shares = share_traffic(policy, routes, loaded.keys() - self.withdrawn.keys(), on_trial)
        if shares != self.shares and shares and len({*self.shares, *shares}) > 1:
            logger.info("Model %s shares its traffic: %s", self._name, _in_words(shares))
        if shares != self.shares or verdicts or not same.issuperset(shares):
            self.rollout = Rollout(shares, self._on_verdict) if len(shares) > 1 else None
        self.shares, self._weights, self._loaded = shares, policy.traffic, loaded
        return routes

    @property
    def _verdicts(self) -> Mapping[int, str]:
        return self.rollout.verdicts if self.rollout else {}


def _in_words(shares: Mapping[int, float]) -> str:
    return ", ".join(f"{100 * share:.3g}% to version {n}" for n, share in sorted(shares.items()))
