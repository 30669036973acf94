"""TensorFlow's flag syntax: only `--name=value`, or a bare boolean, and the last repeat wins."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

from carpool_server.settings import SettingsError

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_INTEGER = re.compile(r"\s*[+-]?[0-9]{1,18}\s*")

WITHOUT_MEANING = frozenset(
    {
        "enable_profiler",
        "flush_filesystem_caches",
        "grpc_max_threads",
        "mixed_precision",
        "num_load_threads",
        "num_tflite_interpreters_per_pool",
        "num_tflite_pools",
        "num_unload_threads",
        "per_process_gpu_memory_fraction",
        "platform_config_file",
        "prefer_tflite_model",
        "remove_unused_fields_from_bundle_metagraph",
        "rest_api_num_threads",
        "skip_initialize_tpu",
        "tensorflow_session_config_file",
        "thread_pool_factory_config_file",
        "xla_cpu_compilation_enabled",
        "xla_gpu_compilation_enabled",
    }
)


@dataclass(frozen=True, kw_only=True)
class Flags:
    """Each has the name and the default that it has in `tensorflow_model_server`."""

    port: int = 8500
    grpc_socket_path: str = ""
    grpc_channel_arguments: str = ""
    ssl_config_file: str = ""
    use_alts_credentials: bool = False
    enable_grpc_healthcheck_service: bool = False
    rest_api_port: int | None = None
    rest_api_timeout_in_ms: int = 30_000
    rest_api_enable_cors_support: bool = False
    monitoring_config_file: str = ""

    model_name: str = "default"
    model_base_path: str = ""
    model_config_file: str = ""
    model_config_file_poll_wait_seconds: int = 0
    file_system_poll_wait_seconds: int = 1
    max_num_load_retries: int = 5
    load_retry_interval_micros: int = 60_000_000
    allow_version_labels_for_unavailable_models: bool = False
    saved_model_tags: str = "serve"
    enable_model_warmup: bool = True
    num_request_iterations_for_warmup: int = 0

    enable_batching: bool = False
    batching_parameters_file: str = ""
    enable_per_model_batching_parameters: bool = False
    tensorflow_session_parallelism: int = 0
    tensorflow_intra_op_parallelism: int = 0
    tensorflow_inter_op_parallelism: int = 0

    enable_serialization_as_tensor_content: bool = False
    enable_signature_method_name_check: bool = False
    version: bool = False


def parse_flags(arguments: Iterable[str]) -> tuple[Flags, list[str]]:
    """Returns the flags, and warnings about the arguments that have no effect."""
    types = {field.name: field.type for field in fields(Flags)}
    values: dict[str, Any] = {}
    meaningless, unknown = [], []
    for argument in arguments:
        flag, equals, text = argument.partition("=")
        name = flag[2:] if flag.startswith("--") else ""
        if name in types and (equals or types[name] is bool):
            values[name] = _value(flag, text, types[name]) if equals else True
        elif name in WITHOUT_MEANING:
            meaningless.append(flag)
        else:
            unknown.append(repr(argument))
    warnings = []
    if meaningless:
        listed = ", ".join(dict.fromkeys(meaningless))
        warnings.append(f"These flags have no meaning in Carpool, and are ignored: {listed}")
    if unknown:
        listed = ", ".join(unknown)
        warnings.append(f"Ignoring {listed}; a flag is written --name=value, with no space")
    return Flags(**values), warnings


def parse_channel_arguments(text: str) -> dict[str, int | str]:
    options: dict[str, int | str] = {}
    for pair in filter(None, map(str.strip, text.split(","))):
        key, equals, value = pair.partition("=")
        if not (key and equals):
            raise SettingsError(f"--grpc_channel_arguments: expected key=value, got {pair!r}")
        number = int(value) if _INTEGER.fullmatch(value) else None
        if number is not None and not -(2**31) <= number < 2**31:
            raise SettingsError(f"--grpc_channel_arguments: {pair!r} does not fit 32 bits")
        options[key] = value if number is None else number
    return options


def _value(flag: str, text: str, kind: object) -> bool | int | str:
    if kind is str:
        return text
    if kind is bool:
        if text.lower() not in _BOOLEANS:
            raise SettingsError(f"{flag}: expected true or false, got {text!r}")
        return _BOOLEANS[text.lower()]
    if not _INTEGER.fullmatch(text):
        raise SettingsError(f"{flag}: expected a whole number, got {text!r}")
    return int(text)
