"""Which requests are traced, by the rules of OpenTelemetry's standard samplers.

The SDK's samplers take about as long to say no as a small request takes to serve. This one decides
for a whole bundle at once.
"""

import math
import random
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from carpool_server.serving.following import Ended

TRACE_PARENT_FORM = re.compile(
    r"[ \t]*(?!ff|00-.{52}-)[0-9a-f]{2}-(?!0{32})(?P<trace>[0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-"
    r"(?P<flags>[0-9a-f]{2})(?:-.*)?[ \t]*"
)
_RATIOS = {"always_on": "1", "always_off": "0", "traceidratio": None}


class Sampled(NamedTuple):
    ended: Ended
    request_id: str
    parent: str
    state: str


class Sampler:
    """Threads share it without a lock. At worst a race moves the choice to another request."""

    def __init__(self, ratio: float, follows_parent: bool) -> None:
        self._ratio = ratio
        self._follows_parent = follows_parent
        self._to_skip = self._gap()

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> Self:
        name = environment.get("OTEL_TRACES_SAMPLER", "").strip().lower() or "parentbased_always_on"
        if (root := name.removeprefix("parentbased_")) not in _RATIOS:
            raise ValueError(
                f"OTEL_TRACES_SAMPLER is {name!r}, expected one of {', '.join(_RATIOS)}, "
                "with or without 'parentbased_' before it"
            )
        text = _RATIOS[root] or environment.get("OTEL_TRACES_SAMPLER_ARG", "").strip() or "1"
        try:
            ratio = float(text)
        except ValueError:
            ratio = math.nan
        if not 0 <= ratio <= 1:
            raise ValueError(f"OTEL_TRACES_SAMPLER_ARG is {text!r}, expected a number from 0 to 1")
        return cls(ratio, root != name)

    def choose(self, parents: Sequence[str]) -> list[int]:
        """From each request's `traceparent`, to the places of those that are traced."""
        if not any(parents):
            return self._of_roots(len(parents))
        chosen = []
        for place, text in enumerate(parents):
            if not (parent := TRACE_PARENT_FORM.fullmatch(text)):
                is_traced = bool(self._of_roots(1))
            elif self._follows_parent:
                is_traced = bool(int(parent["flags"], 16) & 1)
            else:
                is_traced = int(parent["trace"][16:], 16) < self._ratio * 2**64
            if is_traced:
                chosen.append(place)
        return chosen

    def _of_roots(self, count: int) -> list[int]:
        chosen, place = [], self._to_skip
        while place < count:
            chosen.append(int(place))
            place += 1 + self._gap()
        self._to_skip = place - count
        return chosen

    def _gap(self) -> float:
        """How many requests would fail a draw each, before one passes."""
        if self._ratio in (0, 1):
            return 0 if self._ratio else math.inf
        return math.log(1 - random.random()) // math.log1p(-self._ratio)
