"""Decides whether a signature's requests are merged, mapped or run as they come."""

from collections.abc import Sequence
from typing import NamedTuple

from carpool_batching import Finding, Session, Tensors, Verdict, check_batch_safety
from carpool_server.models.loading.blueprint import Blueprint
from carpool_server.models.served import Mode

_MERGE_ANYWAY = 'set mode = "batch" under [batching]'


class Choice(NamedTuple):
    mode: Mode
    note: str
    """Why, in a sentence or two for people."""
    verdict: Verdict | None = None


def choose_mode(
    blueprint: Blueprint, session: Session, samples: Sequence[Tensors] | None
) -> Choice:
    """Runs the batch-safety check where it applies: on `samples`, or else on made-up inputs."""
    asked = blueprint.settings.batching.mode
    if asked == "off":
        return Choice("off", "Batching is off in the settings.")
    if asked == "map":
        return Choice("map", "Each row is run by itself, as the settings ask.")
    obstacle = blueprint.spec.why_not_batchable()
    if obstacle and (asked == "auto" or blueprint.among_many):
        return Choice("off", f"Requests are not merged, because {obstacle}.")
    verdict = _check(blueprint, session, samples)
    if verdict.unsafe and asked == "auto":
        mend = "Mend [batching.pad] and [batching.trim], or to"
        advice = mend if verdict.finding is Finding.BAD_PADDING else "To"
        note = f"Requests are not merged, because {verdict.reason}."
        return Choice("off", f"{note} {advice} merge them anyway, {_MERGE_ANYWAY}.", verdict)
    return Choice("batch", _merged_note(verdict), verdict)


def _check(blueprint: Blueprint, session: Session, samples: Sequence[Tensors] | None) -> Verdict:
    settings = blueprint.settings
    if not settings.batching.safety_check:
        return Verdict(Finding.UNVERIFIED, "safety_check is off")
    # A GPU multiplies float32 in TF32, which has the digits of float16.
    precision = "float64" if settings.execution.devices == ("cpu",) else "float16"
    adapted = blueprint.adapt(session, "batch")
    return check_batch_safety(adapted, blueprint.options, samples=samples, precision=precision)


def _merged_note(verdict: Verdict) -> str:
    if verdict.unsafe:
        return f"Requests are merged, as the settings ask, although {verdict.reason}."
    if verdict.finding is Finding.UNVERIFIED:
        return f"Requests are merged, but that is unverified: {verdict.reason}."
    return f"Requests are merged: {verdict.reason}."
