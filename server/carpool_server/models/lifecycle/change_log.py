"""Logs what has changed for a model's callers, from one of its entries to the next."""

import logging

from carpool_server.serving.registry import ModelEntry
from carpool_server.serving.served import ServedVersion

logger = logging.getLogger(__name__)


def log_changes(old: ModelEntry, new: ModelEntry) -> None:
    name = new.name
    if new.error and new.error != old.error:
        logger.error("Model %s%s: %s", name, " still serves" if new.versions else "", new.error)
    elif old.error and not new.error and old.versions and new.versions:
        logger.info("Model %s is in order again", name)
    for label, number in new.labels.items():
        if old.versions and number in new.versions and _target(old, label) != number:
            logger.info("Model %s label %s now means version %d", name, label, number)
    for tryout in set(new.tryouts.values()).difference(old.tryouts.values()):
        logger.info(
            "Model %s version %d has not answered yet, so it takes over with the first real "
            "request that it answers",
            *(name, tryout.candidate.number),
        )
    if old.default is None or new.default is None:
        return
    if old.default != new.default:
        logger.info("Model %s swapped from version %d to %d", name, old.default, new.default)
    before, after = _batching(old.versions[old.default]), _batching(new.versions[new.default])
    if before != after:
        logger.info("Model %s changed its batching from %s to %s", name, before, after)


def _target(entry: ModelEntry, label: str) -> int | None:
    number = entry.labels.get(label)
    return number if number in entry.versions else None


def _batching(version: ServedVersion) -> str:
    settings = version.settings.batching
    timeout = settings.batch_timeout_ms
    policy = "the learned policy" if timeout is None else f"a fixed wait of {timeout:g} ms"
    words = {
        "batch": f"up to {settings.max_batch_size} rows with {policy}",
        "map": "one run per row",
        "off": "one run per request",
    }
    return " and ".join(sorted({words[s.mode] for s in version.signatures.values()}))
