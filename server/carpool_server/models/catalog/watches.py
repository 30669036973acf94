"""Keeps an eye on one source. What cannot be seen for the moment is not taken to be gone."""

import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Set
from dataclasses import replace

from carpool_server.models.discovery.found import Fault, FoundModel, Problem, Scan
from carpool_server.models.discovery.references import TritonReader
from carpool_server.models.discovery.scanner import Scanner
from carpool_server.models.remote.mirror import RemoteScanner
from carpool_server.models.sources import Source, SourceError
from carpool_server.models.version_policy import select_versions
from carpool_server.settings import ServerSettings

logger = logging.getLogger(__name__)

# With a copy in the cache, start-up waits no longer than this for a URL to answer.
_OFFLINE_AFTER_SECONDS = 5.0
_RETRY_SECONDS = 10.0


class LocalWatch:
    """One thread at a time may scan."""

    def __init__(self, source: Source, triton: TritonReader) -> None:
        self._path = source.location
        self._scanner = Scanner(source.location, source.name, triton=triton)
        self._folder_with_models: tuple[int, int] | None = None

    def scan(self) -> Scan:
        scan = self._scanner.scan()
        if scan.problem and scan.problem.fault is Fault.UNREADABLE:
            return scan
        if any(model.versions or model.settings_file for model in scan.models.values()):
            self._folder_with_models = self._folder()
        elif self._folder_with_models not in (None, self._folder()):
            # An unmounted volume leaves an empty folder too, but not the one that had the models.
            message = f"{self._path!r} is now another, empty folder, as if it were not mounted"
            return Scan(problem=Problem(Fault.UNREADABLE, message))
        return scan

    def _folder(self) -> tuple[int, int] | None:
        try:
            info = os.stat(self._path)  # noqa: PTH116
        except OSError:
            return None
        return info.st_dev, info.st_ino


class RemoteWatch:
    """Refreshes the cache on a thread of its own, and calls `on_refresh` there after each try."""

    def __init__(
        self, scanner: RemoteScanner, settings: ServerSettings, on_refresh: Callable[[], object]
    ) -> None:
        self._scanner = scanner
        self._interval = settings.remote_poll_interval_s if settings.poll_interval_s else 0
        self._asked_for: dict[str, Set[int]] = {}
        self._on_refresh = on_refresh
        self._thread = threading.Thread(target=self._run, name="carpool-fetch", daemon=True)
        self._changed = threading.Condition()  # Guards the two counts and `_stopped`.
        self._requested, self._answered = 1, 0
        self._stopped = False
        self._is_cached = self._has_listed = False
        self._asked_at = time.monotonic()
        self._complaint = self._complaint_logged = ""

    @property
    def is_busy(self) -> bool:
        """Whether a refresh that was asked for is still worth waiting for."""
        silent = not self._has_listed and time.monotonic() > self._asked_at + _OFFLINE_AFTER_SECONDS
        return self._answered < self._requested and not (silent and self._is_cached)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify()

    def request_refresh(self) -> None:
        with self._changed:
            self._requested += 1
            self._changed.notify()

    def fetch(self, model: str, versions: Set[int]) -> None:
        """Has these downloaded too, besides those that the policy picks first."""
        if not versions <= (asked := self._asked_for.get(model, frozenset())):
            self._asked_for[model] = asked | versions
            self.request_refresh()

    def scan(self) -> Scan:
        # Read first, so that a refresh that ends meanwhile does not seem older than the scan.
        complaint, has_tried = self._complaint, self._answered > 0
        scan = self._scanner.scan()
        self._is_cached = not scan.problem
        # With nothing in the cache, the scan's own problem says the same.
        if self._is_cached and complaint not in ("", self._complaint_logged):
            logger.warning("Serving from the cache: %s", complaint)
        self._complaint_logged = complaint
        if scan.problem and not (complaint or has_tried):
            return Scan()
        # Nothing is ever pruned down to an empty cache, so someone else has cleared it.
        return Scan(problem=replace(scan.problem, fault=Fault.UNREADABLE)) if scan.problem else scan

    def _run(self) -> None:
        while not self._stopped:
            request = self._requested
            self._refresh()
            try:
                self._on_refresh()
            finally:
                self._answered = request
            pause = min(self._interval, _RETRY_SECONDS) if self._complaint else self._interval
            with self._changed:
                self._changed.wait_for(
                    lambda: self._stopped or self._answered < self._requested, pause or None
                )

    def _refresh(self) -> None:
        self._has_listed, self._asked_at = False, time.monotonic()
        try:
            self._scanner.refresh(self._selected)
        except SourceError as error:
            self._complaint = str(error)
        except Exception as error:
            if repr(error) != self._complaint:
                logger.exception("Fetching %s raised an unexpected error", self._scanner.url)
            self._complaint = repr(error)
        else:
            self._complaint = ""

    def _selected(self, model: FoundModel) -> Collection[int]:
        self._has_listed = True
        policy, listed = self._scanner.settings_of(model).versions, model.versions
        faulty = {number for number, version in listed.items() if version.problem}
        chosen = select_versions(policy, on_disk=listed.keys(), loaded=set(), broken=faulty)
        return chosen.wanted.union(self._asked_for.get(model.name, ()))
