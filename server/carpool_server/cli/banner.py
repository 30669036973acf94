"""What `carpool serve` prints once its models have loaded."""

from carpool_server.server import Server


def banner(server: Server) -> str:
    lines = []
    for version in server.registry.served_versions():
        lines.append(f"{version.name} version {version.number} ({version.backend})")
        for signature in version.signatures.values():
            lines += [f"  in   {name}: {spec}" for name, spec in signature.spec.inputs.items()]
            lines += [f"  out  {name}: {spec}" for name, spec in signature.spec.outputs.items()]
            lines.append(f"  {signature.note}")
    for entry in server.registry.entries.values():
        if not entry.versions:
            reasons = [entry.error, *(status.error for status in entry.statuses.values())]
            lines.append(f"{entry.name} is not served: {next(filter(None, reasons), 'loading')}")
    if not server.registry.served_versions():
        watching = "; watching for changes" if server.settings.poll_interval_s else ""
        lines.append(f"No model is being served{watching}")
    lines.append(f"gRPC on {server.grpc_address}")
    if server.http_address:
        lines.append(f"HTTP on http://{server.http_address}")
    return "\n".join(lines)
