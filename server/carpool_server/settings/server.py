"""The settings of the server. To add a key, add a field with a description."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool

from carpool_server.settings.fields import (
    MIB,
    Bytes,
    Count,
    Duration,
    LocalPath,
    Name,
    PathOrUrl,
    Port,
    Table,
    Text,
)
from carpool_server.settings.model import ModelSettings

_ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


class PoolSettings(Table):
    threads: Count | None = Field(
        default=None, description="The most runs at once. Left out, it follows the number of cores."
    )
    intra_op_threads: Count | None = Field(
        default=None,
        description="The most threads that one run may use, whatever its model asks for. Left "
        "out, models that do not say get a share of the cores.",
    )


class TritonSettings(Table):
    always_raw: StrictBool = Field(
        default=False,
        description="Answer `ModelInfer` with raw contents even if the request's were typed, as "
        "Triton does.",
    )
    metrics: StrictBool = Field(
        default=False, description="Also export Triton's `nv_inference_*` metrics at `/metrics`."
    )


class TlsSettings(Table):
    cert: LocalPath | None = Field(
        default=None,
        description="The server's certificate, and then any intermediate ones, as PEM. With it, "
        "both ports speak TLS alone.",
    )
    key: LocalPath | None = Field(
        default=None, description="The certificate's private key, as PEM with no passphrase."
    )
    client_ca: LocalPath | None = Field(
        default=None,
        description="Clients need a certificate that one of these authorities has signed.",
    )


class AuthSettings(Table):
    tokens_file: LocalPath | None = Field(
        default=None,
        description="Bearer tokens, one a line. Every request but a health probe needs one.",
    )
    management_tokens_file: LocalPath | None = Field(
        default=None, description="The tokens that may also load, unload and reload models."
    )


class ConfiguredModel(ModelSettings):
    path: PathOrUrl | None = Field(
        default=None,
        description="Serve this file, folder or URL under the name, as `NAME=PATH` does. A "
        "relative path starts at the config file's folder.",
    )


def _has_its_unit(size: int) -> int:
    if size < MIB:
        raise ValueError(f'{size} bytes would hold nothing; give a size such as "8 GiB"')
    return size


class ServerSettings(Table):
    """The keys of the `--config` file."""

    host: Text = Field(default="127.0.0.1", description="The address to listen on.")
    port: Port = Field(default=8500, description="The gRPC port; 0 lets the system pick.")
    http_port: Port = Field(default=8501, description="The HTTP port; 0 lets the system pick.")
    transport: Literal["auto", "compiled", "python"] = Field(
        default="auto",
        description="What serves the ports. `auto` is `compiled` where that was built, and else "
        "`python`, which is many times slower for small requests.",
    )
    max_request_bytes: Annotated[Bytes, Field(lt=2**31)] = Field(
        default=128 * MIB,
        description="The largest request, as sent, inflated or decoded; under 2 GiB.",
    )
    max_bytes_in_flight: Annotated[Bytes, Field(lt=2**63)] = Field(
        default=512 * MIB,
        description="The bound on each of: gRPC messages that are arriving, replies that callers "
        "have not read, and the work of all streams. It is never less than `max_request_bytes`.",
    )
    max_http_bytes_in_flight: Bytes = Field(
        default=512 * MIB,
        description="Past this sum of HTTP bodies being read or served, more are refused as "
        "UNAVAILABLE. It is never less than `max_request_bytes`.",
    )
    max_connections: Annotated[Count, Field(lt=2**31)] = Field(
        default=8192, description="Past this many connections to a port, more are turned away."
    )
    max_open_streams: Count = Field(
        default=1024, description="Past this many gRPC streams, more are refused as UNAVAILABLE."
    )
    read_timeout_s: Annotated[Duration, Field(ge=0.01, le=10**6)] = Field(
        default=60.0, description="How long a request's message or body may take to arrive."
    )
    idle_timeout_s: Annotated[Duration, Field(ge=0.01, le=10**6)] = Field(
        default=630.0,
        description="A connection with no request for this long is closed. Keep it above that of "
        "any proxy in front.",
    )
    poll_interval_s: Duration = Field(
        default=1.0, description="How often to look for changed models and settings; 0 is never."
    )
    remote_poll_interval_s: Duration = Field(
        default=60.0,
        description="How often to look for changes at URLs; 0 is never, as it is when "
        "`poll_interval_s` is 0.",
    )
    load_timeout_s: Annotated[Duration, Field(gt=0)] = Field(
        default=1800.0, description="A version that takes longer than this to load has failed."
    )
    memory_budget: Annotated[Bytes, AfterValidator(_has_its_unit)] | None = Field(
        default=None,
        description="The most resident memory for the server and its workers, on Linux. To stay "
        "within it, the [models that may be unloaded](../guides/many-models.md) are, least "
        "recently used first.",
    )
    max_connection_age_s: Annotated[Duration, Field(le=10**6)] = Field(
        default=0.0,
        description="Ask a gRPC client to connect anew after about this long, so that new replicas "
        "get traffic; 0 is never.",
    )
    strict_start: StrictBool = Field(
        default=False,
        description="Stay unready after start-up until every model has a version that is served.",
    )
    drain_delay_s: Duration = Field(
        default=0.0,
        description="After SIGTERM, how long the server goes on serving while it reports unready.",
    )
    shutdown_grace_s: Duration = Field(
        default=30.0, description="How long requests in flight get to finish when the server stops."
    )
    cache_dir: LocalPath | None = Field(
        default=None,
        description="Where remote models and ONNX exports are kept. Left out, it is `carpool` "
        "in `$XDG_CACHE_HOME` or `~/.cache`.",
    )
    model_management: StrictBool = Field(
        default=False, description="Whether clients may load, unload and reload models."
    )
    log_format: Annotated[Literal["plain", "json"], _ANY_CASE] = Field(
        default="plain", description="How [the log](metrics.md#logs) is written."
    )
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _ANY_CASE] = Field(
        default="info", description="The least that is logged. `debug` adds every failed request."
    )
    access_log: StrictBool = Field(
        default=False,
        description="Log [a line for each request](../guides/tracing.md#the-access-log), whatever "
        "`log_level` is.",
    )
    pools: dict[Name, PoolSettings] = Field(
        default={}, description="A pool of threads that run models. `default` always exists."
    )
    tls: TlsSettings = Field(
        default=TlsSettings(), description="[TLS and mutual TLS](../guides/security.md#tls)."
    )
    auth: AuthSettings = Field(
        default=AuthSettings(), description="[Bearer tokens](../guides/security.md#tokens)."
    )
    triton: TritonSettings = Field(
        default=TritonSettings(), description="For [clients and dashboards of Triton](triton.md)."
    )
    models: dict[Name, ConfiguredModel] = Field(
        default={},
        description="One model's settings. It takes every key of `carpool.toml`, as in "
        "`[models.NAME.batching]`, and overrides that file.",
    )
