import itertools

import numpy as np
import pytest

from carpool_batching import (
    BatchingOptions,
    Finding,
    FunctionSession,
    InvalidInput,
    SessionSpec,
    TensorSpec,
    check_batch_safety,
    made_up_feeds,
)
from carpool_batching.core.dtypes import NUMPY_DTYPES, dtype_name
from carpool_batching.safety import Extremes
from carpool_batching.safety.made_up import made_up_rows

# The models here meet extreme values.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ROWS = TensorSpec("float32", (None, 8))
TOKENS = TensorSpec("int64", ("batch", "length"))
ANY = TensorSpec("float32", None)


def model(function, x=ROWS, y=ANY, **spec):
    return FunctionSession(lambda x: {"y": function(x)}, SessionSpec({"x": x}, {"y": y}, **spec))


def finding(function, *specs, **arguments):
    return check_batch_safety(model(function, *specs), **arguments).finding


def noise(shape, random=np.random.default_rng(1)):  # noqa: B008
    return random.random(shape, np.float32)


def jitter(x, size):
    """What another order of additions does: an error that depends on the number of rows."""
    return x * (1 + size * (len(x) > 1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(axis=0),
        lambda x: np.round(x / x.max() * 255) * x.max() / 255,
        lambda x: np.cumsum(x, axis=0),
        lambda x: x[::-1],
        lambda x: np.sort(x, axis=0),
        lambda x: np.arange(len(x)),
        lambda x: np.full(len(x), len(x)),
        lambda x: np.array([f"row {i}" for i in range(len(x))], object),
        lambda x: x @ x.T,
        lambda x: (x - x.mean(axis=0)) / x.std(axis=0),
        lambda x: np.hstack([x - x.mean(axis=0), np.full((len(x), 1), -1e9)]),
        lambda x: x.mean(axis=0) + x + noise(x.shape) / 1000,
    ],
    ids=[
        *("batch mean", "quantised", "running sum", "reversed", "sorted", "position", "size"),
        *("text", "shape", "NaN alone", "beside a huge value", "random too"),
    ],
)
def test_catches_a_row_that_depends_on_others(function):
    verdict = check_batch_safety(model(function))
    assert (verdict.finding, verdict.output, verdict.unsafe) == (Finding.LEAKS, "y", True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2,
        lambda x: jitter(x, 2e-6),
        lambda x: jitter(x, 2e-6) * 1e12,
        lambda x: jitter(x, 2e-3).astype(np.float16),
        lambda x: jitter(x, 1e-2).astype(NUMPY_DTYPES["bfloat16"]),
        lambda x: jitter(x, 2e-6).astype(np.float64),
        lambda x: jitter(x, 2e-7) - x,
        lambda x: np.where(x > 0.2, x, [np.nan, np.inf] * 4),
        lambda x: x.argmax(axis=1),
    ],
    ids=["exact", "rounding", "large", "float16", "bfloat16", "widened", "zero", "NaN", "label"],
)
def test_passes_what_differs_only_by_rounding(function):
    assert finding(function) is Finding.SAFE


def test_tolerance_follows_the_coarsest_dtype():
    def coarse(x):
        return jitter(x.astype(np.float32), 2e-3)

    assert finding(coarse) is Finding.LEAKS
    assert finding(coarse, TensorSpec("float16", (None, 8))) is Finding.SAFE
    assert finding(coarse, precision="float16") is Finding.SAFE


def test_a_label_that_rounding_decides_is_no_leak():
    rows = [{"x": np.full((1, 8), value, np.float32)} for value in (1, 2, 3)]

    def label(x):
        return np.stack([x[:, 0], jitter(x[:, 1], 2e-7)], axis=1).argmax(axis=1)

    assert label(rows[0]["x"]) != label(np.ones((2, 8), np.float32))[0]
    assert finding(label, samples=rows) is Finding.SAFE


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * (noise(x.shape) > 0.1),
        lambda x: x + noise(x.shape),
        lambda x: (noise(len(x)) * 1000).astype(int),
        lambda x, calls=itertools.count(1): np.zeros((len(x), next(calls))) + 1,  # noqa: B008
    ],
    ids=["dropout", "noise", "sampled", "shape"],
)
def test_tells_random_from_leaking(function):
    verdict = check_batch_safety(model(function))
    assert (verdict.finding, verdict.unsafe) == (Finding.RANDOM, False)


def test_a_random_output_does_not_hide_one_that_leaks():
    session = FunctionSession(
        lambda x: {"a": noise(x.shape), "b": x - x.mean()},
        SessionSpec({"x": ROWS}, {"a": ROWS, "b": ROWS}),
    )
    assert check_batch_safety(session).output == "b"


@pytest.mark.parametrize(
    ("function", "reason"),
    [(lambda x: x.reshape(1, 8), "fail when"), (lambda x: x[x > 0.5], "one row for each")],
)
def test_a_model_that_cannot_be_merged(function, reason):
    verdict = check_batch_safety(model(function))
    assert verdict.finding is Finding.CANNOT_MERGE
    assert reason in verdict.reason


def refuse(x):
    raise InvalidInput("not a\nJPEG" + "!" * 1000)


@pytest.mark.parametrize(
    ("session", "reason"),
    [
        (model(refuse), "not a JPEG"),
        (model(lambda x: x * np.nan), "no values"),
        (model(lambda x: x, TensorSpec("float32", (None, 2**20, 2**20))), "too large"),
        (FunctionSession(lambda x: {"y": x}), "declares no inputs"),
    ],
)
def test_unverified(session, reason):
    verdict = check_batch_safety(session)
    assert (verdict.finding, verdict.unsafe) == (Finding.UNVERIFIED, False)
    assert reason in verdict.reason
    assert len(verdict.reason) < 300


def test_a_stateful_or_rowless_model_is_never_run():
    calls = []
    samples = [{"x": noise((2, 8))}]
    check_batch_safety(model(calls.append, stateful=True), samples=samples)
    check_batch_safety(model(calls.append, TensorSpec("float32", (1, 8))))
    assert calls == []


def test_a_model_sees_only_the_sizes_that_it_allows():
    sizes = []
    session = model(lambda x: sizes.append(len(x)) or x)
    check_batch_safety(session, BatchingOptions(max_batch_size=2, allowed_batch_sizes=[2]))
    assert set(sizes) == {2}


def quantised_label(x):
    return np.round(x / np.abs(x).max() * 127).argmax(axis=1)


def filled_from_the_batch(x):
    return np.where(np.isnan(x), np.nan_to_num(x).mean(), x)


@pytest.mark.parametrize(
    ("function", "spec"),
    [
        (quantised_label, ROWS),
        (lambda x: x / 255 if x.max() > 5000 else x, ROWS),
        (lambda x: x - min(x.min(), 0), ROWS),
        (filled_from_the_batch, ROWS),
        (lambda x: np.where(np.arange(len(x))[:, None] < 100, x, 0), ROWS),
        (lambda x: np.unique(x, axis=0, return_counts=True)[1].max() * x, ROWS),
        (lambda x: x + (x.max() > 5), TOKENS),
        (lambda x: x[:, :32] * 1 if len(x) == 1 else x[:, :33], TOKENS),
        (
            lambda x: np.array([len(t) * (max(map(len, x)) < 99) for t in x]),
            TensorSpec(str, [None]),
        ),
    ],
    ids=["scale", "range", "sign", "gap", "large batch", "twins", "ids", "length", "long text"],
)
def test_catches_what_similar_rows_hide(function, spec):
    assert finding(function, spec) is Finding.LEAKS


def test_an_extreme_row_may_be_refused_or_be_all_rounding():
    def picky(x):
        if not (x >= 0).all():
            raise InvalidInput("x is negative")
        return np.sin(jitter(x, 2e-7))

    assert finding(picky) is Finding.SAFE


def test_one_answer_for_everything_is_no_evidence():
    verdict = check_batch_safety(model(lambda x: (x[:, 0] == 42)[::-1]))
    assert verdict.finding is Finding.UNVERIFIED
    assert "one answer" in verdict.reason


def test_a_gpu_gets_no_whole_number_that_could_be_out_of_range():
    seen = set()
    session = model(lambda x: seen.update(x.ravel().tolist()) or x, TOKENS)
    assert check_batch_safety(session, extremes=Extremes.FINITE_FLOATS).finding is Finding.SAFE
    assert seen == {0, 1}


def test_says_which_outputs_differ_between_identical_runs():
    session = FunctionSession(
        lambda x, calls=itertools.count(): {"count": [next(calls)], "same": x},  # noqa: B008
        SessionSpec({"x": ROWS}, {"count": ANY, "same": ROWS}),
    )
    assert check_batch_safety(session).unsteady == {"count"}


def test_samples_replace_made_up_inputs():
    seen = set()

    def centred(x):
        seen.update(x.ravel().tolist())
        return x - x.mean()

    sample = {"x": np.repeat(np.float32([[5], [5], [7]]), 8, axis=1)}
    assert finding(centred, samples=[sample]) is Finding.LEAKS
    assert seen == {5, 7}
    assert finding(centred, samples=[{"x": sample["x"][:2]}]) is Finding.UNVERIFIED


def pooling(output=TOKENS):
    return FunctionSession(
        lambda ids, mask: {"mean": ((ids + 1) * mask).sum(1) / mask.sum(1), "next": ids + 1},
        SessionSpec({"ids": TOKENS, "mask": TOKENS}, {"mean": ANY, "next": output}),
    )


def test_checks_the_padding_table():
    right, wrong = (BatchingOptions(pad={"ids": 0, "mask": value}) for value in (0, 1))
    assert "padded" in check_batch_safety(pooling(), right).reason
    assert check_batch_safety(pooling(), right).finding is Finding.SAFE
    verdict = check_batch_safety(pooling(), wrong)
    assert (verdict.finding, verdict.output) == (Finding.BAD_PADDING, "mean")
    verdict = check_batch_safety(pooling(TensorSpec("int64", (None, None))), right)
    assert (verdict.finding, verdict.output) == (Finding.BAD_PADDING, "next")


def test_padding_is_checked_on_samples_only_if_their_lengths_differ():
    wrong = BatchingOptions(pad={"ids": 0, "mask": 1})
    short, long = (
        {"ids": np.arange(2 * n).reshape(2, n), "mask": np.ones((2, n), int)} for n in (3, 5)
    )
    assert check_batch_safety(pooling(), wrong, samples=[short]).finding is Finding.UNVERIFIED
    verdict = check_batch_safety(pooling(), wrong, samples=[short, long])
    assert verdict.finding is Finding.BAD_PADDING


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
@pytest.mark.parametrize("shape", [(None,), (None, 1), (None, None), (None, 3, 5)])
def test_made_up_rows_fit_the_spec_and_differ(dtype, shape):
    tensor = TensorSpec(dtype, shape)
    first, second, *_ = (row["x"] for row in made_up_rows(SessionSpec({"x": tensor}, {}), 4))
    assert dtype_name(first) == dtype
    assert tensor.accepts_shape(first.shape)
    assert not np.array_equal(first, second)


def test_made_up_shapes():
    inputs = {
        "ids": TensorSpec("int64", (None, None), max_shape=(None, 6)),
        "mask": TOKENS,
        "scalar": TensorSpec("int32", ()),
        "empty": TensorSpec("int32", (None, 0)),
        "weight": TensorSpec("float32", (3,), optional=True),
    }
    feeds = made_up_feeds(SessionSpec(inputs, {}), 2)
    shapes = {name: x.shape for name, x in feeds.items()}
    assert shapes == {"ids": (2, 6), "mask": (2, 6), "scalar": (), "empty": (2, 0)}
    assert made_up_feeds(SessionSpec({"x": TOKENS}, {}), length=128)["x"].shape == (1, 128)
    image = TensorSpec("float32", ("batch", "num_channels", "height", "width"))
    assert made_up_feeds(SessionSpec({"x": image}, {}))["x"].shape == (1, 3, 224, 224)
