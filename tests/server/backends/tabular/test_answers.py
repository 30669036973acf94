"""Each kind of model loads with no settings, is merged, and answers as its library does."""

import logging
import warnings
from concurrent.futures import ThreadPoolExecutor

import lightgbm
import numpy as np
import pandas as pd
import pytest
import skops.io
import xgboost
from sklearn import (
    calibration,
    cluster,
    ensemble,
    linear_model,
    model_selection,
    neighbors,
    svm,
    tree,
)
from sklearn.base import clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    OneHotEncoder,
    OrdinalEncoder,
    PolynomialFeatures,
    StandardScaler,
)

from carpool_client import Client, InvalidArgument
from support.servers import serving
from support.tabular import NUMBERS, TEXTS, churn, customers, preparation, saved

GAPPY, RISK = customers()
WHOLE, _ = customers(gaps=False)
CATEGORICAL = GAPPY.astype(dict.fromkeys(TEXTS, "category"))
MATRIX = WHOLE[NUMBERS].to_numpy()
NOTES = (WHOLE.plan + " plan in " + WHOLE.region).tolist()
TWO, THREE = (RISK > 1.8).astype(int), np.digitize(RISK, [1.4, 2.2])
TREES = {"n_estimators": 8, "n_jobs": 1}
QUIET = {**TREES, "verbose": -1}


def columns(*parts, remainder="drop"):
    return make_column_transformer(*parts, remainder=remainder)


def by_type():
    texts = make_column_selector(dtype_exclude="number")
    return columns((OneHotEncoder(handle_unknown="warn"), texts), remainder="passthrough")


# By the file that it is saved as, which is a .joblib unless it says: the model and its data.
CASES = {
    "pipeline": (make_pipeline(preparation(), linear_model.LogisticRegression()), GAPPY, THREE),
    "regressor": (make_pipeline(preparation(), linear_model.Ridge()), GAPPY, RISK),
    "targets": (linear_model.Ridge(), WHOLE[NUMBERS], np.c_[RISK, -RISK]),
    "forest": (make_pipeline(by_type(), ensemble.RandomForestClassifier(5, n_jobs=-1)), GAPPY, TWO),
    "tree": (tree.DecisionTreeClassifier(max_depth=3), MATRIX, TWO == 1),
    "svm": (svm.SVC(), MATRIX, THREE),
    "nearest": (neighbors.KNeighborsClassifier(), MATRIX, THREE),
    "clusters": (cluster.KMeans(3), MATRIX, None),
    "network": (make_pipeline(StandardScaler(), MLPRegressor(tol=1)), MATRIX.astype("f4"), RISK),
    "logarithm": (
        make_pipeline(FunctionTransformer(np.log1p), PolynomialFeatures(3), linear_model.Ridge()),
        WHOLE[NUMBERS],
        RISK,
    ),
    "histogram": (ensemble.HistGradientBoostingClassifier(max_iter=5), CATEGORICAL, THREE),
    "search": (model_selection.GridSearchCV(churn(), {}, cv=2), GAPPY, TWO),
    "calibrated": (calibration.CalibratedClassifierCV(churn(), cv=2), GAPPY, TWO),
    "documents": (make_pipeline(TfidfVectorizer(), linear_model.LogisticRegression()), NOTES, TWO),
    "notes": (
        make_pipeline(
            columns((TfidfVectorizer(), "note"), ("passthrough", ["age"])), svm.LinearSVC()
        ),
        WHOLE.assign(note=NOTES),
        TWO,
    ),
    "two_stages": (
        make_pipeline(
            columns((SimpleImputer(), NUMBERS), remainder="passthrough"),
            columns((OrdinalEncoder(encoded_missing_value=-1), [2, 3]), remainder="passthrough"),
            linear_model.Ridge(),
        ),
        GAPPY,
        RISK,
    ),
    "number_categories": (
        make_pipeline(OneHotEncoder(), linear_model.Ridge()),
        pd.DataFrame({"band": THREE, "is_old": WHOLE.age > 50}),
        RISK,
    ),
    "safe.skops": (churn(), GAPPY, THREE),
    "xgb_pickle": (xgboost.XGBClassifier(**TREES, enable_categorical=True), CATEGORICAL, THREE),
    "xgb_last": (make_pipeline(by_type(), xgboost.XGBRegressor(**TREES)), GAPPY, RISK),
    "lgb_pickle": (lightgbm.LGBMClassifier(**QUIET), CATEGORICAL, np.array(list("abc"))[THREE]),
    "xgb_two.ubj": (xgboost.XGBClassifier(**TREES, enable_categorical=True), CATEGORICAL, TWO),
    "xgb_three/model.json": (xgboost.XGBClassifier(**TREES), GAPPY[NUMBERS], THREE),
    "xgb_max.ubj": (xgboost.XGBClassifier(**TREES, objective="multi:softmax"), MATRIX, THREE),
    "xgb_value.ubj": (xgboost.XGBRegressor(**TREES), MATRIX, RISK),
    "xgb_linear.ubj": (xgboost.XGBRegressor(**TREES, booster="gblinear"), MATRIX, RISK),
    "lgb_three/model.txt": (lightgbm.LGBMClassifier(**QUIET), CATEGORICAL, THREE),
    "lgb_two/model.txt": (lightgbm.LGBMClassifier(**QUIET), MATRIX, TWO),
    "lgb_value/model.txt": (lightgbm.LGBMRegressor(**QUIET), GAPPY[NUMBERS], RISK),
}


def name_of(case):
    return case.partition("/")[0].partition(".")[0]


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    root, models = tmp_path_factory.mktemp("tables"), {}
    for case, (model, x, y) in CASES.items():
        models[case] = model = clone(model).fit(x, y)
        (path := root / case).parent.mkdir(exist_ok=True)
        if path.suffix == ".skops":
            skops.io.dump(model, path)
        elif path.suffix:
            getattr(model, "booster_", model).save_model(path)
        else:
            saved(model, path.with_suffix(".joblib"))
    return root, models


@pytest.fixture(scope="module")
def server(fitted):
    # One process for each would make this file slow.
    with serving(fitted[0], flags={"execution": {"isolation": "thread"}}) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.grpc_address) as client:
        yield client


def assert_as_the_library(outputs, model, x):
    expected = {"prediction": model.predict(x)}
    if hasattr(model, "predict_proba"):
        expected["probabilities"] = model.predict_proba(x)
    assert outputs.keys() == expected.keys()
    for name, values in expected.items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(outputs[name], values, rtol=1e-5, atol=1e-6)
        else:
            assert outputs[name].tolist() == values.tolist()


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("case", CASES)
def test_answers_are_the_librarys_alone_and_merged(fitted, client, case):
    model, x, name = fitted[1][case], CASES[case][1], name_of(case)
    for signature in client.describe(name).signatures.values():
        assert signature.batching_mode == "batch", signature.batching_note
    is_frame = isinstance(x, pd.DataFrame)
    given = x[x.columns[::-1]] if is_frame else x
    assert_as_the_library(client.run(name, given), model, x)
    assert_as_the_library(client.run(name, given[:1]), model, x[:1])
    rows = [given[row : row + 1] for row in range(64)]
    answers = list(client.map(name, rows, num_parallel_calls=64))
    assert max(answer.metadata.batch_size for answer in answers) > 1
    joined = {key: np.concatenate([answer[key] for answer in answers]) for key in answers[0]}
    assert_as_the_library(joined, model, x[:64])


def test_the_signature_comes_from_the_model(client):
    spec = client.describe("lgb_pickle").signatures["serving_default"].spec
    dtypes = {name: tensor.dtype for name, tensor in spec.inputs.items()}
    assert dtypes == {
        "age": "float64",
        "plan": "string",
        "monthly_fee": "float64",
        "region": "string",
    }
    assert spec.class_names == {"probabilities": ["a", "b", "c"]}
    assert list(client.describe("svm").signatures["serving_default"].inputs) == ["features"]
    assert list(client.describe("notes").signatures["serving_default"].inputs) == ["age", "note"]


@pytest.mark.parametrize("case", ["targets", "xgb_three/model.json", "lgb_value/model.txt"])
def test_named_numbers_may_come_as_one_matrix(fitted, client, case):
    for feeds in (MATRIX, {"features": MATRIX.tolist()}, pd.DataFrame(MATRIX)):
        assert_as_the_library(client.run(name_of(case), feeds), fitted[1][case], WHOLE[NUMBERS])


@pytest.mark.parametrize("case", ["forest", "lgb_pickle", "lgb_three/model.txt"])
def test_a_new_category_is_treated_as_the_library_treats_it(fitted, client, case):
    x = WHOLE[:9].assign(plan="gold")
    given = x if case == "forest" else x.astype(dict.fromkeys(TEXTS, "category"))
    with warnings.catch_warnings(action="ignore"):
        assert_as_the_library(client.run(name_of(case), x), fitted[1][case], given)


@pytest.mark.parametrize("name", ["pipeline", "xgb_two", "xgb_pickle"])
def test_a_row_that_is_refused_fails_alone(client, name):
    def run(row):
        try:
            return client.run(name, WHOLE[:1].assign(plan="gold" if row == 5 else "plus"))
        except InvalidArgument as error:
            return error.message

    with ThreadPoolExecutor(16) as threads:
        answers = list(threads.map(run, range(16)))
    assert [row for row, answer in enumerate(answers) if isinstance(answer, str)] == [5]
    assert "gold" in answers[5]
    assert "\n" not in answers[5]


def test_a_gap_that_the_model_cannot_take_is_named(client):
    with pytest.raises(InvalidArgument, match="a value is missing in 'age'"):
        client.run("targets", [{"age": None, "monthly fee": 3}])


def test_no_rows_get_no_answers(client):
    assert client.run("pipeline", WHOLE[:0])["probabilities"].shape == (0, 3)


def test_a_pickle_runs_in_a_worker_and_a_booster_does_not(fitted, capfd, caplog):
    paths = [fitted[0] / name for name in ("forest.joblib", "logarithm.joblib", "xgb_two.ubj")]
    with serving(*paths) as server, Client(server.grpc_address) as client:
        isolated = {v.name: v.isolated for v in server.registry.served_versions()}
        assert_as_the_library(client.run("forest", GAPPY), fitted[1]["forest"], GAPPY)
    assert isolated == {"forest": True, "logarithm": True, "xgb_two": False}
    # The check gave them unknown categories, and negative numbers for a logarithm.
    assert capfd.readouterr().err == ""
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []
