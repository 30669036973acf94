"""Decides what each model at a URL may run.

A hub's files are a stranger's, and run nothing that the URL does not name. Any other store is the
operator's own: each model there may do what it could when it was first seen, and one that is added
later what any of the first could. That is kept in the cache, so that a restart changes nothing.
"""

import json
import os
import tomllib
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from carpool_server.models.discovery.found import FoundModel
from carpool_server.models.discovery.permit import (
    KEYS_THAT_LOAD_CODE,
    Permit,
    Power,
    power_of,
    power_of_model,
)
from carpool_server.settings import SettingsError
from carpool_server.settings.reading import read_text

_HUB_HOSTS = ("huggingface.co", "hf.co", "modelscope.cn")


def is_hub(url: str) -> bool:
    if not url.lower().startswith(("http://", "https://")):
        return "hf://" in url
    parts, mirror = urlsplit(url), os.environ.get("HF_ENDPOINT", "").rstrip("/")
    host = f".{parts.hostname}".rstrip(".")
    return (
        host.endswith(tuple(f".{hub}" for hub in _HUB_HOSTS))
        or bool(mirror and url.startswith(f"{mirror}/"))
        or "resolve" in parts.path.split("/")[3:-2]  # OWNER/REPOSITORY/resolve/REVISION/FILE
    )


class Trust:
    """`trusted` gives the names that have `trust_remote_code` in the operator's own settings.

    Any thread may ask for a permit. The rest is for whoever is writing the cache.
    """

    def __init__(
        self,
        record: Path,
        hub_copy: Path | None,
        named_file: str,
        trusted: Callable[[], Collection[str]],
    ) -> None:
        self._record = record
        self._hub_copy = hub_copy
        self._named = power_of(named_file)
        self._trusted = trusted
        # None for a model that was there at first, and has yet to be looked at. Replaced whole.
        self._powers: Mapping[str, Power | None] = {}

    @property
    def is_undecided(self) -> bool:
        return not (self._hub_copy or self._powers)

    def state(self) -> object:
        """Changes when any permit does."""
        return frozenset(self._trusted()), self._powers or self._read()

    def permit(self, name: str) -> Permit:
        if name in self._trusted():
            return Permit()
        return Permit(self._most(name, self._powers or self._read()), self._hub_copy)

    def recall(self) -> None:
        """Takes in what other servers have recorded, and mends a cache that has been cleared."""
        self._write({**self._read(), **self._powers})

    def begin(self, names: Iterable[str]) -> None:
        if self.is_undecided:
            self._write(dict.fromkeys(names))

    def decide(self, model: FoundModel, is_pipeline: bool = False) -> None:
        """Call it once the model's settings are in the cache, and before any version is."""
        powers = [power_of_model(v.path) for v in model.versions.values() if v.path]
        if (powers or is_pipeline) and self._powers.get(model.name) is None:
            power = max([*powers, _power_of_settings(model.settings_file)])
            most = self._most(model.name, self._powers)
            self._write({**self._powers, model.name: min(power, most)})

    def end(self, unreadable: Collection[str]) -> None:
        """A folder that held no model at first is like one that is added later."""
        self._write({n: power for n, power in self._powers.items() if power or n in unreadable})

    def _most(self, name: str, powers: Mapping[str, Power | None]) -> Power:
        if self._hub_copy:
            return self._named
        if name in powers or not powers:
            return powers.get(name) or Power.PYTHON
        return max(filter(None, powers.values()), default=Power.DATA)

    def _read(self) -> dict[str, Power | None]:
        try:
            names = json.loads(self._record.read_bytes())
            return {name: power and Power[power] for name, power in names.items()}
        except (OSError, ValueError, KeyError, AttributeError, TypeError):
            return {}  # It is worked out again from the copies.

    def _write(self, powers: Mapping[str, Power | None]) -> None:
        if self._hub_copy:
            return
        if powers != self._read():
            draft = self._record.with_suffix(".tmp")
            draft.write_text(json.dumps({n: power and power.name for n, power in powers.items()}))
            draft.replace(self._record)
        self._powers = powers


def _power_of_settings(file: Path | None) -> Power:
    with suppress(SettingsError, ValueError, RecursionError, AttributeError):
        execution = tomllib.loads(read_text(file)).get("execution", {}) if file else {}
        if any(map(execution.get, KEYS_THAT_LOAD_CODE)):
            return Power.IMPORTS
    return Power.DATA
