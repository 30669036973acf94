"""Loads models with the server's own manager, and opens no port."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from carpool_server.cli.common.summary import LoadFailure, faults, served_versions
from carpool_server.dropin.tf_serving.warmup import WARMUP_FILE, replay_records
from carpool_server.models.lifecycle import model_state
from carpool_server.models.manager import LoadHooks
from carpool_server.models.sources import Source
from carpool_server.server import Server
from carpool_server.serving.served import ServedVersion
from carpool_server.settings import ServerSettings

_UNLOAD_SECONDS = 5.0


class DryRun(NamedTuple):
    versions: list[ServedVersion]
    faults: list[LoadFailure]
    errors: list[str]
    """Those that belong to no model, such as a URL that cannot be fetched."""
    warnings: list[str]
    """Such as the fields of a `config.pbtxt` that have no effect."""


@contextmanager
def dry_run(sources: Sequence[Source], settings: ServerSettings) -> Iterator[DryRun]:
    def replay_warmup(version: ServedVersion, folder: Path) -> None:
        """As `carpool tf-serving` does, which refuses a model that fails it."""
        if version.settings.warmup.enabled and (folder / WARMUP_FILE).exists():
            replay_records(version, folder / WARMUP_FILE, 1, settings.max_request_bytes)

    unwatched = settings.model_copy(update={"poll_interval_s": 0, "memory_budget": None})
    server = Server(sources, unwatched, hooks=LoadHooks(before_publish=replay_warmup))
    with _Log() as log:
        try:
            server.manager.start()
            server.registry.started.wait()
            server.manager.keep_all_loaded()
            versions, found = served_versions(server.registry), faults(server.registry)
            told = [fault.reason for fault in found]
            told += [s.note for version in versions for s in version.signatures.values()]
            news = [entry for entry in log.entries if not any(text in entry[1] for text in told)]
            errors = [message for level, message in news if level >= logging.ERROR]
            warnings = [message for level, message in news if level < logging.ERROR]
            yield DryRun(versions, found, errors, warnings)
        finally:
            server.manager.close(_UNLOAD_SECONDS)


class _Log(logging.Handler):
    """While it is entered, it keeps what Python would otherwise print."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.entries: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        entry = record.levelno, record.getMessage()
        # Failed loads and runs are reported by themselves, and a load may yet be tried again.
        is_failure = record.exc_info or record.name == model_state.logger.name
        if not is_failure and entry not in self.entries:
            self.entries.append(entry)

    def __enter__(self) -> "_Log":
        logging.getLogger().addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        logging.getLogger().removeHandler(self)
