"""Reads the `--config` file again when it changes."""

import logging
from pathlib import Path

from carpool_server.models.discovery.tree import fingerprint
from carpool_server.settings import ServerSettings, SettingsError, read_server_settings, writers

logger = logging.getLogger(__name__)


class ConfigFile:
    """One thread at a time may use it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._fingerprint: int | None = None
        self._last_read: ServerSettings | None = None

    def read_if_changed(self) -> ServerSettings | None:
        """Gives None for a file that is being written, and for a broken one, which it logs once."""
        files = [self._path]
        seen = fingerprint(files)
        if seen == self._fingerprint:
            return None
        if self._fingerprint is not None:
            writers.pause()
        try:
            settings: ServerSettings | str = read_server_settings(self._path)
        except SettingsError as error:
            settings = str(error)
        if fingerprint(files) != seen:
            return None
        self._fingerprint = seen
        if isinstance(settings, str):
            logger.error("The settings stay as they were: %s", settings)
            return None
        last, self._last_read = self._last_read or settings, settings
        if fixed := [k for k, value in settings if k != "models" and value != getattr(last, k)]:
            logger.warning("%s: a change to %s needs a restart", self._path, ", ".join(fixed))
        return settings
