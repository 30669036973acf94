"""The metrics that models of Triton's Python backend make for themselves.

Workers that give the same name and labels share a series, which lasts while one of them has it.
They are written out here, since prometheus_client would add `_total` to a counter's name.
"""

import bisect
import itertools
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from prometheus_client.utils import floatToGoString

from carpool_batching import InvalidInput

MAX_SERIES = 10_000
_NAME = re.compile(r"(?!carpool_|nv_inference_)[a-zA-Z_:][a-zA-Z0-9_:]*")
_LABEL = re.compile(r"(?!__|le$)[a-zA-Z_][a-zA-Z0-9_]*")
_number: Callable[[float], str] = floatToGoString
_KINDS_THAT_TAKE = {
    "increment": ("counter", "gauge"),
    "set": ("gauge",),
    "value": ("counter", "gauge"),
    "observe": ("histogram",),
}


@dataclass
class _Series:
    bounds: Sequence[float]
    counts: list[int]
    value: float = 0.0
    """Of a histogram, the sum."""
    holders: set[object] = field(default_factory=set)


@dataclass
class _Family:
    kind: str
    description: str
    series: dict[str, _Series] = field(default_factory=dict)
    """By their labels, as those are written."""
    holders: set[object] = field(default_factory=set)


class ModelMetrics:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # Guards the next, and all that is in it.
        self._families: dict[str, _Family] = {}

    def do(self, holder: object, action: str, name: str, given: Sequence[Any]) -> float:
        """Returns the series' value, or raises `InvalidInput`."""
        with self._lock:
            if action == "declare":
                self._declare(name, *given).holders.add(holder)
                return 0.0
            family, (labels, argument) = self._families[name], given
            key = _written(labels)
            if action == "add":
                if key not in family.series:
                    family.series[key] = _new_series(name, family, argument)
                family.series[key].holders.add(holder)
                return 0.0
            if family.kind not in _KINDS_THAT_TAKE[action]:
                raise InvalidInput(f"metric {name!r} is a {family.kind}, which has no {action}()")
            if family.kind == "counter" and not argument >= 0:
                raise InvalidInput(f"metric {name!r} is a counter, which cannot go down")
            series = family.series[key]
            series.value = float(argument if action == "set" else series.value + argument)
            if action == "observe":
                series.counts[bisect.bisect_left(series.bounds, argument)] += 1
            return series.value

    def release(self, holder: object) -> None:
        with self._lock:
            for family in self._families.values():
                family.holders.discard(holder)
                for each in family.series.values():
                    each.holders.discard(holder)
                family.series = {key: s for key, s in family.series.items() if s.holders}
            self._families = {name: f for name, f in self._families.items() if f.holders}

    def page(self) -> bytes:
        """In Prometheus's text format."""
        with self._lock:
            lines = [line for each in self._families.items() for line in _lines(*each)]
        return "".join(f"{line}\n" for line in lines).encode(errors="replace")

    def _declare(self, name: str, kind: str, description: str) -> _Family:
        if not _NAME.fullmatch(name):
            raise InvalidInput(
                f"{name!r} cannot name a metric; use letters, digits and '_', and do not start "
                "with a digit, 'carpool_' or 'nv_inference_'"
            )
        family = self._families.setdefault(name, _Family(kind, description))
        if family.kind != kind:
            raise InvalidInput(f"metric {name!r} already exists with a different kind")
        return family


def _new_series(name: str, family: _Family, bounds: Sequence[float] | None) -> _Series:
    if len(family.series) >= MAX_SERIES:
        raise InvalidInput(f"metric {name!r} has {MAX_SERIES} sets of labels, which is the most")
    if (bounds is None) == (family.kind == "histogram"):
        raise InvalidInput(f"metric {name!r}: a histogram needs `buckets`, and no other takes them")
    finite = sorted({bound for bound in bounds or () if bound < float("inf")})
    return _Series(finite, [0] * (len(finite) + 1))


def _written(labels: Mapping[str, str]) -> str:
    if wrong := [name for name in labels if not _LABEL.fullmatch(name)]:
        raise InvalidInput(f"{wrong[0]!r} cannot name a label of a metric")
    quoted = {name: _escaped(value).replace('"', r"\"") for name, value in labels.items()}
    return ",".join(f'{name}="{quoted[name]}"' for name in sorted(quoted))


def _escaped(text: str) -> str:
    return text.replace("\\", r"\\").replace("\n", r"\n")


def _lines(name: str, family: _Family) -> Iterator[str]:
    yield f"# HELP {name} {_escaped(family.description)}"
    yield f"# TYPE {name} {family.kind}"
    for labels, series in family.series.items():
        braced, value = labels and f"{{{labels}}}", _number(series.value)
        if family.kind != "histogram":
            yield f"{name}{braced} {value}"
            continue
        bounds = [*map(_number, series.bounds), "+Inf"]
        for bound, count in zip(bounds, itertools.accumulate(series.counts), strict=True):
            yield f'{name}_bucket{{{labels}{labels and ","}le="{bound}"}} {count}'
        yield f"{name}_sum{braced} {value}"
        yield f"{name}_count{braced} {sum(series.counts)}"
