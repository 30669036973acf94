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
    lines.append(f"gRPC on {server.grpc_address}")
    lines.append(f"HTTP on http://{server.http_address}")
    return "\n".join(lines)
