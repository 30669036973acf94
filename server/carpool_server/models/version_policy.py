"""Which versions of a model to load, keep and unload. A pure function of a snapshot."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from carpool_server.settings import VersionSettings


@dataclass(frozen=True)
class Selection:
    wanted: frozenset[int] = frozenset()
    """The versions to have loaded. Those that are not yet should be loaded now."""
    unload: frozenset[int] = frozenset()
    """Loaded versions that can go now, once requests follow `default` and `labels`."""
    default: int | None = None
    """The loaded version for requests that name none."""
    labels: Mapping[str, int] = field(default_factory=dict)
    """The loaded version for each label that has one."""


def select_versions(
    policy: VersionSettings,
    *,
    on_disk: Set[int],
    loaded: Set[int],
    broken: Set[int],
    previous: Selection | None = None,
) -> Selection:
    """Call it after every scan and every load, with the `previous` one for the same model.

    `broken` versions are those whose present files do not load. One that is also `loaded`, from
    earlier files, still works. Nothing gives way until what replaces it is loaded: not a
    version, not the default, and not a label. Only a model with no version left on disk is
    unloaded without a replacement.
    """
    if not on_disk:
        return Selection(unload=frozenset(loaded))
    previous = previous or Selection()
    usable = frozenset(version for version in on_disk if version in loaded or version not in broken)
    chosen = _choose(policy, usable - policy.held_back if on_disk - policy.held_back else usable)
    weights = policy.weights
    # Of equal weights the older version is the proven one.
    heaviest = max(weights, key=lambda version: (weights[version], -version), default=None)
    if heaviest is not None and heaviest in usable:
        chosen = (chosen if policy.has_policy else frozenset()) | {heaviest}
    named = {*policy.labels.values(), *weights}
    labelled = frozenset(v for v in named if v in usable or v in loaded)
    labels = _route_labels(policy, loaded, previous)
    ready = chosen.intersection(loaded)

    # A version that is loaded only for its label, such as a canary, never takes other traffic.
    only_labelled = {*labelled, *previous.labels.values()} - {previous.default}
    outgoing = sorted(
        set(loaded) - chosen - only_labelled,
        key=lambda version: (version == previous.default, version),
        reverse=True,
    )
    stand_ins = outgoing[: max(len(chosen - ready), 0 if ready else 1)]
    serving = ready.union(stand_ins)
    default = max(serving, default=None)
    if heaviest in serving:
        default = heaviest
    elif weights and previous.default in serving:
        default = previous.default
    return Selection(
        wanted=chosen | labelled,
        unload=frozenset(loaded).difference(serving, labelled, labels.values()),
        default=default,
        labels=labels,
    )


def share_traffic(
    policy: VersionSettings, routes: Selection, fit: Set[int], on_trial: Set[int] = frozenset()
) -> dict[int, float]:
    """Each version's share of the requests that name none, if the policy has `traffic`.

    `fit` versions are loaded and not withdrawn. The weight of any other goes to the default. One
    that is `on_trial` gets its weight although its label has yet to move to it.
    """
    shares: dict[int, float] = {}
    if routes.default is None:
        return shares
    total = sum(policy.traffic.values())
    for key, weight in policy.traffic.items():
        asked = policy.version_for(key)
        number = asked if asked in on_trial else routes.labels.get(key, asked)
        taker = number if number is not None and number in fit else routes.default
        if weight:
            shares[taker] = shares.get(taker, 0) + weight / total
    return shares


def _choose(policy: VersionSettings, usable: frozenset[int]) -> frozenset[int]:
    if policy.all:
        return usable
    if policy.specific:
        return usable.intersection(policy.specific)
    return frozenset(sorted(usable)[-policy.latest :])


def _route_labels(policy: VersionSettings, loaded: Set[int], previous: Selection) -> dict[str, int]:
    routes = {
        label: version if version in loaded else previous.labels.get(label, version)
        for label, version in policy.labels.items()
    }
    return {label: version for label, version in routes.items() if version in loaded}
