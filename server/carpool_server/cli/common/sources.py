"""The models that `serve` and `inspect` are pointed at."""

from collections.abc import Sequence
from pathlib import Path

from carpool_server.cli.common.errors import UserError, catch_typo
from carpool_server.models.discovery.found import Fault
from carpool_server.models.discovery.scanner import Scanner
from carpool_server.models.sources import Source, parse_source, parse_sources
from carpool_server.settings import ServerSettings


def given_sources(
    command: str, paths: Sequence[str], settings: ServerSettings, name: str | None = None
) -> list[Source]:
    if name is not None:
        paths = [_named_unless_a_repository(name, paths)]
    sources = parse_sources(paths, settings)
    if not sources:
        raise UserError(f"there is nothing to {command}; try `carpool {command} model.onnx`")
    for source in sources:
        if not source.is_remote:
            catch_typo(Path(source.location))
    return sources


def _named_unless_a_repository(name: str, paths: Sequence[str]) -> str:
    """For a platform that has a name for every download, whatever is in it."""
    if len(paths) != 1 or (source := parse_source(paths[0])).name or source.is_remote:
        raise UserError("--model-name goes with one local PATH; name others as NAME=PATH")
    named = Scanner(source.location, name).scan().models.values()
    is_repository = any(model.problem and model.problem.fault is Fault.BAD_NAME for model in named)
    return source.location if is_repository else f"{name}={source.location}"
