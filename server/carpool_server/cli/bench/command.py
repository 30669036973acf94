"""`carpool bench`."""

from typing import Annotated

import typer

from carpool_server.cli.common import options
from carpool_server.cli.common.errors import UserError, user_mistakes
from carpool_server.cli.common.options import flag, numbers, within
from carpool_server.cli.common.terminal import say, say_json

_USUAL_CONCURRENCY = "1,4,16,64,256"
_MOST_LOAD = 1_000_000


def bench(
    model: options.Model,
    server: options.ServerAddress = options.DEFAULT_SERVER,
    seconds: Annotated[float, flag("--seconds", "S", "How long to send for, over all steps.")] = 10,
    concurrency: Annotated[
        str | None,
        flag(
            "--concurrency",
            "N,...",
            "A step for each number of callers, who wait for an answer before they send again.",
            show_default=_USUAL_CONCURRENCY,
        ),
    ] = None,
    rate: Annotated[
        str | None,
        flag("--rate", "N,...", "Or a step for each rate of requests a second, answered or not."),
    ] = None,
    file: options.SampleFile = None,
    whole_requests: options.WholeRequests = False,
    length: Annotated[
        int | None, flag("--length", "N", "The size of the free dimensions of made-up inputs.")
    ] = None,
    model_version: options.ModelVersion = None,
    signature: options.Signature = None,
    fetches: options.Fetches = None,
    timeout: Annotated[float, flag("--timeout", "S", "Each request's deadline, in seconds.")] = 10,
    max_requests: Annotated[
        int, flag("--max-requests", "N", "The most requests that one step measures.")
    ] = _MOST_LOAD,
    processes: Annotated[int, flag("--processes", "N", "How many generate the load.")] = 1,
    tls: options.UseTls = False,
    server_ca: options.ServerCa = None,
    server_name: options.ServerName = None,
    client_cert: options.ClientCert = None,
    client_key: options.ClientKey = None,
    token_file: options.TokenFile = None,
    as_json: options.Json = False,
) -> None:
    """Load-test a served model, and show its throughput and latency.

    \b
    Examples:
      carpool bench digits
      carpool bench digits --input images.npy --concurrency 8,64 --processes 4
      carpool bench minilm --length 32 --rate 50,100,200 --seconds 30 --json
    """
    from carpool_server.cli.bench import report
    from carpool_server.cli.bench.sweep import prepare, sweep
    from carpool_server.cli.bench.tally import Step, Tally
    from carpool_server.cli.common.connecting import Connection, find_target

    with user_mistakes():
        within("--seconds", seconds, 0.01, options.MAX_SECONDS)
        within("--timeout", timeout, 0.001, options.MAX_SECONDS)
        within("--max-requests", max_requests, 1, 10 * _MOST_LOAD)
        within("--processes", processes, 1, 256)
        if length is not None:
            within("--length", length, 1, options.MAX_LENGTH)
        loads = _loads(concurrency, rate)
        steps = [Step(*load, seconds / len(loads), max_requests) for load in loads]
        retries = 0  # They would hide errors.
        connection = Connection.of_flags(
            server, retries, tls, server_ca, server_name, client_cert, client_key, token_file
        )
        target = find_target(connection, model, model_version, signature, fetches, file)
        workload = prepare(target, file, whole_requests, length, timeout)
        results: list[tuple[Step, Tally]] = []
        for step, tally in sweep(workload, steps, processes):
            if not as_json:
                header = [] if results else report.header(workload, step, file)
                say(*header, report.row(step, tally))
            results.append((step, tally))
    if as_json:
        say_json(report.as_json(workload, results, len(steps)))
    elif remarks := report.remarks(results, len(steps)):
        say("", *remarks)
    raise typer.Exit(0 if all(tally.latencies for _, tally in results) else 1)


def _loads(concurrency: str | None, rate: str | None) -> list[tuple[int | None, float | None]]:
    if concurrency and rate:
        raise UserError("give either --concurrency or --rate")
    if rate:
        return [(None, each) for each in numbers("--rate", rate, float, _MOST_LOAD)]
    callers = numbers("--concurrency", concurrency or _USUAL_CONCURRENCY, int, _MOST_LOAD)
    return [(each, None) for each in callers]
