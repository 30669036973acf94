"""A URL's files, seen through fsspec under the paths that their local copies have."""

import errno
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from carpool_server.models.discovery.tree import Listing, split
from carpool_server.models.sources import SourceError

# Unless this is set before huggingface_hub is imported, it tells the hub what else is installed
# and what runs it, and its downloader reports on transfers.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

_log = logging.getLogger(__name__)

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_HUB_URL = re.compile(
    r"(?P<top>hf://(?:(?:models|datasets|spaces|buckets)/)?(?P<owner>[^/@]+)/(?P<repo>[^/@]+)"
    r"(?:@(?:refs/(?:pr|convert)/)?[^/]+)?)(?P<path>/.*)?"
)
_ANY_URL = re.compile(r"(?P<top>[^:]+://(?:[^/]*@)?(?P<host>[^/]*))(?P<path>/.*)?", re.DOTALL)
# Keys of fsspec's file details that change with the content. Each store has some; the best first.
_CONTENT_KEYS = (
    *("blob_id", "xet_hash", "ETag", "etag", "md5Hash", "Content-MD5"),
    *("mtime", "LastModified", "last_modified", "Last-Modified", "created"),
)


class RemoteTree:
    """Nothing is contacted before `reconnect`. Every failure after it is an `OSError`."""

    def __init__(self, url: str, local_root: Path) -> None:
        self._protocol = url.partition("://")[0]
        address, mark, query = url.partition("?") if url.startswith("http") else (url, "", "")
        self._query = mark + query
        if self._protocol == "hf":
            if not (parts := _HUB_URL.fullmatch(address)):
                raise SourceError(f"{url}: expected hf://OWNER/REPOSITORY[@REVISION][/PATH]")
            top = f"models--{parts['owner']}--{parts['repo']}"
        elif parts := _ANY_URL.fullmatch(address):
            top = parts["host"] or "root"
        else:
            raise SourceError(f"{url!r} is not a URL")
        steps = [step for step in (parts["path"] or "").split("/") if step]
        self._remote_top = parts["top"]
        self._local_top = f"{local_root}/{top}"
        self.path = "/".join([self._local_top, *steps])
        """Where the copy of the URL itself goes."""
        self.named_file = steps[-1] if steps else ""
        self.top = Path(self._local_top)
        if {".", ".."} & {top, *steps}:
            raise SourceError(f"{self.shown(self.path)}: a URL cannot have '.' or '..' in its path")
        self._file_system: Any = None
        self._details: dict[str, dict[str, Any]] = {}
        self._listings: dict[str, Listing] = {}

    def shown(self, text: str) -> str:
        """Words a message with URLs in place of local paths, and without passwords or tokens."""
        public_top = re.sub(r"://[^/]*@", "://", self._remote_top)
        text = text.replace(self._remote_top, public_top).replace(self._local_top, public_top)
        return " ".join((text.replace(self._query, "") if self._query else text).split())

    def reconnect(self) -> None:
        """Forgets what was listed before."""
        self._details, self._listings = {}, {}
        with _as_os_error():
            if self._file_system is None:
                self._file_system = self._connect()
            self._file_system.invalidate_cache()

    def list(self, folder: str) -> Listing:
        if folder not in self._listings:
            self._listings[folder] = self._list(folder)
        return self._listings[folder]

    def _list(self, folder: str) -> Listing:
        url = self._url(folder)
        with _as_os_error():
            entries = self._file_system.ls(url, detail=True)
        files: list[str] = []
        folders: list[str] = []
        for entry in entries:
            is_folder = entry["type"] == "directory"
            # Consoles make an empty object whose name ends in a slash to stand for a folder.
            if entry["name"].endswith("/") and self._is_same(entry["name"], url):
                continue
            name = split(entry["name"].rstrip("/"))[1]
            (folders if is_folder else files).append(name)
            self._details[f"{folder}/{name}"] = entry
        return Listing.of(files, folders)

    def is_folder(self, path: str) -> bool:
        return bool(self._describe(path)["type"] == "directory")

    def stamp(self, file: str) -> str:
        """Text that changes when the file's content does."""
        details = self._describe(file)
        content = next(filter(None, map(details.get, _CONTENT_KEYS)), None)
        return f"{details.get('size')} {content}"

    def download(self, file: str, target: Path) -> None:
        from fsspec.callbacks import TqdmCallback

        _log.info("downloading %s", self.shown(file))
        target.parent.mkdir(parents=True, exist_ok=True)
        # tqdm's `disable=None` draws the bar only on a terminal.
        bar = {"desc": target.name, "unit": "B", "unit_scale": True, "disable": None}
        with _as_os_error(), TqdmCallback({**bar, "leave": False}) as progress:
            self._file_system.get_file(self._url(file), str(target), callback=progress)
        with target.open("r+b") as stream:
            os.fsync(stream.fileno())
        size, expected = target.stat().st_size, self._describe(file).get("size")
        if expected not in (None, size):
            raise OSError(errno.EIO, f"got {size} bytes of {target.name!r}, expected {expected}")

    def _connect(self) -> Any:
        import fsspec  # A server of local models starts sooner without it.

        try:
            return fsspec.url_to_fs(self._url(self.path), skip_instance_cache=True)[0]
        except ImportError:
            if extra := _EXTRAS.get(self._protocol):
                raise ImportError(f"pip install 'carpool-serving[{extra}]' to read it") from None
            raise

    def _describe(self, path: str) -> dict[str, Any]:
        if path not in self._details:
            url = self._url(path)
            # Who may read objects but not list them is refused, not told, when one is missing.
            with _as_os_error(refused_is_missing=path != self.path):
                self._details[path] = self._file_system.info(url)
        return self._details[path]

    def _is_same(self, name: str, url: str) -> bool:
        return bool(name.strip("/") == self._file_system._strip_protocol(url).strip("/"))

    def _url(self, path: str) -> str:
        if not f"{path}/".startswith(f"{self._local_top}/"):
            raise FileNotFoundError(errno.ENOENT, "it is outside the source")
        return self._remote_top + path.removeprefix(self._local_top) + self._query


@contextmanager
def _as_os_error(refused_is_missing: bool = False) -> Iterator[None]:
    """Each store's library raises its own errors. Only a clear "no such file" may count as one."""
    try:
        yield
    except ImportError as error:
        raise OSError(errno.EIO, str(error)) from error
    except Exception as error:
        refused = refused_is_missing and isinstance(error, PermissionError)
        if refused or isinstance(error, FileNotFoundError):
            raise FileNotFoundError(errno.ENOENT, "not found, or access is denied") from error
        raise OSError(errno.EIO, f"{type(error).__name__}: {error}") from error
