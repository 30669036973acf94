"""What `carpool serve` prints once its models have loaded.

Scripts wait for the addresses, so those two lines come last and keep their form.
"""

from collections.abc import Sequence

from carpool_server.cli.common.summary import faults, heading, served_versions, signature_lines
from carpool_server.cli.common.terminal import counted, indented, plain, table
from carpool_server.common.names import listed
from carpool_server.observability.example_call import example_call
from carpool_server.server import Server
from carpool_server.serving.served import ServedVersion
from carpool_server.transports.choice import transport_name

MOST_IN_FULL = 12
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}


def banner(server: Server) -> str:
    versions = served_versions(server.registry)
    paragraphs = _in_full(versions) if len(versions) <= MOST_IN_FULL else [_in_brief(versions)]
    paragraphs.append([str(fault) for fault in faults(server.registry)])
    unopened = sorted(name for name, entry in server.registry.entries.items() if entry.unopened)
    if unopened:
        paragraphs.append(
            [f"{counted(len(unopened), 'model')} to load on demand: {listed(unopened)}"]
        )
    elif not versions:
        watching = "; watching for changes" if server.settings.poll_interval_s else ""
        paragraphs.append([f"No model is being served{watching}"])
    addresses = [f"gRPC on {server.grpc_address}"]
    if server.http_address:
        host, _, port = server.http_address.rpartition(":")
        url = f"{server.http_scheme}://{_LOOPBACK_FOR.get(host, host)}:{port}"
        if not (server.settings.tls.cert or server.settings.auth.tokens_file):
            paragraphs.append(example_call(versions, url))
        addresses = [
            f"Status page at {url}/",
            *addresses,
            f"HTTP on {server.http_scheme}://{server.http_address}",
        ]
    addresses.insert(0, f"The transport is {transport_name(server.settings)}")
    return "\n\n".join("\n".join(map(plain, lines)) for lines in [*paragraphs, addresses] if lines)


def _in_full(versions: Sequence[ServedVersion]) -> list[list[str]]:
    return [
        [heading(version, name), *indented(signature_lines(signature))]
        for version in versions
        for name, signature in version.signatures.items()
    ]


def _in_brief(versions: Sequence[ServedVersion]) -> list[str]:
    """A line each. Of the notes, only those of a failed safety check are too important to drop."""
    rows = [("model", "version", "backend", "mode", "")]
    for version in versions:
        signatures = version.signatures.values()
        modes = ", ".join(sorted({signature.mode for signature in signatures}))
        unsafe = next((s.note for s in signatures if s.verdict and s.verdict.unsafe), "")
        rows.append((version.name, str(version.number), version.backend, modes, unsafe))
    models = counted(len({version.name for version in versions}), "model")
    return [f"Serving {models}; `carpool inspect` shows their signatures", *indented(table(rows))]
