"""Has the crate send a step's requests, at many times the rate that Python can."""

import math
import socket
from collections import Counter
from types import SimpleNamespace

import grpc

from carpool_client.requests import Header, RequestEncoder
from carpool_protos.v1 import inference_pb2 as pb
from carpool_server.cli.bench import generator
from carpool_server.cli.bench.generator import Workload
from carpool_server.cli.bench.tally import Step, Tally
from carpool_server.cli.common.connecting import Connection
from carpool_server.transports.choice import has_compiled_transport

_CODES = {status.value[0]: status.name for status in grpc.StatusCode}
_CONNECT_SECONDS = 1.0


def reachable_addresses(connection: Connection) -> list[str]:
    """Those that the crate would share the load among. With none, Python has to make it."""
    if connection.tls or not has_compiled_transport():
        return []
    return [found for each in connection.address.split(",") for found in _listening(each.strip())]


def generate(addresses: list[str], workload: Workload, step: Step, seed: int) -> Tally:
    from carpool_server.transports.compiled import _front

    warm_up, measured = generator.parts_of(step)
    latencies, runs, errors, first, unsent, seconds, busy = _front.make_load(
        _calls(addresses, workload), _planned(warm_up, seed), _planned(measured, seed)
    )
    by_name = Counter[str]()
    for code, count in errors.items():
        by_name[_CODES.get(code, "UNKNOWN")] += count
    first_error = f"{_CODES.get(first[0], 'UNKNOWN')}: {first[1]}" if first else ""
    seconds = max(seconds, generator.span(measured))
    return Tally(latencies, runs, by_name, first_error, unsent, seconds, busy)


def _listening(address: str) -> list[str]:
    if address.startswith("unix:"):
        return [address]
    host, _, port = address.rpartition(":")
    try:
        records = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except OSError:  # A proxy may know the name, and gRPC's client knows the proxy.
        return []
    found = []
    for family, *_, place in records:
        with socket.socket(family) as line:
            line.settimeout(_CONNECT_SECONDS)
            if line.connect_ex(place) == 0:
                found.append(f"[{place[0]}]:{port}" if len(place) > 2 else f"{place[0]}:{port}")
    return found


def _calls(addresses: list[str], workload: Workload) -> object:
    target, connection = workload.target, workload.target.connection
    encoder = RequestEncoder(Header(target.model, **target.choices), target.info)
    headers = {
        "content-type": "application/grpc",
        "te": "trailers",
        "grpc-timeout": f"{min(math.ceil(workload.timeout * 1e3), 10**8 - 1)}m",
    }
    if connection.token:
        headers["authorization"] = f"Bearer {connection.token}"
    first = connection.address.split(",")[0].strip()
    authority = "localhost" if first.startswith("unix:") else first
    return SimpleNamespace(
        addresses=addresses,
        uri=f"http://{authority}/{pb.DESCRIPTOR.services_by_name['Inference'].full_name}/Run",
        headers=list(headers.items()),
        messages=[encoder.encode(feeds) for feeds in workload.requests],
        timeout=workload.timeout,
        batch_size_at=[
            pb.RunResponse.METADATA_FIELD_NUMBER,
            pb.RunMetadata.BATCH_SIZE_FIELD_NUMBER,
        ],
        most_in_flight=workload.most_in_flight,
    )


def _planned(step: Step, seed: int) -> tuple[int, int, list[float], float]:
    if step.rate:
        arrivals = list(generator.arrival_times(step, step.rate, seed))
        return 0, step.max_requests, arrivals, step.seconds + generator.GRACE_SECONDS
    return step.concurrency or 0, step.max_requests, [], step.seconds
