"""`carpool run`."""

from pathlib import Path
from typing import Annotated

import typer

from carpool_server.cli.common import options
from carpool_server.cli.common.errors import user_mistakes
from carpool_server.cli.common.options import flag, within
from carpool_server.cli.common.terminal import say, say_json

_MOST_IN_FLIGHT = 1024  # A server reads no further ahead in one stream.


def run(
    model: options.Model,
    source: Annotated[
        Path,
        typer.Argument(metavar="INPUT", help="A .csv, .parquet, .npy, .npz, .json or .jsonl file."),
    ],
    output: Annotated[
        Path, flag("--output", "FILE", "Where the answers go, in any of the same formats.")
    ],
    server: options.ServerAddress = options.DEFAULT_SERVER,
    model_version: options.ModelVersion = None,
    signature: options.Signature = None,
    fetches: options.Fetches = None,
    whole_requests: options.WholeRequests = False,
    ignored: Annotated[
        list[str] | None,
        flag("--ignore", "NAME", "A column to leave out of the output. Repeat it for more."),
    ] = None,
    kept: Annotated[
        list[str] | None,
        flag("--keep", "NAME", "A column to carry to the output that might pass for an input."),
    ] = None,
    num_parallel_calls: Annotated[
        int | None,
        flag("--num-parallel-calls", "N", "The most rows in flight. By default it adapts."),
    ] = None,
    timeout: Annotated[
        float | None, flag("--timeout", "S", "A row fails if it takes more seconds than this.")
    ] = None,
    retries: Annotated[
        int, flag("--retries", "N", "Rounds of retries if unavailable; with 0, none is sent twice.")
    ] = 6,
    tls: options.UseTls = False,
    server_ca: options.ServerCa = None,
    server_name: options.ServerName = None,
    client_cert: options.ClientCert = None,
    client_key: options.ClientKey = None,
    token_file: options.TokenFile = None,
    as_json: options.Json = False,
) -> None:
    """Send a file of rows through a served model.

    The answers are in the order of the rows, and all from one version. Rows that fail are reported
    by number, and make the exit code 1. The output is never left half-written.
    Columns that are not inputs, such as an id, are carried to the output.

    \b
    Examples:
      carpool run churn customers.csv --output scored.csv
      carpool run digits images.npy --output answers.npz
      carpool run digits images.npz --fetch label --output labels.npy
      carpool run embed texts.jsonl --server models.internal:8500 --output vectors.jsonl
    """
    from carpool_server.cli.common.connecting import Connection, find_target
    from carpool_server.cli.run.job import Job

    with user_mistakes():
        if num_parallel_calls is not None:
            within("--num-parallel-calls", num_parallel_calls, 1, _MOST_IN_FLIGHT)
        within("--retries", retries, 0, 100)
        if timeout is not None:
            within("--timeout", timeout, 0.001, options.MAX_SECONDS)
        connection = Connection.of_flags(
            server, retries, tls, server_ca, server_name, client_cert, client_key, token_file
        )
        target = find_target(connection, model, model_version, signature, fetches, source)
        job = Job(
            target.pinned(),
            source,
            output,
            whole_requests,
            ignored or (),
            kept or (),
            num_parallel_calls,
            timeout,
        )
        job.run()
    if as_json:
        say_json(job.as_json())
    else:
        say(str(job))
    raise typer.Exit(1 if job.failures else 0)
