"""Throughput against latency on `mlp`, as SVG."""

import math
from collections.abc import Iterator, Mapping
from html import escape
from textwrap import wrap
from typing import NamedTuple

from benchmarks.harness.rounds import Spread, spread
from benchmarks.harness.workloads import mlp
from benchmarks.peers.cases import BARE, CASES, Outcome

WIDTH, HEIGHT = 760, 490
LEFT, RIGHT, TOP, BOTTOM = 64, 640, 64, 380
# Okabe and Ito's, which people with colour blindness can tell apart.
COLOURS = {"Carpool": "#0072b2", "Triton": "#009e73", "MLServer": "#cc79a7", "mosec": "#d55e00"}


class Point(NamedTuple):
    callers: int
    rate: Spread
    p99_ms: float


class Axes:
    """Rates run from 0 in round steps, and latencies over whole powers of ten."""

    def __init__(self, points: list[Point]) -> None:
        most = max(point.rate.high for point in points)
        unit = 10 ** math.floor(math.log10(most))
        step = next(size for size in (unit / 5, unit / 2, unit, 2 * unit) if most / size <= 7)
        self.rates = [step * index for index in range(math.ceil(most / step) + 1)]
        powers = [math.log10(point.p99_ms) for point in points]
        self.powers = range(math.floor(min(powers)), math.floor(max(powers)) + 2)

    def x(self, rate: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * rate / self.rates[-1], 1)

    def y(self, ms: float) -> float:
        share = (math.log10(ms) - self.powers[0]) / (len(self.powers) - 1)
        return round(BOTTOM - (BOTTOM - TOP) * share, 1)


def svg(outcomes: Mapping[str, Outcome], about: str) -> str | None:
    """None if no case of `mlp` was run."""
    if not (curves := _curves(outcomes)):
        return None
    axes = Axes([point for curve in curves.values() for point in curve])
    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" role="img"'
        ' font-family="sans-serif" font-size="12" fill="#333">',
        "<title>Throughput against latency on mlp</title>",
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>',
        _text(LEFT, 26, "Throughput against latency on mlp, one core", 'font-size="16"'),
        _text(LEFT, 45, "Lower right is better. Numbers are callers; bars span the rounds."),
        *_grid(axes),
    ]
    for index, (title, curve) in enumerate(curves.items()):
        shapes += _curve(axes, title, curve, legend_y=TOP + 10 + 20 * index)
    for index, line in enumerate(wrap(about, 125)):
        shapes.append(_text(LEFT, BOTTOM + 66 + 14 * index, line, 'font-size="10"'))
    return "\n".join([*shapes, "</svg>", ""])


def _curves(outcomes: Mapping[str, Outcome]) -> dict[str, list[Point]]:
    curves: dict[str, list[Point]] = {}
    for name, outcome in outcomes.items():
        case = CASES[name]
        for title, samples in outcome.samples.items():
            if case.workload is mlp and case.callers and not case.rest and title != BARE:
                point = Point(case.callers, spread(samples), spread(samples, "p99_ms").median)
                curves.setdefault(title, []).append(point)
    return {title: sorted(curve) for title, curve in curves.items()}


def _grid(axes: Axes) -> Iterator[str]:
    middle = 'text-anchor="middle"'
    for rate in axes.rates:
        yield f'<path d="M{axes.x(rate)} {TOP}V{BOTTOM}" stroke="#e4e4e4"/>'
        yield _text(axes.x(rate), BOTTOM + 18, f"{rate:,g}", middle)
    for ms in (10.0**power for power in axes.powers):
        yield f'<path d="M{LEFT} {axes.y(ms)}H{RIGHT}" stroke="#e4e4e4"/>'
        yield _text(LEFT - 8, axes.y(ms) + 4, f"{ms:,g}", 'text-anchor="end"')
    yield _text((LEFT + RIGHT) / 2, BOTTOM + 40, "Requests a second", middle)
    yield _text(-(TOP + BOTTOM) / 2, 18, "p99 latency, ms", f'{middle} transform="rotate(-90)"')


def _curve(axes: Axes, title: str, curve: list[Point], legend_y: int) -> Iterator[str]:
    stroke, fill = f'stroke="{COLOURS[title]}"', f'fill="{COLOURS[title]}"'
    places = [(axes.x(point.rate.median), axes.y(point.p99_ms)) for point in curve]
    line = " ".join(f"{x},{y}" for x, y in places)
    yield f'<polyline points="{line}" fill="none" {stroke} stroke-width="2"/>'
    for point, (x, y) in zip(curve, places, strict=True):
        yield f'<path d="M{axes.x(point.rate.low)} {y}H{axes.x(point.rate.high)}" {stroke}/>'
        yield f'<circle cx="{x}" cy="{y}" r="3.5" {fill}/>'
        yield _text(x + 6, y + 13, str(point.callers), f'{fill} font-size="10"')
    yield f'<circle cx="{RIGHT + 28}" cy="{legend_y - 4}" r="4" {fill}/>'
    yield _text(RIGHT + 38, legend_y, title)


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {attributes}>{escape(text)}</text>'
