"""Decides whether a signature's requests are merged, mapped or run as they come."""

from typing import Literal

from carpool_batching import BatchingOptions, Session, SessionSpec
from carpool_server.settings import ModelSettings


def choose_mode(
    session: Session,
    spec: SessionSpec,
    options: BatchingOptions,
    settings: ModelSettings,
    among_many: bool,
) -> tuple[Literal["batch", "map", "off"], str]:
    """Returns the mode, and why in a sentence for people."""
    mode = settings.batching.mode
    if mode == "off":
        return "off", "Batching is off in the settings."
    if mode == "map":
        return "map", "Each row is run by itself, as the settings ask."
    if (obstacle := spec.why_not_batchable()) and (mode == "auto" or among_many):
        return "off", f"Requests are not merged, because {obstacle}."
    return "batch", "Requests are merged."
