"""Where models come from: `[NAME=]PATH` arguments, and paths in the config file."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import unquote

from carpool_server.common.names import NAME_RULE, is_name
from carpool_server.settings import ServerSettings

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")


class SourceError(Exception):
    """A source cannot be used. The message is one line that names it and the cause."""


@dataclass(frozen=True)
class Source:
    location: str
    """An absolute path, or a URL."""
    name: str | None = None

    @property
    def is_remote(self) -> bool:
        return _URL.match(self.location) is not None


def parse_sources(arguments: Iterable[str], server: ServerSettings) -> list[Source]:
    """Returns each source once. Whether it exists is for a scan to say."""
    return with_configured(map(parse_source, arguments), server)


def with_configured(given: Iterable[Source], server: ServerSettings) -> list[Source]:
    """Adds the paths in the config file, for names that have none yet."""
    sources = list(given)
    named = {source.name for source in sources}
    for name, model in server.models.items():
        if model.path and name not in named:
            sources.append(Source(_location(model.path), name))
    sources = list(dict.fromkeys(sources))
    names = [source.name for source in sources if source.name]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise SourceError(f"the name {repeated!r} is given to two paths")
    return sources


def parse_source(argument: str) -> Source:
    name, equals, path = argument.partition("=")
    # An equals sign may be part of a path, as in runs/lr=0.1, or of a URL's query.
    if not equals or "/" in name or os.path.lexists(argument):
        return Source(_location(argument))
    if not is_name(name):
        raise SourceError(f"{name!r} cannot be a model's name: {NAME_RULE}")
    return Source(_location(path), name)


def _location(text: str) -> str:
    if text.startswith("file://"):
        text = unquote(text.removeprefix("file://"))
    if not text or "\0" in text:
        raise SourceError(f"expected a path or a URL, got {text!r}")
    if _URL.match(text):
        return text
    # Links stay unresolved, so that a link that is pointed at a new model is followed there.
    return os.path.abspath(os.path.expanduser(text))  # noqa: PTH100, PTH111
