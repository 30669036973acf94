"""`carpool run` on CSV and Parquet, carried columns, and blocks."""

import csv
import datetime
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.linear_model import Ridge

from carpool_batching import InvalidInput, SessionSpec, TensorSpec
from carpool_server.cli.run import to_table
from carpool_server.feeds import from_table
from carpool_server.feeds.form import JobForm
from support.command_line import carpool, mistake, python_model
from support.loading import PythonModel
from support.servers import metric, serving
from support.tabular import NUMBERS, churn, customers, saved

FRAME, RISK = customers(1000, seed=1)
FRAME.insert(0, "id", [f"{number:05}" for number in range(len(FRAME))])
MATRIX = FRAME[NUMBERS].fillna(0)
LINEAR = Ridge().fit(MATRIX, RISK)
SAVE = {
    "in.csv": lambda frame, path: frame.to_csv(path, index=False),
    "in.parquet": lambda frame, path: frame.astype({"plan": "category"}).to_parquet(path),
    "in.json": lambda frame, path: frame.to_json(path, orient="records"),
    "in.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
}


def read(path):
    if path.suffix == ".csv":
        table = pd.read_csv(path, dtype={"id": str})
        scores = table.filter(like="probabilities_")
        assert list(scores) == ["probabilities_leaves", "probabilities_stays"]
        return table.drop(columns=scores.columns).assign(probabilities=scores.to_numpy().tolist())
    if path.suffix == ".parquet":
        return pd.read_parquet(path)
    return pd.DataFrame(map(json.loads, path.read_text().splitlines()))


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    root = tmp_path_factory.mktemp("tables")
    saved(churn(), root / "churn.joblib")
    saved(LINEAR, root / "named.joblib")
    saved(Ridge().fit(MATRIX.to_numpy(), RISK), root / "unnamed.joblib")
    text = ("string", (None,))
    python_model(root / "echo", "return {'y': x}", {"x": text}, {"y": text})
    with serving(root, flags={"execution": {"isolation": "thread"}}) as server:
        yield server


@pytest.fixture
def run(tables, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda model, source, output, *flags: carpool(
        "run", model, source, "--output", output, "--server", tables.grpc_address, *flags
    )


@pytest.mark.parametrize("output", ["out.csv", "out.parquet", "out.jsonl"])
@pytest.mark.parametrize("source", SAVE)
def test_each_format_to_each_with_one_bad_row(run, tmp_path, monkeypatch, source, output):
    monkeypatch.setattr(to_table, "_GROUP_ROWS", 200)
    frame = FRAME.copy()
    frame.loc[700, "plan"] = "gold"
    SAVE[source](frame, tmp_path / source)
    result = run("churn", source, output, "--json")
    assert [failure["row"] for failure in json.loads(result.stdout)["failures"]] == [700]
    answers = read(tmp_path / output)
    assert answers.id.tolist() == FRAME.id.tolist()
    assert answers.error.notna().tolist() == (FRAME.index == 700).tolist()
    assert "gold" in answers.error[700]
    sound = answers.drop(700)
    assert sound.prediction.tolist() == churn().predict(FRAME.drop(700)).tolist()
    expected = churn().predict_proba(FRAME.drop(700))
    np.testing.assert_allclose(np.stack(sound.probabilities), expected)


def test_rows_go_in_blocks(run, tables, tmp_path):
    FRAME.to_csv(tmp_path / "in.csv", index=False)
    before = metric(tables, "carpool_requests_total", model="churn")
    assert run("churn", "in.csv", "out.csv").exit_code == 0
    assert 0 < metric(tables, "carpool_requests_total", model="churn") - before < 20
    assert list(read(tmp_path / "out.csv")) == ["id", "prediction", "probabilities"]


@pytest.mark.parametrize(
    ("body", "flags", "most"),
    [
        ("return {'y': x}", [], 40),
        ("return {'y': x}", ["--num-parallel-calls", "8"], 8),
        ("return {'y': x - x.mean(0)}", [], 1),
    ],
)
def test_only_independent_rows_share_a_request(tmp_path, body, flags, most):
    model, source = PythonModel(tmp_path, body), tmp_path / "x.npy"
    np.save(source, np.full((40, 2), 77, np.float32))
    with serving(model.folder, flags={"execution": {"isolation": "thread"}}) as server:
        flags = [*flags, "--output", tmp_path / "y.npy", "--server", server.grpc_address]
        assert carpool("run", "m", source, *flags).exit_code == 0
        requests = metric(server, "carpool_requests_total", model="m")
    sizes = [len(call["x"]) for call in model.calls() if call["x"][0] == [77, 77]]
    assert max(sizes) <= most
    assert (requests == 40) == (most == 1)


def test_parquet_columns_keep_their_types(run, tmp_path):
    carried = {"day": [datetime.date(2024, 2, 1)] * 2, "tags": [[1], []], "n": [2**62 + 1, None]}
    pq.write_table(pa.table({"x": ["a", "b"], **carried}), tmp_path / "in.parquet")
    assert run("echo", "in.parquet", "out.parquet").exit_code == 0
    assert pq.read_table(tmp_path / "out.parquet").to_pydict() == {**carried, "y": ["a", "b"]}
    assert run("echo", "in.parquet", "out.csv").exit_code == 0
    assert (tmp_path / "out.csv").read_text().splitlines()[1] == f'2024-02-01,"[1]",{2**62 + 1},"a"'


def test_text_never_becomes_a_formula(run, tmp_path):
    cells = ["=1+1", "@SUM(A1)", "+cmd|x", "-2+3", "\t=1", "-1.5", "a=b"]
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["=note", "x"], *zip(cells, cells, strict=True)])
    assert run("echo", "in.csv", "out.csv").exit_code == 0
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header == ["'=note", "y"]
    assert rows == [[f"'{cell}"] * 2 for cell in cells[:5]] + [[cell] * 2 for cell in cells[5:]]


def test_a_matrix_in_a_file(run, tmp_path):
    np.save(tmp_path / "in.npy", MATRIX.to_numpy())
    MATRIX.assign(ticket=7).to_csv(tmp_path / "in.csv", index=False)
    assert "name the others with --keep or --ignore" in mistake(run("unnamed", "in.csv", "o.csv"))
    assert run("unnamed", "in.csv", "o.csv", "--keep", "ticket").exit_code == 0
    assert run("named", "in.npy", "o.npy").exit_code == 0
    answers = pd.read_csv(tmp_path / "o.csv")
    assert list(answers) == ["ticket", "prediction"]
    for values in (answers.prediction, np.load(tmp_path / "o.npy")):
        np.testing.assert_allclose(values, LINEAR.predict(MATRIX))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("in.json", FRAME[:2].to_json().encode(), "orient='records'"),
        ("in.json", FRAME[:2].to_json(orient="split").encode(), "orient='records'"),
        ("in.csv", FRAME[:2].assign(prediction=1).to_csv().encode(), "leave it out with --ignore"),
        ("in.csv", FRAME[:2].to_csv().encode("utf-16"), "save it as UTF-8"),
        ("in.csv", FRAME[:0].to_csv().encode(), "it has no rows"),
        ("in.parquet", FRAME.to_parquet()[:-9], "not a whole Parquet file"),
        ("in.parquet", FRAME.assign(plan=7).to_parquet(), "'plan' holds int64, expected text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_one_line(run, tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    assert words in mistake(run("churn", name, "out.csv"))
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_column_like_an_optional_input_is_not_carried_unasked():
    inputs = {
        "x": TensorSpec("float32", [None]),
        "scale": TensorSpec("float32", [None], optional=True),
    }
    form = JobForm(SessionSpec(inputs, {}), ignored=(), kept=["sale"], can_carry=True, signature="")
    assert form.sort_columns(["id", "x", "sale"]) == ({"x": "x"}, ["id", "sale"])
    with pytest.raises(InvalidInput, match=r"unknown input 'scael'.*--keep"):
        form.sort_columns(["x", "scael"])


def test_an_id_that_pandas_saved_as_a_range_is_carried(run, tmp_path, monkeypatch):
    monkeypatch.setattr(from_table, "_PIECE_ROWS", 4)
    MATRIX[:10].set_index(pd.RangeIndex(100, 120, 2, name="customer")).to_parquet("in.parquet")
    run("named", "in.parquet", "out.csv")
    assert pd.read_csv("out.csv").customer.tolist() == list(range(100, 120, 2))


def test_a_record_that_lacks_an_input_keeps_its_id(run, tmp_path):
    rows = [{"id": "007", "age": 1, "monthly fee": 2}, {"id": "008", "age": 1}]
    (tmp_path / "in.json").write_text(json.dumps(rows))
    run("named", "in.json", "out.csv")
    answers = pd.read_csv("out.csv", dtype=str)
    assert (answers.id.tolist(), answers.error.notna().tolist()) == (["007", "008"], [False, True])
