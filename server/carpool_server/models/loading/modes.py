"""Decides whether a signature's requests are merged, mapped or run as they come."""

import json
from collections.abc import Sequence
from dataclasses import replace

from carpool_batching import Finding, Session, SessionSpec, Tensors, Verdict, check_batch_safety
from carpool_batching.safety import Extremes
from carpool_server.models.loading.blueprint import Blueprint, without_rows
from carpool_server.settings.errors import key_text

_MERGE_ANYWAY = 'set mode = "batch" under [batching]'


def choose_mode(
    blueprint: Blueprint,
    session: Session,
    samples: Sequence[Tensors] | None,
    known: Verdict | None = None,
) -> Blueprint:
    """Runs the batch-safety check where it applies: on `samples`, or else on made-up inputs.

    A `known` verdict stands, since the check might pass again what real requests proved unsafe.
    """
    asked, spec = blueprint.settings.batching.mode, blueprint.spec_of_rows
    if spec.streams:
        return blueprint.in_mode("off", "It streams its replies, and requests take turns.")
    if spec.takes_sequence_id:
        return blueprint.in_mode("off", "It keeps the state of sequences, so each step runs alone.")
    if asked == "off":
        return blueprint.in_mode("off", "Batching is off in the settings.")
    if asked == "map":
        return blueprint.in_mode("map", "Each row is run by itself, as the settings ask.")
    obstacle = spec.why_not_batchable()
    if obstacle and (
        asked == "auto" or blueprint.among_many or (spec.stateful and asked != "batch")
    ):
        return blueprint.in_mode(
            "off", f"Requests are not merged, because {obstacle}.{_remedy(spec)}"
        )
    if not blueprint.settings.batching.safety_check:
        return mode_for(blueprint, Verdict(Finding.UNVERIFIED, "safety_check is off"))
    if known and (known.unsafe or not blueprint.paddings()):  # It does not say which padding.
        return mode_for(blueprint, known)
    for padded in blueprint.paddings():
        if (verdict := _checked(padded, session, samples)).finding is Finding.SAFE:
            return mode_for(padded, verdict)
    chosen = mode_for(blueprint, _checked(blueprint, session, samples))
    if blueprint.paddings():
        note = f"{chosen.note} They are not padded, because {verdict.reason}."
        return chosen.in_mode(chosen.mode, note, chosen.verdict)
    return chosen


def _checked(blueprint: Blueprint, session: Session, samples: Sequence[Tensors] | None) -> Verdict:
    # Samples are what an owner gives to keep other values from code that may have effects.
    may_vary = samples is None or blueprint.effect_free
    return check_batch_safety(
        blueprint.adapt(session, "batch"),
        blueprint.options,
        samples=samples,
        precision=blueprint.precision,
        extremes=blueprint.extremes if may_vary else Extremes.NONE,
    )


def _remedy(spec: SessionSpec) -> str:
    if (shared := without_rows(spec)) and not spec.without(shared).why_not_batchable():
        line = f"batching.shared_inputs = {json.dumps(shared)}"
        return f" To merge the requests that agree on it, put {line} in carpool.toml."
    # Exporters record the example's size for an output that has a row for each of the input's.
    fixed = {name: x.shape for name, x in spec.outputs.items() if x.shape and not x.has_rows}
    if not fixed or replace(spec, outputs={}).why_not_batchable():
        return ""
    lines = (
        f"{key_text(['outputs', name, 'shape'])} = {[-1, *(size or -1 for size in shape[1:])]}"
        for name, shape in fixed.items()
    )
    return f" If it has one row for each that comes in, put {' and '.join(lines)} in carpool.toml."


def mode_for(blueprint: Blueprint, verdict: Verdict) -> Blueprint:
    reason = verdict.reason
    if verdict.unsafe and blueprint.settings.batching.mode == "batch":
        note = f"Requests are merged, as the settings ask, although {reason}."
        return blueprint.in_mode("batch", note, verdict)
    if verdict.unsafe:
        mend = "Mend [batching.pad] and [batching.trim], or to"
        advice = mend if verdict.finding is Finding.BAD_PADDING else "To"
        note = f"Requests are not merged, because {reason}. {advice} merge them anyway"
        return blueprint.in_mode("off", f"{note}, {_MERGE_ANYWAY}.", verdict)
    if verdict.finding is not Finding.UNVERIFIED:
        return blueprint.in_mode("batch", f"Requests are merged: {reason}.", verdict)
    if blueprint.is_trusted:
        note = f"Requests are merged, but that is unverified: {reason}."
        return blueprint.in_mode("batch", note, verdict)
    if blueprint.is_checked_in_service(verdict):
        advice = "Merging starts when real requests have passed the check; to start at once, give"
    else:
        advice = "To have them merged, give"
    return blueprint.in_mode(
        "off",
        f"Requests are not merged, because that is unverified: {reason}. {advice} real requests "
        f"that differ as warmup.samples, or {_MERGE_ANYWAY}.",
        verdict,
    )
