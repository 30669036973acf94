"""Finds the text model that a request means."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, Self

from carpool_batching import Code, InvalidInput
from carpool_server.backends.text.spec import TextSpec
from carpool_server.common.names import listed
from carpool_server.serving.registry import NotLoaded, Registry, UnknownModel, Unopened
from carpool_server.serving.served import ServedVersion
from carpool_server.serving.sleeping import SleepingVersion

TASKS = ("embed", "rerank", "classify")


class TextModel(NamedTuple):
    version: ServedVersion
    spec: TextSpec

    @classmethod
    def of(cls, version: ServedVersion) -> Self | None:
        specs = (signature.spec for signature in version.signatures.values())
        return next((cls(version, spec) for spec in specs if isinstance(spec, TextSpec)), None)


class TextModels:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def all(self) -> list[TextModel]:
        entries = sorted(self._registry.entries.items())
        defaults = (e.versions.get(e.default) for _, e in entries if e.default is not None)
        return [model for version in defaults if version and (model := TextModel.of(version))]

    def unopened(self) -> list[SleepingVersion]:
        """Those that load on demand and never have, so that their tasks are not known."""
        stand_ins = (entry.unopened for _, entry in sorted(self._registry.entries.items()))
        return [each for each in stand_ins if each and each.backend == "text"]

    def find(self, name: str, tasks: Sequence[str] = TASKS) -> TextModel:
        """Without a name, the only model that does one of `tasks`."""
        if not name:
            return self._only(tasks)
        version = self._named(name)
        model = TextModel.of(version)
        if model is None or model.spec.task not in tasks:
            why = f"Its task is to {model.spec.task}." if model else _why_not_text(version)
            raise InvalidInput(f"model {version.name!r} cannot {tasks[0]} text. {why}")
        return model

    def _named(self, name: str) -> ServedVersion:
        if "/" not in name:
            return self._registry.resolve(name)
        hub_name, short = name.removeprefix("hf://"), name.rpartition("/")[2]
        alike = [m.version for m in self.all() if m.spec.hub_name.lower() == hub_name.lower()]
        if chosen := alike if len(alike) == 1 else [each for each in alike if each.name == short]:
            return chosen[0]
        if alike:
            names = listed(version.name for version in alike)
            raise InvalidInput(f"{name[:200]!r} is served as {names}; give one of those")
        with suppress(UnknownModel):
            version = self._registry.resolve(short)  # It says so if that is loading, or failed to.
            if not TextModel.of(version):
                return version
        return self._registry.resolve(name)

    def _only(self, tasks: Sequence[str]) -> TextModel:
        if not self._registry.started.is_set():  # The first to load may not be the only one.
            raise NotLoaded(Code.UNAVAILABLE, "the server is still loading its models")
        fitting = [model for model in self.all() if model.spec.task in tasks]
        if len(fitting) > 1:
            raise InvalidInput(
                f"any of {listed(model.version.name for model in fitting)} could answer; name one "
                "as 'model' in the body, or with ?model=NAME"
            )
        if unopened := self.unopened():  # It may fit too.
            raise Unopened(unopened[0])
        if not fitting:
            if len(self._registry.entries) == 1:
                return self.find(next(iter(self._registry.entries)), tasks)  # It will say why.
            raise UnknownModel(
                Code.NOT_FOUND,
                f"no model here can {' or '.join(tasks)} text; this server has "
                + listed(sorted(self._registry.entries)),
            )
        return fitting[0]


def _why_not_text(version: ServedVersion) -> str:
    notes = (signature.spec.note for signature in version.signatures.values())
    return next(filter(None, notes), "It is not a text model.")
