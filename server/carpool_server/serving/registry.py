"""Which models there are, and which version answers to a name.

Entries never change; the manager replaces them whole. Readers take no lock.
"""

import contextlib
import enum
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from carpool_batching import Code, SessionError
from carpool_server.common.names import listed
from carpool_server.serving.served import ServedVersion
from carpool_server.serving.tryout import Tryout


class UnknownModel(SessionError):
    pass


class UnknownVersion(SessionError):
    pass


class UnknownLabel(SessionError):
    pass


class NotLoaded(SessionError):
    """The model or version is known, but is still loading, failed to load or cannot answer."""


class State(enum.Enum):
    LOADING = enum.auto()
    READY = enum.auto()
    UNLOADING = enum.auto()
    UNLOADED = enum.auto()
    FAILED = enum.auto()


@dataclass(frozen=True)
class VersionStatus:
    state: State
    error: str = ""
    """Why its latest load failed. A version that is ready can have one, about newer files."""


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

    @property
    def failed_versions(self) -> set[int]:
        return {number for number, status in self.statuses.items() if status.state is State.FAILED}


class Registry:
    def __init__(self) -> None:
        self.entries: Mapping[str, ModelEntry] = {}
        self.id = secrets.randbits(64)
        self.started = threading.Event()
        """Set once every model found at start-up has loaded or failed."""
        self.downloading = False
        """Whether a URL has yet to be fetched, so that names may be missing from `entries`."""
        self.source_errors: Sequence[str] = ()
        """Why a path or URL gives no models, unless it is a repository that is yet to be filled."""
        self._writing = threading.Lock()
        self._listeners: list[Callable[[], None]] = []

    def on_change(self, listener: Callable[[], None]) -> None:
        """`listener` runs once readers can see the change.

        It runs under the manager's lock, so it must neither block nor call the manager.
        """
        self._listeners.append(listener)

    def publish(self, *entries: ModelEntry) -> None:
        """Once this returns, a version that is no longer in its model's entry may be closed."""
        with self._writing:
            self.entries = {**self.entries, **{entry.name: entry for entry in entries}}
        self._changed()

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

    def why_nothing_is_served(self) -> str | None:
        """`None` if some version can answer, and also if none was asked for and has failed."""
        reasons = []
        for name, entry in self.entries.items():
            statuses = [s for _, s in sorted(entry.statuses_now().items(), reverse=True)]
            if any(status.state is State.READY for status in statuses):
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
        """Changes whenever other loads would answer for the version."""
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
                    calls = [(each, node.signature or "") for each in found]
                    reached += [call for call in calls if call not in reached]
        return reached

    def _changed(self) -> None:
        for listener in self._listeners:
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
    served = ", ".join(map(str, sorted(entry.versions))) or "none"
    return UnknownVersion(Code.NOT_FOUND, f"{what} is not served; the versions served are {served}")
