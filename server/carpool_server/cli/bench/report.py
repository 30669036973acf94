"""The results of `carpool bench`, as text and as JSON."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from carpool_server.cli.bench.generator import Workload
from carpool_server.cli.bench.tally import Step, Tally
from carpool_server.cli.common.terminal import figure

_PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
_WIDTH = 11
# Below this share of the rate asked for, a queue was growing for as long as the step ran.
_KEPT_UP = 0.9

Results = Sequence[tuple[Step, Tally]]


def header(workload: Workload, first: Step, file: Path | None) -> list[str]:
    target, inputs = workload.target, f"rows of {file}" if file else "made-up inputs"
    shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in workload.requests[0].items())
    load = "callers" if first.concurrency else "asked/s"
    latencies = [f"{name} ms" for name in _PERCENTILES]
    return [
        f"{target.model} at {target.connection.address}, mode {target.mode}",
        f"Sending {inputs}: {shapes}",
        "",
        _aligned([load, "answered/s", *latencies, "mean batch", "errors"]),
    ]


def row(step: Step, tally: Tally) -> str:
    measures = [*map(tally.percentile_ms, _PERCENTILES.values()), tally.mean_batch]
    cells = ["-" if value is None else figure(value) for value in (tally.throughput, *measures)]
    line = _aligned([_load(step), *cells, f"{tally.errors.total():,}"])
    return line + (" *" if tally.generator_is_the_limit else "")


def remarks(results: Results, planned: int) -> list[str]:
    lines = []
    if any(tally.generator_is_the_limit for _, tally in results):
        lines.append(
            "* The load generator was the limit, so the server may do better than this. "
            "Raise --processes, or run it on cores of its own."
        )
    for step, tally in results:
        at = f"At {_load(step)}{' callers' if step.concurrency else '/s'}"
        if tally.errors:
            counts = ", ".join(f"{count:,} {code}" for code, count in tally.errors.most_common())
            lines.append(f"{at}, errors: {counts}. The first was {tally.first_error:.300}")
        if tally.unsent or _fell_behind(step, tally):
            who = "load generator" if tally.generator_is_the_limit else "server"
            unsent = f"; {tally.unsent:,} requests were never sent" if tally.unsent else ""
            lines.append(f"{at}, the {who} did not keep up{unsent}.")
    if len(results) < planned:
        lines.append("The sweep ended early, as the server was too slow or gave no answers.")
    return lines


def as_json(workload: Workload, results: Results, planned: int) -> dict[str, Any]:
    return {
        "model": workload.target.model,
        "signature": workload.target.signature,
        "mode": workload.target.mode,
        "steps": [_step_json(step, tally) for step, tally in results],
        "ended_early": len(results) < planned,
    }


def _step_json(step: Step, tally: Tally) -> dict[str, Any]:
    return {
        "concurrency": step.concurrency,
        "rate": step.rate,
        "seconds": tally.seconds,
        "answered": len(tally.latencies),
        "requests_per_second": tally.throughput,
        "latency_ms": {name: tally.percentile_ms(value) for name, value in _PERCENTILES.items()},
        "mean_batch": tally.mean_batch,
        "errors": dict(tally.errors),
        "first_error": tally.first_error or None,
        "unsent": tally.unsent,
        "generator_busy": tally.busy,
        "generator_is_the_limit": tally.generator_is_the_limit,
    }


def _fell_behind(step: Step, tally: Tally) -> bool:
    """The last answers always come after the end, by about the usual latency."""
    quickest = min(tally.latencies, default=0.0)
    return bool(step.rate) and (tally.seconds - quickest) * _KEPT_UP > step.seconds


def _load(step: Step) -> str:
    return f"{step.concurrency or step.rate:,.7g}"


def _aligned(cells: Iterable[str]) -> str:
    """Rows are printed as they are measured, so the widths are fixed."""
    return "".join(cell.rjust(_WIDTH) for cell in cells)
