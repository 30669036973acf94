"""Records, gaps, CSV and uploads on each JSON route and in the client, and their OpenAPI."""

import json
import subprocess
import sys
import urllib.request

import jsonschema
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openapi_spec_validator import validate
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from tritonclient import grpc as triton
from urllib3 import encode_multipart_formdata

from carpool_batching import SessionSpec, TensorSpec
from carpool_client import Client, InvalidArgument
from carpool_server.protocols.common.uploads import upload_feeds
from support.command_line import python_model
from support.servers import http_get, serving
from support.tabular import NUMBERS, TEXTS, churn, customers, post, records, saved
from support.text import repository

FRAME = customers(30, seed=2)[0]
LABELS = churn().predict(FRAME).tolist()
MATRIX = FRAME[NUMBERS].fillna(0)
LINEAR = Ridge().fit(MATRIX, range(30))
JPEG = b"\xff\xd8\r\n--\0{"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    saved(churn(), root / "churn.joblib")
    saved(LINEAR, root / "named.joblib")
    saved(Ridge().fit(MATRIX.to_numpy(), range(30)), root / "unnamed.joblib")
    column, text, count = ("float32", (None, 1)), ("string", (None,)), ("int64", (None,))
    python_model(
        root / "gaps", "return {'y': np.isnan(x)}", {"x": column}, {"y": ("bool", (None, 1))}
    )
    python_model(root / "echo", "return {'y': x}", {"x": text}, {"y": text})
    python_model(root / "fixed", "return {'y': x}", {"x": ("int32", (2,))}, {"y": ("int32", (2,))})
    sizes = "return {'y': np.array([len(file) for file in x])}"
    python_model(root / "sizes", sizes, {"x": ("bytes", (None,))}, {"y": count})
    with serving(root, flags={"execution": {"isolation": "thread"}}) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.grpc_address) as client:
        yield client


def split(frame):
    return json.loads(frame.to_json(orient="split"))


SHUFFLED = FRAME[FRAME.columns[::-1]].assign(id=1)
INVOCATIONS = {
    "records": {"dataframe_records": records(SHUFFLED)},
    "NaN": {"dataframe_records": SHUFFLED.to_dict("records")},
    "absent": {"dataframe_records": [row.dropna().to_dict() for _, row in SHUFFLED.iterrows()]},
    "split": {"dataframe_split": split(SHUFFLED)},
    "instances": {"instances": records(SHUFFLED)},
    "inputs": {"inputs": SHUFFLED.to_dict("list")},
    "csv": SHUFFLED.to_csv(index=False).encode(),
}


@pytest.mark.parametrize("form", INVOCATIONS)
def test_each_form_of_invocations(server, form):
    assert FRAME.isna().any().all()
    kind = "text/csv; charset=utf-8" if form == "csv" else "application/json"
    reply = post(server, "/models/churn/invocations", INVOCATIONS[form], kind)
    assert reply == (200, {"predictions": LABELS})


@pytest.mark.parametrize("model", ["named", "unnamed"])
def test_a_matrix_on_each_route(server, model):
    rows, expected = MATRIX.to_numpy().tolist(), LINEAR.predict(MATRIX)
    for path, body in [
        (f"/models/{model}/invocations", {"inputs": rows}),
        (f"/models/{model}/invocations", {"dataframe_split": {"data": rows}}),
        (f"/models/{model}/invocations", {"dataframe_split": split(MATRIX)}),
        (f"/models/{model}/invocations", {"dataframe_records": records(MATRIX)}),
        (f"/v1/models/{model}:predict", {"instances": rows}),
    ]:
        np.testing.assert_allclose(post(server, path, body)[1]["predictions"], expected)
    tensor = {"name": "features", "datatype": "FP64", "shape": [30, 2], "data": rows}
    reply = post(server, f"/v2/models/{model}/infer", {"inputs": [tensor]})[1]
    np.testing.assert_allclose(reply["outputs"][0]["data"], expected)


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/invocations", {"inputs": [1]}, 400, "post to /models/NAME/invocations"),
        ("/models/none/invocations", {"inputs": [1]}, 404, "none"),
        ("/models/churn/invocations", {"rows": []}, 400, "exactly one of"),
        ("/models/churn/invocations", {"instances": [{"agee": 1}]}, 400, "no input 'agee'"),
        ("/models/churn/invocations", {"inputs": [], "params": {"a": 1}}, 400, "`params`"),
        (
            "/models/named/invocations",
            {"dataframe_split": {"columns": NUMBERS, "data": [[1]]}},
            400,
            "row 0",
        ),
        ("/models/named/invocations", b"age,monthly fee\n1,2\nold,2\n", 400, "line 3: input 'age'"),
        ("/models/fixed/invocations", {"inputs": [1, None]}, 400, "holds null, expected int32"),
        ("/models/echo/invocations", {"inputs": [None]}, 400, "holds null, expected string"),
    ],
)
def test_a_mistake_in_an_invocation(server, path, body, status, words):
    got, reply = post(server, path, body, "text/csv" if isinstance(body, bytes) else None)
    assert got == status
    assert words in reply["message"]


def test_ping(server):
    assert http_get(server, "/ping") == "\n"


def test_null_is_a_gap_on_the_other_routes(server):
    reply = post(server, "/v1/models/churn:predict", {"instances": records(FRAME)})[1]
    assert [row["prediction"] for row in reply["predictions"]] == LABELS
    inputs = [
        {
            "name": name,
            "datatype": "BYTES" if name in TEXTS else "FP64",
            "shape": [30],
            "data": [row[name] for row in records(FRAME)],
        }
        for name in FRAME
    ]
    reply = post(server, "/v2/models/churn/infer", {"inputs": inputs})[1]
    assert reply["outputs"][0]["data"] == LABELS
    reply = post(server, "/v1/models/gaps:predict", {"instances": [None, 1]})
    assert reply == (200, {"predictions": [[True], [False]]})
    tensor = {"name": "x", "datatype": "FP32", "shape": [2, 1], "data": [None, 1]}
    reply = post(server, "/v2/models/gaps/infer", {"inputs": [tensor]})[1]
    assert reply["outputs"][0]["data"] == [True, False]


def test_the_forms_that_the_client_takes(client):
    columns = {name: SHUFFLED[name] for name in SHUFFLED}
    for feeds in (SHUFFLED, SHUFFLED.convert_dtypes(), records(SHUFFLED), columns):
        assert client.run("churn", feeds)["prediction"].tolist() == LABELS
    for one in (records(FRAME)[0], FRAME.iloc[0]):
        assert client.run("churn", one)["prediction"].tolist() == LABELS[:1]
    for text in ("hello", ["hello"], pd.DataFrame({"x": ["hello"]})):
        assert client.run("echo", text)["y"].tolist() == ["hello"]
    assert client.run("sizes", JPEG)["y"].tolist() == [len(JPEG)]
    for feeds in ({"x": [30, None]}, [{"x": 30}, {"x": None}], pd.DataFrame({"x": [30, None]})):
        assert client.run("gaps", feeds)["y"].tolist() == [[False], [True]]


def test_what_the_client_will_not_guess(client):
    with pytest.raises(
        InvalidArgument, match="needs 'age', which is missing; it has no input 'aeg'"
    ):
        client.run("churn", FRAME.rename(columns={"age": "aeg"}))
    with pytest.raises(InvalidArgument, match="give values by name"):
        client.run("churn", "hello")
    for many in ("hello", pd.DataFrame({"x": ["a"]})):
        with pytest.raises(InvalidArgument, match="give it to `run`"):
            client.map("echo", many)


def test_neither_the_client_nor_the_server_imports_the_tabular_libraries():
    code = "import sys, carpool_server.server, carpool_server.cli.run.job; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pandas", "pyarrow", "sklearn"} & set(modules)


@pytest.mark.parametrize("kind", [None, "image/jpeg", "application/octet-stream"])
def test_a_body_that_is_a_file(server, kind):
    for path in ("/v1/models/sizes:predict", "/models/sizes/invocations"):
        assert post(server, path, JPEG, kind) == (200, {"predictions": [len(JPEG)]})
        assert post(server, path, {"instances": ["abc"]}, kind) == (200, {"predictions": [3]})
    assert post(server, "/v2/models/sizes/infer", JPEG, kind)[1]["outputs"][0]["data"] == [
        len(JPEG)
    ]


def test_a_form_has_a_row_for_each_file(server):
    body, kind = encode_multipart_formdata([("f", ("a", JPEG)), ("go", "1"), ("f", ("b", b""))])
    path = "/v1/models/sizes:predict"
    assert post(server, path, body, kind) == (200, {"predictions": [len(JPEG), 0]})
    assert post(server, path, body[:-20], kind) == (
        400,
        {"error": "the form ends before its last boundary"},
    )


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.lists(st.sampled_from([b"\r\n", b"--", b"\xff", b"b"])).map(b"".join), min_size=1)
)
def test_any_files_come_out_of_a_form_as_they_went_in(files):
    body, kind = encode_multipart_formdata([("f", ("a", file)) for file in files], "bx")
    spec = SessionSpec({"x": TensorSpec("bytes", [None])}, {})
    assert upload_feeds(kind, body, spec)["x"].tolist() == files


def test_openapi_is_valid_and_every_example_works(server):
    document = json.loads(http_get(server, "/openapi.json"))
    validate(document)
    assert {"/invocations", "/v2/models/{model}/infer", "/metrics"} <= document["paths"].keys()
    tried = set()
    for path, operations in document["paths"].items():
        operation = operations.get("post", {"tags": ["server"]})
        if operation["tags"] != ["server"]:
            request = operation["requestBody"]["content"]["application/json"]
            jsonschema.validate(request["example"], request["schema"])
            status, reply = post(server, path, request["example"])
            assert status == 200, (path, reply)
            answer = operation["responses"]["200"]["content"]["application/json"]
            jsonschema.validate(reply, answer["schema"])
            tried |= set(operation["tags"])
    assert tried == server.registry.entries.keys()


@pytest.mark.parametrize(("model", "body"), [("churn", records(FRAME)), ("gaps", [{"x": None}])])
def test_null_is_a_gap_for_generate_too(server, model, body):
    replies = [post(server, f"/v2/models/{model}/generate", record)[1] for record in body]
    assert [x.get("prediction", x.get("y")) for x in replies] == (LABELS if body[1:] else [True])


def test_a_refusal_of_a_learned_invocation_is_mlflows(tmp_path):
    body, column = "assert (x > 0).all()\nreturn {'y': x}", ("float32", (None,))
    python_model(tmp_path / "m", body, {"x": column}, {"y": column})
    with serving(tmp_path) as server:
        replies = [post(server, "/invocations", {"inputs": [n]}) for n in (-1, *range(1, 40), -1)]
    assert replies[1:-1] == [(200, {"predictions": [n]}) for n in range(1, 40)]
    assert replies[-1][0] == replies[0][0] != 200
    assert replies[-1][1]["error_code"] == replies[0][1]["error_code"]


def test_the_client_takes_the_only_inputs_values_without_its_name(client):
    assert client.run("gaps", [30, None])["y"].tolist() == [[False], [True]]


def test_a_second_spelling_in_some_records_is_no_gap(server):
    rows = [{"age": 1, "monthly fee": 2}, {"Age": 1, "monthly fee": 2}]
    status, reply = post(server, "/models/named/invocations", {"dataframe_records": rows})
    assert (status, reply["message"]) == (400, "the records have both 'age' and 'Age'; use one")


def test_a_model_of_documents_takes_one_column_of_any_name(tmp_path):
    texts = ["late again", "all fine"]
    model = make_pipeline(CountVectorizer(), Ridge()).fit(texts, [0, 1])
    flags = {"execution": {"isolation": "thread"}}
    with serving(saved(model, tmp_path / "m.joblib"), flags=flags) as server:
        body = {"dataframe_split": split(pd.DataFrame({"review": texts}))}
        assert post(server, "/invocations", body)[1]["predictions"] == model.predict(texts).tolist()


def test_openapi_has_an_example_for_each_kind_of_model(tmp_path):
    python_model(tmp_path / "stream", "yield {'y': x}")
    python_model(tmp_path / "steps", "return {'y': x}", toml="[sequence]\nidle_timeout_s = 60")
    image, mean = {"x": ("float32", (None, 3, 224, 224))}, {"y": ("float32", (None,))}
    python_model(tmp_path / "image", "return {'y': x.mean((1, 2, 3))}", image, mean)
    repository(tmp_path / "text")
    with serving(tmp_path) as server:
        document = json.loads(http_get(server, "/openapi.json"))
        paths = {p: x["post"] for p, x in document["paths"].items() if "post" in x}
        own = {path: x for path, x in paths.items() if x["tags"] != ["server"]}
        for path, operation in own.items():
            example = operation["requestBody"]["content"]["application/json"]["example"]
            url = f"http://{server.http_address}{path}"
            with urllib.request.urlopen(url, json.dumps(example).encode(), timeout=30) as reply:
                assert reply.headers.get_content_type() in operation["responses"]["200"]["content"]
    assert sorted(x["tags"][0] for x in own.values()) == ["image", "steps", "stream", "text"]


def test_records_that_differ_only_in_their_values_each_get_their_own_answer(server):
    def infer(row, id):
        inputs = []
        for name, value in row.items():
            is_text = name in TEXTS
            array = np.array(
                [[(value or "\0").encode() if is_text else value]], object if is_text else float
            )
            inputs.append(triton.InferInput(name, [1, 1], "BYTES" if is_text else "FP64"))
            inputs[-1].set_data_from_numpy(array)
        reply = client.infer("churn", inputs, request_id=id)
        return reply.get_response().id, reply.as_numpy("prediction").item().decode()

    with triton.InferenceServerClient(server.grpc_address) as client:
        answers = [infer(row, str(number)) for number, row in enumerate(records(FRAME))]
    assert answers == [(str(number), label) for number, label in enumerate(LABELS)]
