"""Which models there are, and which version answers to a name.

Entries never change; the manager replaces them whole. Readers take no lock.
"""

import contextlib
import enum
import math
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from carpool_batching import Code, SessionError
from carpool_server.common.names import listed
from carpool_server.serving.model_metrics import ModelMetrics
from carpool_server.serving.rollout import Rollout
from carpool_server.serving.served import ServedVersion
from carpool_server.serving.sleeping import SleepingVersion
from carpool_server.serving.tryout import Tryout


class UnknownModel(SessionError):
    pass


class UnknownVersion(SessionError):
    pass


class UnknownLabel(SessionError):
    pass


class NotLoaded(SessionError):
    """The model or version is known, but is still loading, failed to load or cannot answer."""


class Unopened(NotLoaded):
    """The model loads on demand and never has, so nothing is known of it. Wait in its room."""

    def __init__(self, version: SleepingVersion) -> None:
        super().__init__(Code.UNAVAILABLE, f"model {version.name!r} loads at its first request")
        self.version = version


class State(enum.Enum):
    LOADING = enum.auto()
    READY = enum.auto()
    UNLOADING = enum.auto()
    UNLOADED = enum.auto()
    FAILED = enum.auto()
    SLEEPING = enum.auto()
    """It takes requests, which wait while it loads."""


@dataclass(frozen=True)
class VersionStatus:
    state: State
    error: str = ""
    """Why its latest load failed. A version that is ready can have one, about newer files."""


class Share(NamedTuple):
    """Where some of the requests that name no version go."""

    rollout: Rollout
    number: int
    served: ServedVersion
    """That version, or the default if the tryout is of that version."""
    tryout: Tryout | None


@dataclass(frozen=True, kw_only=True)
class ModelEntry:
    name: str
    versions: Mapping[int, ServedVersion] = field(default_factory=dict)
    """Those that take requests."""
    default: int | None = None
    labels: Mapping[str, int] = field(default_factory=dict)
    statuses: Mapping[int, VersionStatus] = field(default_factory=dict)
    """Of every version that is wanted or loaded, or lately was."""
    error: str = ""
    """A problem with the model as a whole, such as its settings."""
    held: bool = False
    """Whether it was unloaded on request."""

    tryouts: Mapping[int | str, Tryout] = field(default_factory=dict)
    """By what each would take over: a version's number, a label, or "" for the default."""
    shares: Mapping[int, float] = field(default_factory=dict)
    """Of the requests that name no version, if its settings share them out."""
    rollout: Rollout | None = None
    """Set while several versions have a share."""
    on_trial: Mapping[int, Tryout] = field(default_factory=dict)
    """Of the versions with a share, those that have never answered."""
    withdrawn: Mapping[int, str] = field(default_factory=dict)
    """Why a version has lost its share. It still answers those who name it."""
    unopened: SleepingVersion | None = None
    """Stands for the whole model until its first load on demand has ended."""

    @property
    def takes_requests(self) -> bool:
        return bool(self.versions or self.unopened)

    def means_the_same_as(self, older: "ModelEntry") -> bool:
        """Whether every request that `older` could decode is decoded alike."""
        ours, theirs = (
            (each.default, each.labels, {n: v.load_id for n, v in each.versions.items()})
            for each in (self, older)
        )
        return bool(older.unopened) or (ours == theirs and not self.unopened)

    def share(self, number: int) -> Share:
        assert self.rollout is not None
        assert self.default is not None
        if tryout := self.on_trial.get(number):
            return Share(self.rollout, number, self.versions[self.default], tryout)
        served = self.versions[number]
        tryout = self.tryout(served, None if number == self.default else number, "")
        return Share(self.rollout, number, served, tryout)

    def tryout(self, served: ServedVersion, version: int | None, label: str) -> Tryout | None:
        """The one to offer a request that names this version or label, and resolves to `served`."""
        by_name = self.tryouts.get(label) if label or version is None else None
        return by_name or self.tryouts.get(served.number)

    def statuses_now(self) -> dict[int, VersionStatus]:
        """`statuses` as people are told them: a loaded version that cannot answer has failed."""
        statuses = dict.fromkeys(self.versions, VersionStatus(State.READY)) | dict(self.statuses)
        for number, version in self.versions.items():
            if trouble := version.trouble():
                statuses[number] = VersionStatus(State.FAILED, trouble)
        return statuses


class Registry:
    submit_step: Callable[..., None]
    """`Sequences.submit`, for the models that call others. The server sets it."""

    def __init__(self) -> None:
        self.entries: Mapping[str, ModelEntry] = {}
        self.id = secrets.randbits(64)
        self.started = threading.Event()
        """Set once every model found at start-up has loaded or failed."""
        self.downloading = False
        """Whether a URL has yet to be fetched, so that names may be missing from `entries`."""
        self.source_errors: Sequence[str] = ()
        """Why a path or URL gives no models, unless it is a repository that is yet to be filled."""
        self.memory_budget: int | None = None
        self.model_metrics = ModelMetrics()
        self._writing = threading.Lock()
        self._spec_listeners: list[Callable[[], None]] = []
        self._listeners: list[Callable[[], None]] = []

    def on_change(self, listener: Callable[[], None]) -> None:
        """`listener` runs once readers can see the change.

        It runs under the manager's lock, so it must neither block nor call the manager.
        """
        self._listeners.append(listener)

    def on_new_specs(self, listener: Callable[[], None]) -> None:
        """`on_change`, but only where a name may have come to mean other inputs or outputs."""
        self._spec_listeners.append(listener)

    def publish(self, *entries: ModelEntry) -> None:
        """Once this returns, a version that is no longer in its model's entry may be closed."""
        with self._writing:
            old = self.entries
            self.entries = {**old, **{entry.name: entry for entry in entries}}
        self._changed(not all(e.means_the_same_as(old[e.name]) for e in entries if e.name in old))

    def remove(self, name: str) -> None:
        with self._writing:
            self.entries = {key: entry for key, entry in self.entries.items() if key != name}
        self._changed()

    def finish_start(self) -> None:
        self.started.set()
        self._changed()

    def served_versions(self) -> list[ServedVersion]:
        return [version for entry in self.entries.values() for version in entry.versions.values()]

    def entry(self, model: str) -> ModelEntry:
        started, entries = self.started.is_set(), self.entries
        if model in entries:
            return entries[model]
        if not started and (self.downloading or not entries):
            raise NotLoaded(Code.UNAVAILABLE, "the server is still looking for its models")
        known = listed(sorted(entries))
        raise UnknownModel(
            Code.NOT_FOUND, f"unknown model {model[:200]!r}; this server has {known}"
        )

    def resolve(self, model: str, version: int | None = None, label: str = "") -> ServedVersion:
        entry = self.entry(model)
        if entry.unopened:
            raise Unopened(entry.unopened)
        if label and label in entry.labels:
            version = entry.labels[label]
        elif label and entry.versions:
            labels = ", ".join(map(repr, sorted(entry.labels))) or "none"
            raise UnknownLabel(
                Code.NOT_FOUND, f"model {model!r} has no label {label[:200]!r}; it has {labels}"
            )
        number = entry.default if version is None else version
        if number is not None and number in entry.versions:
            return entry.versions[number]
        raise _why_not_served(entry, number)

    def tryout(self, served: ServedVersion, version: int | None, label: str) -> Tryout | None:
        entry = self.entries.get(served.name)
        return entry.tryout(served, version, label) if entry and entry.tryouts else None

    def shares(self, model: str, version: int | None, label: str) -> list[Share]:
        """Nothing, unless such requests are shared among several versions."""
        entry = self.entries.get(model)
        if entry is None or entry.rollout is None or entry.unopened or version is not None or label:
            return []
        return [entry.share(number) for number in entry.shares]

    def pick(self, model: str, version: int | None, label: str) -> Share | None:
        """For one request that has to choose its version before it is routed."""
        if shares := self.shares(model, version, label):
            number = shares[0].rollout.pick()
            return next(share for share in shares if share.number == number)
        return None

    def share_of(self, served: ServedVersion) -> Share | None:
        """For what comes of a request that was shared out earlier, and went to that version."""
        shares = self.shares(served.name, None, "")
        return next((s for s in shares if s.number == served.number == s.served.number), None)

    def resolve_ready(
        self, model: str, version: int | None = None, label: str = ""
    ) -> ServedVersion:
        """`resolve`, for those who ask whether a request would be answered."""
        served = self.resolve(model, version, label)
        if trouble := served.trouble():
            raise NotLoaded(
                Code.UNAVAILABLE,
                f"model {model!r} version {served.number} cannot answer: {trouble}",
            )
        return served

    def check_ready(self, model: str, version: int | None = None, label: str = "") -> None:
        """Raises unless a request would be answered. It loads nothing."""
        entry = self.entry(model)
        if not entry.unopened:
            self.resolve_ready(model, version, label)
        elif label and label not in entry.labels:
            raise UnknownLabel(Code.NOT_FOUND, f"model {model!r} has no label {label[:200]!r}")
        elif (number := entry.labels[label] if label else version) is not None:
            status = entry.statuses.get(number)
            if status is None or status.state not in (State.SLEEPING, State.READY):
                raise _why_not_served(entry, number)

    def open(self, model: str) -> None:
        """Waits until `resolve` can tell a model's specs, which may take its first load."""
        if (entry := self.entries.get(model)) and entry.unopened:
            entry.unopened.room.block()

    async def opened(self, model: str, deadline: float = math.inf) -> None:
        """`open` for a coroutine."""
        if (entry := self.entries.get(model)) and entry.unopened:
            await entry.unopened.room.until_open(deadline)

    def why_nothing_is_served(self) -> str | None:
        """`None` if some version can answer, and also if none was asked for and has failed."""
        reasons = []
        for name, entry in self.entries.items():
            statuses = [s for _, s in sorted(entry.statuses_now().items(), reverse=True)]
            if any(status.state in (State.READY, State.SLEEPING) for status in statuses):
                return None
            errors = filter(None, (*(status.error for status in statuses), entry.error))
            if not entry.held and (error := next(errors, "")):
                reasons.append(f"model {name!r}: {error}")
        return next(iter((*reasons, *self.source_errors)), None)

    def is_stateful(self, version: ServedVersion, signature: str) -> bool:
        """For a pipeline, it goes by the versions that its nodes may call now."""
        return any(
            served.spec.stateful
            for each, name in self._reached(version, signature, with_candidates=True)
            if (served := each.signatures.get(name or each.default_signature or ""))
        )

    def is_effect_free(self, pipeline: ServedVersion) -> bool:
        """Whether running it now would change nothing."""
        return all(
            each.settings.graph or all(served.effect_free for served in each.signatures.values())
            for each, _ in self._reached(pipeline, "", with_candidates=True)
        )

    def revision(self, version: ServedVersion) -> int:
        """Changes whenever other loads would answer those who name the version."""
        reached = self._reached(version, "", with_candidates=False)
        return hash(tuple(each.load_id for each, _ in reached)) % 2**64

    def _reached(
        self, version: ServedVersion, signature: str, with_candidates: bool
    ) -> list[tuple[ServedVersion, str]]:
        """The version and signature, and all that its nodes and theirs would call, if served."""
        reached = [(version, signature)]
        for caller, _ in reached:  # It grows as it is walked.
            for name, node in caller.settings.graph.nodes.items() if caller.settings.graph else ():
                with contextlib.suppress(SessionError):
                    choice = node.version, node.label or ""
                    found = [self.resolve(node.model or name, *choice)]
                    if with_candidates and (tryout := self.tryout(found[0], *choice)):
                        found.append(tryout.candidate)
                    shares = self.shares(node.model or name, *choice) if with_candidates else []
                    for share in shares:
                        found.append(share.served)
                        if share.tryout:
                            found.append(share.tryout.candidate)
                    calls = [(each, node.signature or "") for each in found]
                    reached += [call for call in dict.fromkeys(calls) if call not in reached]
        return reached

    def _changed(self, specs_too: bool = True) -> None:
        for listener in (*self._listeners, *(self._spec_listeners if specs_too else ())):
            listener()


def _why_not_served(entry: ModelEntry, version: int | None) -> SessionError:
    what = f"model {entry.name!r}" + ("" if version is None else f" version {version}")
    statuses = [s for n, s in sorted(entry.statuses.items(), reverse=True) if version in (None, n)]
    if any(status.state is State.LOADING for status in statuses):
        return NotLoaded(Code.UNAVAILABLE, f"{what} is loading")
    errors = [status.error for status in statuses if status.state is State.FAILED]
    if entry.error and not entry.versions:
        errors.append(entry.error)
    if errors:
        return NotLoaded(Code.UNAVAILABLE, f"{what} did not load: {errors[0]}")
    if not entry.statuses:
        return NotLoaded(Code.UNAVAILABLE, f"{what} is loading")
    asleep = (n for n, status in entry.statuses.items() if status.state is State.SLEEPING)
    served = ", ".join(map(str, sorted({*entry.versions, *asleep}))) or "none"
    return UnknownVersion(Code.NOT_FOUND, f"{what} is not served; the versions served are {served}")
