"""A URL's files, seen through fsspec under the paths that their local copies have."""

import errno
import logging
import os
import re
import shutil
import uuid
from pathlib import Path
from typing import Any

from carpool_server.models.discovery.tree import Listing, split
from carpool_server.models.remote.failures import as_os_error
from carpool_server.models.remote.hub_cache import HubCache, is_offline
from carpool_server.models.sources import SourceError

# Unless this is set before huggingface_hub is imported, it tells the hub what else is installed
# and what runs it, and its downloader reports on transfers.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

_log = logging.getLogger(__name__)

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_HUB_URL = re.compile(
    r"(?P<top>hf://(?:(?P<kind>models|datasets|spaces|buckets)/)?(?P<owner>[^/@]+)/(?P<repo>[^/@]+)"
    r"(?:@(?P<revision>(?:refs/(?:pr|convert)/)?[^/]+))?)(?P<path>/.*)?"
)
# Triton's spellings, which put the store's address or account before the bucket.
_TRITON_URL = re.compile(
    r"(?P<top>(?:s3://(?P<scheme>https?://)?(?P<endpoint>[^/@]+:[0-9]+)|as://(?P<account>[^/@]+))"
    r"/(?P<host>[^/]+))(?P<path>/.*)?",
    re.DOTALL,
)
_ANY_URL = re.compile(r"(?P<top>[^:]+://(?:[^/]*@)?(?P<host>[^/]*))(?P<path>/.*)?", re.DOTALL)
# Keys of fsspec's file details that change with the content. Each store has some; the best first.
_CONTENT_KEYS = (
    *("blob_id", "xet_hash", "ETag", "etag", "md5Hash", "Content-MD5", "Digest"),
    *("mtime", "LastModified", "last_modified", "Last-Modified", "created"),
)
FROM_HUB_CACHE = "from the hub's cache"
"""Ends the stamp of a file that was copied without asking the hub."""


class RemoteTree:
    """Nothing is contacted before `reconnect`. Every failure after it is an `OSError`."""

    def __init__(self, url: str, local_root: Path) -> None:
        self._protocol = url.partition("://")[0]
        address, mark, query = url.partition("?") if url.startswith("http") else (url, "", "")
        self._query = mark + query
        self._hub_cache: HubCache | None = None
        self._snapshot: Path | None = None
        self._options: dict[str, Any] = {}
        if self._protocol == "hf":
            if not (parts := _HUB_URL.fullmatch(address)):
                raise SourceError(f"{url}: expected hf://OWNER/REPOSITORY[@REVISION][/PATH]")
            top = f"models--{parts['owner']}--{parts['repo']}"
            self._hub_cache = HubCache(*parts.group("kind", "owner", "repo", "revision"))
        elif parts := _TRITON_URL.fullmatch(address) or _ANY_URL.fullmatch(address):
            top = parts["host"] or "root"
        else:
            raise SourceError(f"{url!r} is not a URL")
        steps = [step for step in (parts["path"] or "").split("/") if step]
        self._remote_top = self._store_top = parts["top"]
        if parts.re is _TRITON_URL:
            self._store_top, self._options = _from_triton(parts)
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
        self._visit = ""

    def shown(self, text: str) -> str:
        """Words a message with URLs in place of local paths, and without passwords or tokens."""
        public_top = re.sub(r"://[^/]*@", "://", self._remote_top)
        text = text.replace(self._remote_top, public_top).replace(self._local_top, public_top)
        return " ".join((text.replace(self._query, "") if self._query else text).split())

    def reconnect(self, may_use_hub_cache: bool = True) -> None:
        """Forgets what was listed before."""
        self._details, self._listings, self._visit = {}, {}, uuid.uuid4().hex
        with as_os_error():
            if self._hub_cache and is_offline():
                if not may_use_hub_cache:
                    raise ConnectionError("HF_HUB_OFFLINE is set")
                self._snapshot = self._hub_cache.snapshot()
            if self._file_system is None:
                self._file_system = self._connect()
            self._file_system.invalidate_cache()

    def list(self, folder: str) -> Listing:
        if folder not in self._listings:
            self._listings[folder] = self._list(folder)
        return self._listings[folder]

    def _list(self, folder: str) -> Listing:
        url = self._url(folder)
        with as_os_error():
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
        # Where the store gives nothing to go by, only downloading it again can tell.
        content = next(filter(None, map(details.get, _CONTENT_KEYS)), self._visit)
        if self._snapshot:
            content = f"{Path(self._url(file)).resolve().name} {content} {FROM_HUB_CACHE}"
        return f"{details.get('size')} {content}"

    def download(self, file: str, target: Path, quietly: bool = False) -> None:
        """`target` may hold the start of the file, from a download that was cut off."""
        from fsspec.callbacks import TqdmCallback

        url, details = self._url(file), self._describe(file)
        quietly |= not any(map(details.get, _CONTENT_KEYS)) and Path(file).exists()
        _log.log(logging.DEBUG if quietly else logging.INFO, "downloading %s", self.shown(file))
        name = split(file)[1]
        target.parent.mkdir(parents=True, exist_ok=True)
        # tqdm's `disable=None` draws the bar only on a terminal.
        bar = {"desc": name, "unit": "B", "unit_scale": True, "disable": quietly or None}
        with as_os_error(), TqdmCallback({**bar, "leave": False}) as progress:
            if self._hub_cache and (blob := self._hub_cache.blob(details)):
                shutil.copyfile(blob, target)
            elif self._is_web:
                self._file_system.resume(url, target, details, progress)
            else:
                self._file_system.get_file(url, str(target), callback=progress)
        with target.open("r+b") as stream:
            os.fsync(stream.fileno())
        size, expected = target.stat().st_size, details.get("size")
        if expected not in (None, size):
            target.unlink()
            raise OSError(errno.EIO, f"got {size} bytes of {name!r}, expected {expected}")

    @property
    def _is_web(self) -> bool:
        return self._protocol in ("http", "https")

    def _connect(self) -> Any:
        import fsspec  # A server of local models starts sooner without it.

        from carpool_server.models.remote.web import WebFiles

        if self._is_web:
            return WebFiles(skip_instance_cache=True)
        try:
            return fsspec.url_to_fs(
                self._url(self.path), **self._options, skip_instance_cache=True
            )[0]
        except ImportError:
            if extra := _EXTRAS.get(self._protocol):
                raise ImportError(f"pip install 'carpool-serving[{extra}]' to read it") from None
            raise

    def _describe(self, path: str) -> dict[str, Any]:
        if path not in self._details:
            url = self._url(path)
            # Who may read objects but not list them is refused, not told, when one is missing.
            # But a file that has been read before is not given up on a refusal, which may pass.
            with as_os_error(refused_is_missing=path != self.path and not Path(path).exists()):
                self._details[path] = self._file_system.info(url)
        return self._details[path]

    def _is_same(self, name: str, url: str) -> bool:
        return bool(name.strip("/") == self._file_system._strip_protocol(url).strip("/"))

    def _url(self, path: str) -> str:
        if not f"{path}/".startswith(f"{self._local_top}/"):
            raise FileNotFoundError(errno.ENOENT, "it is outside the source")
        return (
            str(self._snapshot or self._store_top)
            + path.removeprefix(self._local_top)
            + self._query
        )


def _from_triton(parts: re.Match[str]) -> tuple[str, dict[str, Any]]:
    """The bucket's URL as fsspec spells it, and the options that say where the store is."""
    if endpoint := parts["endpoint"]:
        return f"s3://{parts['host']}", {"endpoint_url": (parts["scheme"] or "http://") + endpoint}
    key = os.environ.get("AZURE_STORAGE_KEY")
    return f"az://{parts['host']}", {"account_name": parts["account"], "account_key": key}
