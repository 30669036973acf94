"""The comparison as Markdown."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from benchmarks.harness.report import Row, judged, number, show, table, targets_table
from benchmarks.harness.rounds import ratio, spread
from benchmarks.peers.cases import BARE, CARPOOL, CASES, TRITON, Outcome
from benchmarks.peers.servers import PEERS


class Target(NamedTuple):
    case: str
    against: str
    least_ratio: float


TARGETS = (
    Target("tiny", TRITON, 7),
    Target("tiny", PEERS["mosec"].title, 2.5),
    Target("mlp", TRITON, 2.5),
    Target("mlp", BARE, 0.65),
    Target("mlp-8", TRITON, 2),
    Target("mlp-1", TRITON, 1.5),
    Target("image", TRITON, 1.5),
    Target("tiny-rest", TRITON, 1.5),
    Target("mlp-rest", TRITON, 1.5),
    Target("minilm", BARE, 0.95),
    Target("map", TRITON, 2),
    Target("map", BARE, 0.5),
)
IMAGE_MOST_MB = 350


def markdown(outcomes: Mapping[str, Outcome], about: str) -> str:
    settings = (
        f"- {CASES[case].title}: {'; '.join(outcome.settings.values())}"
        for case, outcome in outcomes.items()
    )
    sections = [
        "Requests a second: the median and range of the rounds, and Carpool's rate as a multiple.",
        _rates_table(outcomes),
        *_peers_ahead(outcomes),
        targets_table(_targets(outcomes)),
        about,
        "The fastest settings, Carpool's first:",
        "\n".join(settings),
    ]
    return "\n\n".join(sections) + "\n"


def _rates_table(outcomes: Mapping[str, Outcome]) -> str:
    everyone = (CARPOOL, *(peer.title for peer in PEERS.values()), BARE)
    titles = [t for t in everyone if any(t in outcome.samples for outcome in outcomes.values())]
    rows = [
        [CASES[case].title, *(_cell(outcome, title) for title in titles)]
        for case, outcome in outcomes.items()
    ]
    return table(["Workload", *titles], rows)


def _cell(outcome: Outcome, title: str) -> str:
    if not (samples := outcome.samples.get(title)):
        return ""
    if title == CARPOOL:
        return show(spread(samples))
    return f"{show(spread(samples))}, {number(ratio(outcome.samples[CARPOOL], samples).median)}x"


def _peers_ahead(outcomes: Mapping[str, Outcome]) -> Iterator[str]:
    for peer in PEERS.values():
        wins = [
            CASES[case].title
            for case, (samples, *_) in outcomes.items()
            if peer.title in samples and ratio(samples[CARPOOL], samples[peer.title]).median < 1
        ]
        if wins:
            yield f"{peer.title} is faster than Carpool on: {'; '.join(wins)}."


def _targets(outcomes: Mapping[str, Outcome]) -> Iterator[Row]:
    for case, against, least_ratio in TARGETS:
        if case not in outcomes or against not in (samples := outcomes[case].samples):
            continue
        ours, theirs, title = samples[CARPOOL], samples[against], CASES[case].title
        yield judged(f"{title}: rate against {against}", ratio(ours, theirs), at_least=least_ratio)
        if (case, against) == ("mlp", TRITON):
            times = " and ".join(f"{number(spread(s, 'p99_ms').median)} ms" for s in (ours, theirs))
            p99 = ratio(ours, theirs, "p99_ms")
            yield judged(f"{title}: p99 against {against}", p99, at_most=1, detail=times)
    if "image" in outcomes:
        measure, peak = f"{CASES['image'].title}: most resident", outcomes["image"].carpool_peak_mb
        yield judged(measure, peak, " MB", at_most=IMAGE_MOST_MB)
