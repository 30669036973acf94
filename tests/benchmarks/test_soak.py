"""The soak test's checks can fail."""

import numpy as np
import pytest

from benchmarks.harness import BenchmarkError
from benchmarks.harness.soaking import Repository
from benchmarks.soak import ROUNDS, Usage, growth

STEADY = Usage(megabytes=200, threads=30, descriptors=20, processes=2)


@pytest.mark.parametrize("leaking", Usage._fields)
def test_steady_growth_is_named(leaking):
    history = [STEADY._replace(**{leaking: 100 + 2 * n}) for n in range(ROUNDS)]
    assert [problem.split()[0] for problem in growth(history)] == [leaking]


def test_warming_up_and_a_passing_peak_are_no_growth():
    cold, peak = Usage(100, 10, 10, 2), Usage(300, 60, 40, 3)
    assert growth([cold] * 3 + [STEADY] * (ROUNDS - 4) + [peak]) == []


def test_an_answer_must_be_the_callers_own_from_a_version_then_served(tmp_path):
    repository, x = Repository(tmp_path), np.float32([[1, 2, 3, 4], [5, 6, 7, 8]])
    repository.newest["onnx"], oldest = 3, {"onnx": 2, "child": 1}
    repository.check("onnx", x, x * 3 + 2, oldest)
    repository.check("pipeline", x, (x * 2 + 2) * 4 + 2, oldest)
    for wrong in (x * 2 + 2, x * 5 + 2, x[::-1] * 3 + 2, x[:1] * 3 + 2, x * [[3], [4]] + 2):
        with pytest.raises(BenchmarkError, match="onnx answered"):
            repository.check("onnx", x, wrong, oldest)
