"""The metrics of `triton_python_backend_utils`. The server keeps their values."""

from collections.abc import Mapping, Sequence

from carpool_batching import SessionError
from carpool_server.backends.python.triton.link import Link
from carpool_server.backends.python.triton.values import TritonModelException

_KINDS = ("counter", "gauge", "histogram")


class MetricFamily:
    COUNTER, GAUGE, HISTOGRAM = range(3)

    def __init__(self, name: str, description: str, kind: int) -> None:
        self._name = str(name)
        _do("declare", self._name, _KINDS[kind], str(description))

    def Metric(
        self, labels: Mapping[str, object] | None = None, buckets: Sequence[float] | None = None
    ) -> "Metric":
        text = {str(name): str(value) for name, value in (labels or {}).items()}
        _do("add", self._name, text, None if buckets is None else [*map(float, buckets)])
        return Metric(self._name, text)


class Metric:
    def __init__(self, name: str, labels: Mapping[str, str]) -> None:
        self._name, self._labels = name, labels

    def increment(self, value: float) -> None:
        _do("increment", self._name, self._labels, float(value))

    def set(self, value: float) -> None:
        _do("set", self._name, self._labels, float(value))

    def observe(self, value: float) -> None:
        _do("observe", self._name, self._labels, float(value))

    def value(self) -> float:
        return _do("value", self._name, self._labels, 0.0)


def _do(action: str, name: str, *given: object) -> float:
    answer, _ = next(Link.current.call([action, name, given], {}, "metric"))
    if isinstance(answer, SessionError):
        raise TritonModelException(answer.message)
    assert answer is not None
    return float(answer["value"])
