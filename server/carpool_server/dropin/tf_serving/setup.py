"""Works out the whole server from the flags and their files, without starting anything."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from carpool_batching import InvalidInput
from carpool_batching.core.options import DEFAULT_POOL
from carpool_server.dropin.text_proto import File
from carpool_server.dropin.tf_serving import files
from carpool_server.dropin.tf_serving.batching import UNBATCHED, read_batching
from carpool_server.dropin.tf_serving.flags import Flags, parse_channel_arguments
from carpool_server.dropin.tf_serving.model_config import configured_models, with_settings
from carpool_server.models.sources import Source
from carpool_server.protocols.tf_serving.messages import ModelServerConfig
from carpool_server.settings import ConfiguredModel, ServerSettings, SettingsError
from carpool_server.settings.errors import key_text
from carpool_server.settings.reading import read_model_settings, read_server_settings
from carpool_server.transports.ports import Listening

logger = logging.getLogger(__name__)

_ALL_INTERFACES = "0.0.0.0"
_RECEIVE_LIMIT = "grpc.max_receive_message_length"
# Settings that TF Serving's flags always decide, by their defaults if need be.
_SERVER_FLAGS = {
    "port": "--port",
    "http_port": "--rest_api_port",
    "poll_interval_s": "--file_system_poll_wait_seconds",
}
_MODEL_FLAGS = {
    "path": "--model_base_path or --model_config_file",
    "versions": "--model_config_file",
}


@dataclass(frozen=True, kw_only=True)
class Setup:
    flags: Flags
    settings: ServerSettings
    listed: Mapping[str, ConfiguredModel]
    """The models, as TF Serving's flags or its config file give them."""
    by_name: Mapping[str, ConfiguredModel]
    """Settings from the `--config` file, also for models that may be listed later."""
    model_flags: dict[str, Any]
    """Settings for every model, below those of its own."""
    listening: Listening
    metrics_path: str | None
    reload_roots: Sequence[Source]

    @property
    def rest_timeout_s(self) -> float:
        milliseconds = self.flags.rest_api_timeout_in_ms
        return milliseconds / 1000 if milliseconds > 0 else math.inf


def work_out(
    flags: Flags, config: Path | None = None, reload_roots: str = "", **own: str | None
) -> Setup:
    """`own` are server settings that TF Serving has no flag for. Raises `SettingsError`."""
    _check_combinations(flags)
    batching, batch_threads = UNBATCHED, 0
    if flags.enable_batching:
        batching, batch_threads = read_batching(_path(flags.batching_parameters_file))
    if flags.enable_per_model_batching_parameters:
        batching = UNBATCHED
    grpc_options = parse_channel_arguments(flags.grpc_channel_arguments)
    limit = grpc_options.pop(_RECEIVE_LIMIT, None)
    server = {
        "port": flags.port,
        "http_port": flags.rest_api_port,
        "max_request_bytes": 2**31 - 1 if limit == -1 else limit,
        "poll_interval_s": float(max(0, flags.file_system_poll_wait_seconds)),
        "pools": {DEFAULT_POOL: _pool(flags, batch_threads)},
        **own,
    }
    given = read_server_settings(flags=server)
    listed, from_file = _models(flags), _read_config(config)
    settings = _combined(from_file, given, listed)
    model_flags = {
        "batching": batching,
        "execution": {"tags": [tag for tag in flags.saved_model_tags.split(",") if tag]},
        "warmup": {"enabled": flags.enable_model_warmup},
        "versions": {"latest": 1},  # In TF Serving no label, not even `canary`, moves the default.
    }
    read_model_settings("", settings, flags=model_flags)
    monitoring = _path(flags.monitoring_config_file)
    return Setup(
        flags=flags,
        settings=settings,
        listed=listed,
        by_name=from_file.models,
        model_flags=model_flags,
        listening=_listening(flags, grpc_options),
        metrics_path=files.read_metrics_path(monitoring) if monitoring else None,
        reload_roots=[Source(_absolute(root)) for root in reload_roots.split(",") if root],
    )


def _read_config(file: Path | None) -> ServerSettings:
    settings = read_server_settings(file)
    taken = [([key], _SERVER_FLAGS.get(key)) for key in settings.model_fields_set]
    for name, model in settings.models.items():
        taken += [(["models", name, key], _MODEL_FLAGS.get(key)) for key in model.model_fields_set]
    for key, flag in sorted(taken):
        if flag:
            raise SettingsError(f"{file}: {key_text(key)}: `carpool tf-serving` takes it by {flag}")
    return settings


def _combined(
    from_file: ServerSettings, given: ServerSettings, listed: Mapping[str, ConfiguredModel]
) -> ServerSettings:
    """The flags win, key by key."""
    update = {key: getattr(given, key) for key in given.model_fields_set}
    if "host" not in from_file.model_fields_set:
        update.setdefault("host", _ALL_INTERFACES)
    flagged = given.pools[DEFAULT_POOL]
    threads = flagged.model_dump(exclude_unset=True)
    pool = from_file.pools.get(DEFAULT_POOL, flagged).model_copy(update=threads)
    update["pools"] = from_file.pools | {DEFAULT_POOL: pool}
    update["models"] = with_settings(listed, from_file.models)
    return from_file.model_copy(update=update)


def _check_combinations(flags: Flags) -> None:
    if not flags.model_base_path and not flags.model_config_file:
        raise SettingsError("give either --model_base_path or --model_config_file")
    if flags.batching_parameters_file and not flags.enable_batching:
        raise SettingsError("--batching_parameters_file needs --enable_batching")
    if flags.use_alts_credentials:
        # To ignore it would be to serve in the clear.
        raise SettingsError("--use_alts_credentials is not supported; use --ssl_config_file")
    intra, inter = flags.tensorflow_intra_op_parallelism, flags.tensorflow_inter_op_parallelism
    if min(flags.tensorflow_session_parallelism, intra, inter) > 0:
        raise SettingsError(
            "give either --tensorflow_session_parallelism, or --tensorflow_intra_op_parallelism "
            "and --tensorflow_inter_op_parallelism"
        )


def _pool(flags: Flags, batch_threads: int) -> dict[str, int | None]:
    """A run's operators go one after another here, so inter-op threads become runs at once."""

    def first_given(*counts: int) -> int | None:
        return next((n for n in (*counts, flags.tensorflow_session_parallelism) if n > 0), None)

    return {
        "threads": first_given(batch_threads, flags.tensorflow_inter_op_parallelism),
        "intra_op_threads": first_given(flags.tensorflow_intra_op_parallelism),
    }


def _models(flags: Flags) -> dict[str, ConfiguredModel]:
    if flags.model_config_file:
        return files.read_model_config(files.file_at(flags.model_config_file))
    config = ModelServerConfig()
    try:
        base_path = _absolute(flags.model_base_path)
        config.model_config_list.config.add(
            name=flags.model_name, base_path=base_path, model_platform="tensorflow"
        )
        return configured_models(config)
    except (InvalidInput, UnicodeError) as error:
        raise SettingsError(f"--model_name and --model_base_path: {error}") from None


def _listening(flags: Flags, grpc_options: dict[str, int | str]) -> Listening:
    # To TF Serving a port of 0 is off. It refuses --port=0 without a socket, so that one command
    # line is free to mean that the system picks, for both ports.
    system_picks = flags.port == 0 and not flags.grpc_socket_path
    has_rest = bool(flags.rest_api_port) or (system_picks and flags.rest_api_port == 0)
    if flags.port and flags.rest_api_port == flags.port:
        logger.warning("REST is off, because --rest_api_port is the same as --port")
        has_rest = False
    ssl_config = _path(flags.ssl_config_file)
    return Listening(
        grpc_port=bool(flags.port) or system_picks,
        http_port=has_rest,
        http_port_flag="--rest_api_port",
        grpc_socket=flags.grpc_socket_path,
        grpc_tls=files.read_tls(ssl_config) if ssl_config else None,
        grpc_options=grpc_options,
    )


def _path(text: str) -> File | None:
    return files.file_at(text) if text else None


def _absolute(location: str) -> str:
    return location if Source(location).is_remote else os.path.abspath(location)  # noqa: PTH100
