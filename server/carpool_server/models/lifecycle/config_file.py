"""Reads the `--config` file again when it changes."""

import logging
from pathlib import Path

from carpool_server.models.discovery.scanner import fingerprint
from carpool_server.settings import ServerSettings, SettingsError, read_server_settings

logger = logging.getLogger(__name__)


class ConfigFile:
    """One thread at a time may use it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._fingerprint: int | None = None
        self._last_read: ServerSettings | None = None

    def read_if_changed(self) -> ServerSettings | None:
        """Gives None for a broken file too, and says so once."""
        before, self._fingerprint = self._fingerprint, fingerprint([self._path])
        if before == self._fingerprint:
            return None
        try:
            settings = read_server_settings(self._path)
        except SettingsError as error:
            logger.error("The settings stay as they were: %s", error)
            return None
        last, self._last_read = self._last_read or settings, settings
        if fixed := [k for k, value in settings if k != "models" and value != getattr(last, k)]:
            logger.warning("%s: a change to %s needs a restart", self._path, ", ".join(fixed))
        return settings
