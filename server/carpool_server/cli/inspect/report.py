"""The findings of `carpool inspect`, as text and as JSON."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from carpool_batching import Finding, TensorSpec, Verdict
from carpool_server.cli.common.summary import heading, signature_lines
from carpool_server.cli.common.terminal import counted, figure, indented, table
from carpool_server.cli.inspect.dry_run import DryRun
from carpool_server.cli.inspect.findings import Findings
from carpool_server.cli.inspect.trials import Curve, PaddingTable
from carpool_server.settings.errors import key_text

_SAFETY = {
    Finding.SAFE: "passed",
    Finding.RANDOM: "passed, as far as random answers allow",
    Finding.UNVERIFIED: "unverified",
}


def as_text(loaded: DryRun, findings: Sequence[Findings]) -> list[str]:
    lines = [line for each in findings for line in _signature(each)]
    lines += [f"warning: {warning}" for warning in loaded.warnings]
    lines += [*loaded.errors, *map(str, loaded.faults)]
    served = {version.name for version in loaded.versions}
    refused = {fault.model for fault in loaded.faults} - served
    if len(served | refused) > 1:
        lines.append(
            f"{counted(len(served), 'model')} would be served, and {len(refused)} refused."
        )
    return lines if lines[-1] else lines[:-1]


def as_json(loaded: DryRun, findings: Sequence[Findings]) -> dict[str, Any]:
    return {
        "signatures": [_signature_json(each) for each in findings],
        "refused": [
            *({"model": f.model, "version": f.version, "error": f.reason} for f in loaded.faults),
            *({"model": None, "version": None, "error": error} for error in loaded.errors),
        ],
        "warnings": loaded.warnings,
    }


def _signature(found: Findings) -> list[str]:
    verdict, answer = found.signature.verdict, found.answer
    safety = [f"Batch-safety check: {_SAFETY.get(verdict.finding, 'failed')}"] if verdict else []
    paragraphs = [
        [*signature_lines(found.signature), *safety],
        _rates(found.curves),
        [f"Will batching help? {answer.word.capitalize()}. {answer.reason}"],
        _padding(found.version.name, found.padding) if found.padding else [],
    ]
    body = [line for paragraph in paragraphs if paragraph for line in (*paragraph, "")]
    return [heading(found.version, found.name), *indented(body)]


def _rates(curves: Sequence[Curve]) -> list[str]:
    """Two columns for each curve."""
    timed = [curve for curve in curves if curve.timings]
    sizes = sorted({timing.batch_size for curve in timed for timing in curve.timings})
    columns = [["batch size", *map(str, sizes)]]
    for curve in timed:
        rates = {each.batch_size: figure(each.rows_per_second) for each in curve.timings}
        times = {each.batch_size: figure(each.seconds * 1000) for each in curve.timings}
        title = f"length {curve.length}: rows/s" if curve.length else "rows/s"
        columns.append([f"  {title}", *(rates.get(size, "") for size in sizes)])
        columns.append(["ms a run", *(times.get(size, "") for size in sizes)])
    errors = [
        f"Timing stopped{f' at length {curve.length}' if curve.length else ''}: {curve.error:.300}"
        for curve in curves
        if curve.error
    ]
    return [*(table(list(zip(*columns, strict=True)), right=True) if timed else []), *errors]


def _padding(model: str, padding: PaddingTable) -> list[str]:
    reason = padding.verdict.reason
    if not _is_suggested(padding):
        return [
            f"Only requests of equal lengths share a batch. Padding is not suggested: {reason}."
        ]
    return [
        f"Padding would let requests of different lengths share a batch: {reason}.",
        f"Add this to its carpool.toml, or to a --config file as [{key_text(['models', model])}"
        ".batching.pad] and so on:",
        *_toml("pad", padding.batching.pad),
        *_toml("trim", padding.batching.trim),
    ]


def _is_suggested(padding: PaddingTable) -> bool:
    return padding.verdict.finding is Finding.SAFE


def _toml(name: str, values: Mapping[str, object]) -> list[str]:
    keys = [f"{key_text([k])} = {json.dumps(v, ensure_ascii=False)}" for k, v in values.items()]
    return indented(["", f"[batching.{name}]", *keys]) if values else []


def _signature_json(found: Findings) -> dict[str, Any]:
    signature, padding = found.signature, found.padding
    return {
        "model": found.version.name,
        "version": found.version.number,
        "backend": found.version.backend,
        "signature": found.name,
        "inputs": _tensors_json(signature.spec.inputs),
        "outputs": _tensors_json(signature.spec.outputs),
        "mode": signature.mode,
        "note": f"{signature.note} {signature.spec.note}".strip(),
        "safety": signature.verdict and _verdict_json(signature.verdict),
        "rates": [_curve_json(curve) for curve in found.curves],
        "batching_helps": {"answer": found.answer.word, "reason": found.answer.reason},
        "padding": padding
        and {
            "suggested": _is_suggested(padding),
            "pad": padding.batching.pad,
            "trim": padding.batching.trim,
            "safety": _verdict_json(padding.verdict),
        },
    }


def _tensors_json(tensors: Mapping[str, TensorSpec]) -> dict[str, Any]:
    return {
        name: {"dtype": x.dtype, "shape": x.shape, "optional": x.optional}
        for name, x in tensors.items()
    }


def _verdict_json(verdict: Verdict) -> dict[str, Any]:
    return {"finding": verdict.finding.name.lower(), "reason": verdict.reason}


def _curve_json(curve: Curve) -> dict[str, Any]:
    timings = [{**t._asdict(), "rows_per_second": t.rows_per_second} for t in curve.timings]
    return {"length": curve.length, "timings": timings, "error": curve.error or None}
