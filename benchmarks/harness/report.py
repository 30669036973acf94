"""Figures against their targets, as Markdown."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from benchmarks.harness.rounds import Results, Spread, ratio, spread


class Row(NamedTuple):
    measure: str
    result: str
    target: str = ""
    detail: str = ""


def judged(
    measure: str,
    value: Spread | float,
    unit: str = "x",
    *,
    at_least: float | None = None,
    at_most: float | None = None,
    detail: str = "",
) -> Row:
    """A spread is judged by its median."""
    figure = value.median if isinstance(value, Spread) else value
    target = ""
    if at_least is not None:
        target = f"at least {at_least:g}{unit}: {_verdict(figure >= at_least)}"
    elif at_most is not None:
        target = f"at most {at_most:g}{unit}: {_verdict(figure <= at_most)}"
    return Row(measure, show(value, unit), target, detail)


def compared(
    measure: str, results: Results, ours: str, theirs: str, at_least: float | None = None
) -> Row:
    rates = (f"{name}: {number(spread(results[name]).median)}/s" for name in (ours, theirs))
    value = ratio(results[ours], results[theirs])
    return judged(measure, value, at_least=at_least, detail="; ".join(rates))


def show(value: Spread | float, unit: str = "") -> str:
    if isinstance(value, Spread):
        return f"{number(value.median)}{unit} ({number(value.low)} to {number(value.high)})"
    return f"{number(value)}{unit}"


def number(value: float) -> str:
    if 0 < abs(value) < 0.01:
        return f"{value:.2g}"
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def targets_table(rows: Iterable[Row]) -> str:
    return table(("Measure", "Median (range)", "Target", "Detail"), rows)


def _verdict(met: bool) -> str:
    return "met" if met else "**missed**"
