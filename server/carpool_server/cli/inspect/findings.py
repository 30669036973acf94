"""What is found out about each signature, and the answer to "will batching help?"."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from carpool_batching import Code, Tensors
from carpool_batching.core.errors import raised_type
from carpool_server.cli.common.errors import UserError
from carpool_server.cli.common.reading import read_sample
from carpool_server.cli.inspect.rates import Timing
from carpool_server.cli.inspect.trials import Curve, PaddingTable, Trials
from carpool_server.feeds.form import RowForm
from carpool_server.models.loading.samples import samples_by_signature
from carpool_server.serving.served import ServedSignature, ServedVersion

_CLEAR_GAIN = 1.5
_SOME_GAIN = 1.15
# A size counts as the best if it comes this close to the highest rate.
_NEAR_BEST = 0.95
# The server's own work for a request is of this order, and batching does not remove it.
_SHORT_RUN_SECONDS = 200e-6
# How code says that it does not take an input, if it does not raise InvalidInput.
_REJECTIONS = ("ValueError", "KeyError", "IndexError", "AssertionError")


class Answer(NamedTuple):
    word: str
    """`yes`, `a little`, `no`, `depends` or `unknown`."""
    reason: str


@dataclass(frozen=True)
class Findings:
    version: ServedVersion
    name: str
    curves: Sequence[Curve]
    padding: PaddingTable | None
    answer: Answer

    @property
    def signature(self) -> ServedSignature:
        return self.version.signatures[self.name]


def examine(
    versions: Sequence[ServedVersion], file: Path | None, lengths: Sequence[int], seconds: float
) -> list[Findings]:
    """The signatures that can be timed share `seconds`."""
    every = [(version, name) for version in versions for name in version.signatures]
    timed = [(v, name) for v, name in every if not v.signatures[name].spec.why_not_batchable()]
    from_file = _read_for_those_it_fits(file, timed) if file else {}
    found = []
    for version, name in every:
        signature, curves, padding = version.signatures[name], list[Curve](), None
        if (version, name) in timed:
            samples = from_file.get((version, name)) or _own_samples(version, name)
            trials = Trials(version, signature, samples)
            curves = trials.curves(lengths, seconds / len(timed)) if seconds else []
            padding = trials.padding()
        answer = will_batching_help(signature, curves, version.settings.graph is not None)
        found.append(Findings(version, name, curves, padding, answer))
    return found


def never_answering(versions: Sequence[ServedVersion]) -> list[str]:
    """Those whose every run failed, and not in a way that blames the input."""
    return [
        f"{version.name} version {version.number} never answered: {error.message:.300}. If that is "
        "only because the inputs were made up, give real ones with --input or warmup.samples."
        for version in versions
        if (error := version.rehearsal_error)
        and error.code is Code.INTERNAL
        and raised_type(error) not in _REJECTIONS
        and not version.meters.has_answered
    ]


def will_batching_help(
    signature: ServedSignature, curves: Sequence[Curve], is_pipeline: bool
) -> Answer:
    if signature.mode == "map":
        return Answer(
            "no", "Its rows run one by one, and side by side if it has instances to spare."
        )
    obstacle = signature.spec.why_not_batchable()
    if obstacle and (is_pipeline or signature.mode == "batch"):
        return Answer("unknown", f"It was not timed, because {obstacle}.")
    if obstacle:
        return Answer("no", f"It needs independent rows, and {obstacle}.")
    measured = [curve for curve in curves if len(curve.timings) > 1]
    if signature.mode == "off" and signature.verdict and signature.verdict.unsafe:
        forgone = f" If it were: {_gains(measured).lower()}." if measured else ""
        return Answer("no", f"It failed the batch-safety check, so it is not merged.{forgone}")
    if not measured:
        return Answer("unknown", _why_unmeasured(curves))
    words = {_word(_gain(curve)) for curve in measured}
    reason = f"{_gains(measured)}."
    if signature.mode == "off" and signature.verdict:
        reason += " It is not merged until that has been shown to be safe."
    elif signature.mode == "off" and not is_pipeline:
        reason += " Its settings turn batching off."
    elif "yes" in words and measured[0].timings[0].seconds < _SHORT_RUN_SECONDS:
        reason += " Runs are so short that a server gains less; `carpool bench` shows how much."
    if words == {"yes", "a little"}:
        return Answer("yes", reason)
    return Answer(words.pop() if len(words) == 1 else "depends", reason)


def _gains(curves: Sequence[Curve]) -> str:
    def gain(curve: Curve) -> str:
        length = f"at length {curve.length}, " if curve.length else ""
        if _gain(curve) < _SOME_GAIN:
            return f"{length}batches of up to {curve.timings[-1].batch_size} gain nothing"
        size = _best(curve).batch_size
        return f"{length}batches of {size} give {_gain(curve):.1f}x the rate of single rows"

    return "; ".join(map(gain, curves)).capitalize()


def _best(curve: Curve) -> Timing:
    highest = max(timing.rows_per_second for timing in curve.timings)
    return next(each for each in curve.timings if each.rows_per_second >= _NEAR_BEST * highest)


def _gain(curve: Curve) -> float:
    return _best(curve).rows_per_second / curve.timings[0].rows_per_second


def _word(gain: float) -> str:
    return "yes" if gain >= _CLEAR_GAIN else "a little" if gain >= _SOME_GAIN else "no"


def _why_unmeasured(curves: Sequence[Curve]) -> str:
    if not curves:
        return "It was not timed."
    if any(curve.error for curve in curves):
        return "It did not run on the inputs that were tried; give it real ones with --input."
    return "Only single rows were timed; raise --seconds, or a max_batch_size of 1."


def _read_for_those_it_fits(
    file: Path, signatures: Sequence[tuple[ServedVersion, str]]
) -> dict[tuple[ServedVersion, str], list[Tensors]]:
    samples, misfits = {}, []
    for version, name in signatures:
        try:
            samples[version, name] = read_sample(file, RowForm(version.signatures[name].spec))
        except UserError as error:
            misfits.append(error)
    if misfits and not samples:
        raise misfits[0]
    return samples


def _own_samples(version: ServedVersion, name: str) -> list[Tensors] | None:
    specs = {key: signature.spec for key, signature in version.signatures.items()}
    samples = samples_by_signature(version.settings.warmup.samples, specs)[name]
    return [sample.feeds for sample in samples] or None
