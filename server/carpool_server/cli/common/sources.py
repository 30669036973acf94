"""The models that `serve` and `inspect` are pointed at."""

from collections.abc import Sequence
from pathlib import Path

from carpool_server.cli.common.errors import UserError, catch_typo
from carpool_server.models.sources import Source, parse_sources
from carpool_server.settings import ServerSettings


def given_sources(command: str, paths: Sequence[str], settings: ServerSettings) -> list[Source]:
    sources = parse_sources(paths, settings)
    if not sources:
        raise UserError(f"there is nothing to {command}; try `carpool {command} model.onnx`")
    for source in sources:
        if not source.is_remote:
            catch_typo(Path(source.location))
    return sources
