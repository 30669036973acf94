"""A settings file that is given by its URL."""

import tempfile
from pathlib import Path

from carpool_server.models.remote.tree import RemoteTree
from carpool_server.models.sources import SourceError
from carpool_server.settings import SettingsError
from carpool_server.settings.reading import read_text


class RemoteFile:
    """As text it is the URL, without passwords or tokens. It raises `SettingsError`."""

    def __init__(self, url: str) -> None:
        try:
            self._tree = RemoteTree(url, Path("/nowhere"))
        except SourceError as error:
            raise SettingsError(str(error)) from None

    def __str__(self) -> str:
        return self._tree.shown(self._tree.path)

    def read_text(self) -> str:
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "copy")
            try:
                self._tree.reconnect()
                self._tree.download(self._tree.path, copy, quietly=True)
                return read_text(copy)
            except OSError as error:
                reason = self._tree.shown(str(error.strerror))
                raise SettingsError(f"{self}: cannot be read: {reason}") from None
            except SettingsError as error:
                raise SettingsError(str(error).replace(str(copy), str(self))) from None
