"""What is told when a model cannot be served as it is, and MLflow's folders."""

import os
import pickle
import sys
import types

import cloudpickle
import lightgbm
import numpy as np
import pandas as pd
import pytest
import sklearn
import xgboost
from sklearn.cluster import KMeans
from sklearn.compose import make_column_transformer
from sklearn.ensemble import StackingRegressor, VotingRegressor
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from carpool_client import Client
from carpool_client.forms import as_arrays
from carpool_server.backends import LoadError, LoadOptions, backend_for
from support.servers import serving
from support.tabular import NUMBERS, TEXTS, churn, customers, post, preparation, records, saved

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"

FRAME, RISK = customers(gaps=False)
IN_THREAD = {"execution": {"isolation": "thread"}}


def load(path):
    return backend_for(path).load(path, LoadOptions())["serving_default"]


def with_own_step(step, path, last=None):
    model = make_pipeline(FunctionTransformer(step), last or Ridge()).fit(FRAME, RISK)
    path.write_bytes(cloudpickle.dumps(model))
    return model


def test_types_are_found_through_a_step_of_ones_own(tmp_path):
    last = make_pipeline(preparation(), Ridge())
    with_own_step(lambda f: f.assign(plan=f.plan.str.lower()), tmp_path / "m.pkl", last)
    dtypes = {name: x.dtype for name, x in load(tmp_path / "m.pkl").spec.inputs.items()}
    assert dtypes == dict.fromkeys(NUMBERS, "float64") | dict.fromkeys(TEXTS, "string")


def test_types_that_cannot_be_known_are_asked_for(tmp_path):
    with_own_step(lambda f: f.astype(str).map(len).to_numpy(), tmp_path / "m.pkl")
    with pytest.raises(LoadError, match=r"type of 'age', 'plan'.*\[inputs.age\].*warmup.samples"):
        load(tmp_path / "m.pkl")


@pytest.mark.parametrize("given", ["settings", "s.csv", "s.json", "s.jsonl", "s.parquet"])
def test_settings_or_a_sample_give_the_types(tmp_path, given):
    model = with_own_step(lambda f: f.astype(str).map(len).to_numpy(), tmp_path / "m.pkl")
    FRAME[:20].to_csv(tmp_path / "s.csv", index=False)
    FRAME[:20].to_json(tmp_path / "s.json", orient="records")
    FRAME[:20].to_json(tmp_path / "s.jsonl", orient="records", lines=True)
    FRAME[:20].to_parquet(tmp_path / "s.parquet")
    dtypes = [f'inputs."{n}".dtype = "{"string" if n in TEXTS else "float64"}"' for n in FRAME]
    text = "\n".join(dtypes) if given == "settings" else f'warmup.samples = "{given}"'
    (tmp_path / "m.toml").write_text(text)
    with (
        serving(tmp_path / "m.pkl", flags=IN_THREAD) as server,
        Client(server.grpc_address) as client,
    ):
        np.testing.assert_allclose(client.run("m", FRAME)["prediction"], model.predict(FRAME))
        assert client.describe("m").signatures["serving_default"].batching_mode == "batch"


@pytest.mark.parametrize(
    "step",
    [
        lambda f: f[NUMBERS] - f[NUMBERS].mean(),
        lambda f: f[NUMBERS].fillna(f[NUMBERS].mean()).fillna(0),
    ],
)
def test_a_step_that_looks_at_other_rows_is_not_merged(tmp_path, step):
    model = make_pipeline(FunctionTransformer(step), Ridge()).fit(FRAME[NUMBERS], RISK)
    (tmp_path / "m.pkl").write_bytes(cloudpickle.dumps(model))
    with serving(tmp_path / "m.pkl", flags=IN_THREAD) as server:
        signatures = server.registry.resolve("m", None, "").signatures
        assert [signature.mode for signature in signatures.values()] == ["off", "off"]


def of_a_missing_module(monkeypatch):
    module = types.ModuleType("house_features")
    module.Step = type("Step", (), {"__module__": module.__name__})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        return pickle.dumps(module.Step())


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("m.pkl", of_a_missing_module, "needs house_features, which is not installed"),
        ("m.pkl", b"c__main__\nCleaner\n.", "needs code from the script that saved it"),
        ("m.pkl", b"csklearn.gone\nThing\n.", "another release of scikit-learn may have saved it"),
        ("m.pkl", pickle.dumps({"model": 1}), "holds a dict, which has no `predict`"),
        ("m.pkl", pickle.dumps(Ridge()), "has not been fitted"),
        ("m.joblib", b"not a pickle", "cannot load m.joblib"),
        ("model.ubj", b"{oops", "not a model that XGBoost's save_model wrote"),
        ("model.json", b'{"layers": []}', "is not a model: expected"),
        ("model.txt", b"tree\nversion=v4\n", "not a whole model that LightGBM"),
        ("MLmodel", b"flavors: 3", "has no `flavors`"),
        ("MLmodel", b"flavors: {sklearn: {pickled_model: ../m.pkl}}", "in its own folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_one_line(tmp_path, monkeypatch, name, content, words):
    (tmp_path / name).write_bytes(content(monkeypatch) if callable(content) else content)
    with pytest.raises(LoadError, match=words) as raised:
        load(tmp_path / name)
    assert len(str(raised.value)) < 400


def test_another_release_is_told_once(tmp_path, monkeypatch, caplog, recwarn):
    with monkeypatch.context() as patch:
        patch.setattr("sklearn.base.__version__", "1.2.2")
        saved(churn(), tmp_path / "m.joblib")
    load(tmp_path / "m.joblib")
    [line] = caplog.messages
    assert f"scikit-learn 1.2.2 saved it, and this is {sklearn.__version__}" in line
    assert not recwarn.list


def test_a_lightgbm_file_from_windows_with_an_ordered_category(tmp_path):
    frame = FRAME.astype({"plan": "category"})
    frame["region"] = pd.Categorical(frame.region, ["NA", "EU", "APAC"], ordered=True)
    model = lightgbm.LGBMRegressor(n_estimators=8, verbose=-1, n_jobs=1).fit(frame, RISK)
    text = model.booster_.model_to_string().replace("\n", "\r\n")
    (tmp_path / "fees.txt").write_bytes(text.encode())
    with serving(tmp_path / "fees.txt") as server, Client(server.grpc_address) as client:
        assert client.run("fees", FRAME)["prediction"].tolist() == model.predict(frame).tolist()


@pytest.mark.parametrize("name", ["m.ubj", "m.joblib"])
def test_xgboost_stops_at_its_best_round_and_knows_accented_categories(tmp_path, name):
    cities = {"basic": "Köln", "007": "München", "7": "Paris", "plus": "Warszawa"}
    frame = FRAME[["age", "plan"]].replace(cities).astype({"plan": "category"})
    model = xgboost.XGBRegressor(enable_categorical=True, early_stopping_rounds=5, n_jobs=1)
    model.fit(frame[:200], RISK[:200], eval_set=[(frame[200:], RISK[200:])], verbose=False)
    model.save_model(tmp_path / "m.ubj")
    saved(model, tmp_path / "m.joblib")
    feeds = {"age": frame.age.to_numpy(), "plan": frame.plan.to_numpy(object)}
    assert load(tmp_path / name).run(feeds)["prediction"].tolist() == model.predict(frame).tolist()


def only(column):
    return make_pipeline(make_column_transformer(("passthrough", [column])), Ridge())


@pytest.mark.parametrize(
    ("model", "table"),
    [
        (
            VotingRegressor([(f"e{n}", only(NUMBERS[n // 9])) for n in range(10)]),
            FRAME[NUMBERS],
        ),
        (StackingRegressor([("e", only("age"))], passthrough=True), FRAME[NUMBERS]),
        (make_pipeline(DictVectorizer(), Ridge()), FRAME.to_dict("records")),
        (KMeans(3, random_state=0), FRAME[NUMBERS].astype("float32")),
    ],
)
def test_a_model_gets_every_column_in_the_form_that_it_takes(tmp_path, model, table):
    session = load(saved(model.fit(table, RISK), tmp_path / "m.joblib"))
    answers = session.run(as_arrays(table, session.spec, None))["prediction"]
    np.testing.assert_allclose(answers, model.predict(table))


@pytest.mark.parametrize("objective", ["reg:logistic", "binary:logitraw"])
def test_an_xgboost_classifier_gives_classes_whatever_its_objective(tmp_path, objective):
    model = xgboost.XGBClassifier(n_estimators=4, objective=objective, n_jobs=1)
    model.fit(table := FRAME[NUMBERS], RISK > 1.8).save_model(tmp_path / "m.ubj")
    session = load(tmp_path / "m.ubj")
    answers = session.run(as_arrays(table, session.spec, None))
    assert answers["prediction"].tolist() == model.predict(table).tolist()


@pytest.fixture(scope="module")
def mlflow_folders(tmp_path_factory):
    import mlflow

    class Doubler(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input, params=None):
            return pd.DataFrame(
                {"twice": model_input.age * 2, "loud": model_input.plan.str.upper()}
            )

    root, none = tmp_path_factory.mktemp("mlflow"), {"pip_requirements": []}
    whole = FRAME.astype({"age": "int64"})
    numbers, labels = whole[NUMBERS], RISK > 1.8
    booster = lightgbm.train(
        {"objective": "binary", "verbose": -1}, lightgbm.Dataset(numbers, labels), 5
    )
    boosted = xgboost.XGBClassifier(n_estimators=5, n_jobs=1).fit(numbers, labels)
    pickled = {"serialization_format": "cloudpickle", **none}
    signature = mlflow.models.infer_signature(whole)
    mlflow.sklearn.save_model(churn(), root / "churn" / "1", signature=signature, **pickled)
    linear = LogisticRegression().fit(numbers, labels)
    mlflow.sklearn.save_model(linear, root / "odds", pyfunc_predict_fn="predict_proba", **none)
    mlflow.lightgbm.save_model(booster, root / "light", **none)
    mlflow.xgboost.save_model(boosted, root / "boosted", **none)
    mlflow.pyfunc.save_model(root / "own", python_model=Doubler(), signature=signature, **none)
    return root, whole


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("folder", ["churn/1", "odds", "light", "boosted", "own"])
def test_an_mlflow_folder_answers_as_mlflow_does(mlflow_folders, folder):
    import mlflow

    root, frame = mlflow_folders
    frame = frame if folder in ("churn/1", "own") else frame[NUMBERS]
    expected = mlflow.pyfunc.load_model(str(root / folder)).predict(frame)
    is_booster = folder in ("light", "boosted")
    with serving(
        root / folder, flags=None if is_booster or folder == "churn/1" else IN_THREAD
    ) as server:
        status, reply = post(server, "/invocations", {"dataframe_records": records(frame)})
        [version] = server.registry.served_versions()
    assert status == 200, reply
    assert (version.name, version.signature().mode) == (folder.removesuffix("/1"), "batch")
    assert version.isolated == (folder == "churn/1")
    if folder in ("churn/1", "own"):
        assert version.signature().spec.inputs["age"].dtype == "int64"
        assert reply["predictions"] == (records(expected) if folder == "own" else expected.tolist())
    else:
        np.testing.assert_allclose(reply["predictions"], expected)


def test_missing_requirements_are_named_and_not_installed(tmp_path, monkeypatch):
    (tmp_path / "MLmodel").write_text("flavors: {sklearn: {pickled_model: model.pkl}}")
    (tmp_path / "model.pkl").write_bytes(of_a_missing_module(monkeypatch))
    (tmp_path / "requirements.txt").write_text("mlflow==3.1\nnumpy==1.0\nhouse-features==2.0\n")
    with pytest.raises(LoadError, match=r"these are missing: house-features==2\.0\)"):
        load(tmp_path / "MLmodel")
