"""Reads settings files, and puts each source of settings in its place in the order."""

import io
import re
import tomllib
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from carpool_batching.core.options import DEFAULT_POOL
from carpool_server.settings.errors import SettingsError, key_text
from carpool_server.settings.fields import MIB, Table
from carpool_server.settings.layers import Layer, TableT, combine
from carpool_server.settings.model import ModelSettings
from carpool_server.settings.server import ServerSettings
from carpool_server.settings.writers import wait_if_just_emptied

MAX_FILE_BYTES = 4 * MIB
_FLAGS = "the command line"


def read_server_settings(
    file: Path | None = None, flags: Mapping[str, Any] | None = None
) -> ServerSettings:
    """Reads the `--config` file. `flags`, such as `{"port": 9000}`, override it unless `None`."""
    settings = _read(file).check(ServerSettings) if file else ServerSettings()
    for name, model in settings.models.items():
        _check_pool(model, settings, f"{file}: {key_text(['models', name])}.")
    given = Layer(_FLAGS, _given(flags or {})).check(ServerSettings)
    return _overridden(settings, given)


def read_model_settings(
    name: str,
    server: ServerSettings,
    *,
    file: Path | None = None,
    translated: Layer | None = None,
    flags: Mapping[str, Any] | None = None,
) -> ModelSettings:
    """Works out one model's settings.

    The first to give a key wins: `server.models[name]`, then the model's own `file`, then what
    was `translated` from another server's configuration, then `flags`, such as
    `{"batching": {"max_batch_size": 8}}`, of which those that are `None` were not given.
    """
    layers = [Layer(_FLAGS, _given(flags or {})), translated, _read(file) if file else None]
    checked = [(layer.origin, layer.check(ModelSettings)) for layer in layers if layer]
    by_name = server.models.get(name, ModelSettings())
    settings = combine([*(layer for _, layer in checked), by_name])
    for origin, layer in checked:
        if layer.execution.pool == settings.execution.pool:
            _check_pool(layer, server, f"{origin}: ")
    versions = settings.versions
    if unknown := [key for key in versions.traffic if versions.version_for(key) is None]:
        raise SettingsError(
            f"versions.traffic names {unknown[0]!r}, which is neither a version's number nor in "
            f"versions.labels ({', '.join(versions.labels) or 'which is empty'})"
        )
    return _within_pool(settings, server)


def read_text(file: Path) -> str:
    """The content of a settings file of any syntax, with LF line ends. Raises `SettingsError`."""
    try:
        wait_if_just_emptied(file)
        with file.open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise SettingsError(f"{file}: a settings file is at most {MAX_FILE_BYTES // MIB} MiB")
        # CR CR LF is what CR LF becomes when it is converted twice.
        text = content.replace(b"\r\r\n", b"\n").decode("utf-8-sig")
        return io.StringIO(text, newline=None).read()
    except OSError as error:
        raise SettingsError(f"{file}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SettingsError(f"{file}: is not UTF-8 text; save it as UTF-8") from None


def _read(file: Path) -> Layer:
    text = read_text(file)
    try:
        return Layer(file, tomllib.loads(text))
    except ValueError as error:
        raise SettingsError(f"{file}: is not valid TOML: {error}{_stray(text, error)}") from None
    except RecursionError:
        raise SettingsError(f"{file}: is nested too deeply") from None


def _stray(text: str, error: ValueError) -> str:
    """Text from a web page has spaces and quotes that only look like TOML's."""
    if not (at := re.search(r"line (\d+), column (\d+)\)$", str(error))):
        return ""
    found = text.split("\n")[int(at[1]) - 1][int(at[2]) - 1 :][:1]
    return (
        "" if found.isascii() else f"; it has a {unicodedata.name(found, 'symbol').lower()} there"
    )


def _overridden(base: TableT, over: Table) -> TableT:
    """Key by key, so that a flag for one key of a table leaves the file's other keys alone."""
    given = {key: getattr(over, key) for key in over.model_fields_set}
    tables = {k: _overridden(getattr(base, k), v) for k, v in given.items() if isinstance(v, Table)}
    return base.model_copy(update=given | tables)


def _given(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _given(value) if isinstance(value, Mapping) else value
        for key, value in flags.items()
        if value is not None
    }


def _check_pool(model: ModelSettings, server: ServerSettings, where: str) -> None:
    pools = {DEFAULT_POOL, *server.pools}
    if (pool := model.execution.pool) not in pools:
        raise SettingsError(
            f"{where}execution.pool: there is no pool {pool!r}; use one of "
            f"{', '.join(sorted(pools))}, or add [{key_text(['pools', pool])}] to the --config file"
        )


def _within_pool(model: ModelSettings, server: ServerSettings) -> ModelSettings:
    """A pool that declares its `intra_op_threads` caps those of its models."""
    pool = server.pools.get(model.execution.pool)
    cap = pool.intra_op_threads if pool else None
    if cap is None or (model.execution.intra_op_threads or cap) <= cap:
        return model
    execution = model.execution.model_copy(update={"intra_op_threads": cap})
    return model.model_copy(update={"execution": execution})
