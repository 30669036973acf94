"""Pipelines with steps that their authors wrote."""

import subprocess
import sys

import cloudpickle
import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from carpool_client import Client
from carpool_client.forms import as_arrays
from carpool_server.backends import LoadOptions, backend_for
from carpool_server.feeds.untyped import sample_columns
from support.folders import write
from support.servers import serving
from support.tabular import customers

FRAME, RISK = customers(gaps=False)
FRAME = FRAME.rename(columns={"monthly fee": "fee"}).assign(
    zip=np.resize([10, 20, 30], len(FRAME)),
    vip=FRAME.age > 50,
    day=pd.date_range("2024-01-01", periods=len(FRAME)),
)


def fitted(change, numbers, texts, path):
    class Step(BaseEstimator, TransformerMixin):
        def fit(self, table, labels=None):
            return self

        def transform(self, table):
            return change(table)

    columns = make_column_transformer(
        ("passthrough", numbers), (OneHotEncoder(handle_unknown="ignore"), texts)
    )
    model = make_pipeline(Step(), columns, Ridge()).fit(FRAME, RISK + (FRAME.zip == 20))
    path.write_bytes(cloudpickle.dumps(model))
    return model


def dtypes_if_right(model, path, sample=None):
    session = backend_for(path).load(path, LoadOptions(sample=sample or {}))["serving_default"]
    answers = session.run(as_arrays(FRAME, session.spec, None))["prediction"]
    np.testing.assert_allclose(answers, model.predict(FRAME))
    return {name: tensor.dtype for name, tensor in session.spec.inputs.items()}


@pytest.mark.parametrize(
    ("change", "read"),
    [
        (lambda f: f.assign(new=f.fee / f.age), {"age": "float64", "fee": "float64"}),
        (lambda f: f.join((f["fee"] / 2).rename("new")), {"fee": "float64"}),
        (lambda f: f.assign(new=f.region.str.len()).drop(columns="region"), {"region": "string"}),
        (lambda f: f.assign(new=f.day.dt.month), {"day": "string"}),
        (lambda f: f.assign(new=(~f.vip).astype(int)), {"vip": "bool"}),
        (lambda f: f.assign(new=f.get("zip", 0) / 20), {"zip": "float64"}),
    ],
)
def test_the_inputs_are_what_the_code_reads_and_not_what_it_makes(tmp_path, change, read):
    model = fitted(change, ["new"], ["plan"], tmp_path / "m.pkl")
    assert dtypes_if_right(model, tmp_path / "m.pkl") == {"plan": "string", **read}


@pytest.mark.parametrize(
    ("column", "dtype"), [("zip", "int64"), ("vip", "bool"), ("age", "float64")]
)
def test_a_samples_numbers_are_spelt_as_in_training(tmp_path, column, dtype):
    def change(table):
        return table.assign(code=table[column].astype(str))

    model = fitted(change, ["fee"], ["code"], tmp_path / "m.pkl")
    FRAME.assign(label=RISK).to_csv(tmp_path / "s.csv", index=False)
    dtypes = dtypes_if_right(model, tmp_path / "m.pkl", sample_columns(tmp_path / "s.csv"))
    assert dtypes == {column: dtype, "fee": "float64"}


TRAIN = """
import joblib, pandas
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from house.features import scaled

table = pandas.DataFrame({"x": [1.0, 2.0, 3.0]})
model = make_pipeline(FunctionTransformer(scaled), LinearRegression()).fit(table, table.x)
joblib.dump(model, "model.joblib")
"""
FEATURES = "import rates\n\ndef scaled(table):\n    return table * rates.RATE\n"


def test_each_pickle_has_the_modules_beside_it(tmp_path):
    one = write(tmp_path / "one", "train.py", content=TRAIN)
    write(one, "house/features.py", content=FEATURES)
    write(one, "rates.py", content="RATE = 1.0")
    subprocess.run([sys.executable, "-B", "train.py"], cwd=one, check=True)
    two = write(tmp_path / "two", "house/features.py", content=FEATURES)
    write(two, "rates.py", content="RATE = 2.0")
    (two / "two.joblib").write_bytes((one / "model.joblib").read_bytes())
    with serving(one, two / "two.joblib") as server, Client(server.grpc_address) as client:
        answers = [client.run(name, [{"x": 5}])["prediction"][0] for name in ("one", "two")]
    assert answers == pytest.approx([5, 10])
