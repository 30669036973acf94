"""`carpool run`: formats, order, failed rows and mistakes."""

import io
import json
import socket

import numpy as np
import pytest

from carpool_client import Client, InvalidArgument
from carpool_server.cli.run import job
from carpool_server.feeds import from_json
from support.command_line import carpool, mistake

X = np.array([[1, 2], [3, 4], [5, 6]], np.float32)


@pytest.fixture
def run(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(model, name, content, output="out.jsonl", *flags):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return carpool(
            "run", model, name, "--output", output, "--server", server.grpc_address, *flags
        )

    return run


def saved(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


def lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_the_digits_example(server, digits, tmp_path):
    variables = {"CARPOOL_SERVER": server.grpc_address, "CARPOOL_OUTPUT": str(tmp_path / "o.npz")}
    result = carpool("run", "digits", digits / "samples.npz", **variables)
    assert (result.exit_code, result.stderr) == (0, "")
    assert result.stdout.startswith("Wrote 200 rows to ")
    with np.load(tmp_path / "o.npz") as answers:
        assert answers.files == ["label", "probabilities"]
        assert np.mean(answers["label"] == np.load(digits / "labels.npy")) > 0.95


INPUTS = {
    "plain.npy": saved(np.save, X),
    "float64.NPY": saved(np.save, X.astype(np.float64)),
    "float16.npy": saved(np.save, X.astype(np.float16)),
    "big_endian.npy": saved(np.save, X.astype(">f4")),
    "fortran.npy": saved(np.save, np.asfortranarray(X)),
    "named.npz": saved(np.savez_compressed, x=X),
    "unnamed.npz": saved(np.savez, X),
    "labelled.npz": saved(np.savez, x=X, names=np.array([{}], object)),
    "values.json": "[[1, 2], [3, 4], [5, 6]]",
    "records.json": '\ufeff[{"x": [1, 2]},\r\n{"id": 7, "x": [3.0, 4e0]}, {"x": [[5, 6]]}]',
    "columns.json": '{"x": [[1, 2], [3, 4], [5, 6]]}',
    "instances.json": '{"signature_name": "serving_default", "instances": [[1,2], [3,4], [5,6]]}',
    "inputs.json": '{"inputs": {"x": [[1, 2], [3, 4], [5, 6]]}}',
    "windows.jsonl": '\ufeff{"x": [1, 2]}\r\n\r\n{"x": [3, 4]}\r\n{"x": [5, 6]}',
    "values.ndjson": "[1, 2]\n[3, 4]\n[5, 6]\n\n",
}


@pytest.mark.parametrize("name", INPUTS)
def test_every_way_to_write_the_rows(run, tmp_path, name):
    flags = ["--ignore", "id", "--ignore", "names"]
    assert run("double", name, INPUTS[name], "out.jsonl", *flags).exit_code == 0
    assert lines(tmp_path / "out.jsonl") == [{"y": [2, 4]}, {"y": [6, 8]}, {"y": [10, 12]}]


@pytest.mark.parametrize("given", ["bool", "uint8", "int64", "float16", "float32", "float64"])
@pytest.mark.parametrize("model", ["double", "ragged"])
def test_an_array_is_refused_exactly_where_the_client_refuses_it(run, server, model, given):
    x = np.ones((1, 2), given)
    with Client(server.grpc_address) as client:
        try:
            client.run(model, {"x": x})
        except InvalidArgument:
            assert f"is {given}, expected" in mistake(run(model, "a.npy", saved(np.save, x)))
        else:
            assert run(model, "a.npy", saved(np.save, x)).exit_code == 0


@pytest.mark.parametrize("output", ["o.npy", "o.npz", "o.json", "o.jsonl"])
def test_order_is_kept_in_every_format(run, tmp_path, output):
    x = np.arange(100, 700, dtype=np.float32).reshape(-1, 2)
    assert run("double", "x.npy", saved(np.save, x), output).exit_code == 0
    read = {
        "o.npy": np.load,
        "o.npz": lambda path: np.load(io.BytesIO(path.read_bytes()))["y"],
        "o.json": lambda path: [row["y"] for row in json.loads(path.read_text())],
        "o.jsonl": lambda path: [row["y"] for row in lines(path)],
    }
    np.testing.assert_array_equal(read[output](tmp_path / output), 2 * x)
    assert {path.name for path in tmp_path.iterdir()} == {"x.npy", output}


def test_a_file_that_is_read_in_several_pieces(run, tmp_path):
    x = np.arange(5 * 50_000).reshape(5, -1)
    assert run("ragged", "x.npz", saved(np.savez_compressed, x=x), "o.npy").exit_code == 0
    np.testing.assert_array_equal(np.load(tmp_path / "o.npy"), x)


def test_a_full_queue_fails_no_row(run, tmp_path):
    x = np.arange(60, dtype=np.float32).reshape(-1, 2)
    assert run("narrow", "x.npy", saved(np.save, x), "o.npy").exit_code == 0
    np.testing.assert_array_equal(np.load(tmp_path / "o.npy"), 2 * x)


@pytest.mark.parametrize(
    ("model", "rows", "flags", "answers"),
    [
        ("pair", [{"w": [1, 1], "x": [1, 2]}], [], [{"sum": [2, 3], "low": True}]),
        ("pair", {"w": [1, 1], "x": [2, 2]}, ["--fetch", "low"], [{"low": False}]),
        ("text", ["é\u2028", ""], [], [{"y": "é\u2028"}, {"y": ""}]),
        ("blob", [{"b64": "/wA="}, "hi"], [], [{"y": {"b64": "/wA="}}, {"y": "hi"}]),
        ("ragged", [[2**62 + 1], [1, 2]], [], [{"y": [2**62 + 1]}, {"y": [1, 2]}]),
        ("one", [[0.1, 2], [[3, 4]]], [], [{"y": [0.1, 2]}, {"y": [3, 4]}]),
        ("fixed", [[[1, 2], [3, 4]]], [], [{"y": [[1, 2], [3, 4]]}]),
        (
            "found",
            [[[1, 0], [2, 3]], [[0, 0]]],
            ["--whole-requests"],
            [{"y": [1, 2, 3]}, {"y": []}],
        ),
    ],
)
def test_kinds_of_model(run, tmp_path, model, rows, flags, answers):
    result = run(model, "in.json", json.dumps(rows), "out.jsonl", *flags)
    assert result.exit_code == 0, result.output
    assert lines(tmp_path / "out.jsonl") == answers


@pytest.mark.parametrize(
    ("model", "values"), [("text", ["a", "long é"]), ("blob", [b"\0a", b""]), ("half", [0.5, 3])]
)
def test_no_output_needs_pickle(run, tmp_path, model, values):
    assert run(model, "x.npy", saved(np.save, np.array(values)), "o.npy").exit_code == 0
    assert np.load(tmp_path / "o.npy", allow_pickle=False).tolist() == values


SOME_BAD = '[13, 0]\n[1, 2]\n\n[1, 2, 3]\n{"x": [1,\n[3, 4]\n[true, 1]\n'


def test_failed_rows_keep_their_places(run, tmp_path):
    result = run("double", "in.jsonl", SOME_BAD)
    assert result.exit_code == 1
    rows = lines(tmp_path / "out.jsonl")
    assert [row.get("failed_row", row.get("y")) for row in rows] == [0, [2, 4], 2, 3, [6, 8], 5]
    assert result.stderr.splitlines() == [
        "row 0 (line 1): unlucky [bold]\\x1b[31m row",
        "row 2 (line 4): input 'x' has shape [3], expected [2] in a row",
        f"row 3 (line 5): {rows[3]['error']}",
        "row 5 (line 7): input 'x' holds true or false, expected float32",
        "4 of 6 rows failed, counting from 0: 0, 2-3, 5",
    ]


def test_an_npz_lists_its_failed_rows(run, tmp_path):
    result = run("double", "in.jsonl", SOME_BAD, "o.npz", "--json")
    assert result.exit_code == 1
    assert [failure["line"] for failure in json.loads(result.stdout)["failures"]] == [1, 4, 5, 7]
    with np.load(tmp_path / "o.npz") as answers:
        assert answers["failed_rows"].tolist() == [0, 2, 3, 5]
        np.testing.assert_array_equal(answers["y"][:, 0], [np.nan, 2, np.nan, np.nan, 6, np.nan])


def test_an_npy_is_not_written_if_a_row_failed(run, tmp_path):
    result = run("double", "in.jsonl", SOME_BAD, "o.npy")
    assert result.exit_code == 1
    assert "0, 2-3, 5\nerror: nothing was written" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


def test_a_file_that_is_all_wrong_is_given_up_on(run, monkeypatch):
    monkeypatch.setattr(job, "HOPELESS_AFTER", 5)
    assert "the first 5 rows of in.jsonl failed" in mistake(run("double", "in.jsonl", "[1]\n" * 9))


MISTAKES = [
    ("duoble", "a.json", "[[1, 2]]", "did you mean 'double'?"),
    ("double", "a.xlsx", "1,2", "expected a .csv, .parquet, .npy, .npz, .json or .jsonl file"),
    ("double", "a.jsonl", '{"X": [1, 2]}\n' * 3, "needs 'x', but the names given are 'X'"),
    ("double", "a.npz", saved(np.savez, z=X), "needs 'x', but the names given are 'z'"),
    ("double", "a.npy", saved(np.save, X.T), "has shape [2, 3], expected [?, 2]"),
    ("double", "a.npy", saved(np.save, X.astype(str)), "holds text, expected float32"),
    ("double", "a.npy", saved(np.save, X.astype(object)), "pickled Python objects"),
    ("double", "a.npy", saved(np.save, X[:0]), "it has no rows"),
    ("double", "a.npy", saved(np.save, 1.0), "no first dimension"),
    ("double", "a.npy", saved(np.save, X)[:-1], "it ends before its last row"),
    ("double", "a.npy", saved(np.save, X)[:20], "not a whole numpy file"),
    ("double", "a.npz", saved(np.savez, x=X)[:-30], "not a whole numpy file"),
    ("double", "a.npy", "1,2", "numpy.save and numpy.savez did not write it"),
    ("pair", "a.npy", saved(np.save, X), "save them by name in a .npz file"),
    ("pair", "a.npz", saved(np.savez, x=X, w=X[:2]), "'x' has 3, 'w' has 2"),
    ("pair", "a.json", '{"x": [[1, 2]], "w": [[1, 2], [3, 4]]}', "a list with as many rows"),
    ("double", "a.json", '{"x": {"0": [1, 2]}}', "orient='records'"),
    ("double", "a.json", "[1, 2]\n[3, 4]", "name it .jsonl"),
    ("double", "a.json", "[[1, 2],]", "line 1, column"),
    ("double", "a.json", '[{"x": [1, 2], "x": [3, 4]}]', "'x' is given twice"),
    ("double", "a.json", "[" * 100_000, "nested too deeply"),
    ("double", "a.json", "[[1e300, 1]]", "does not fit float32"),
    ("double", "a.jsonl", "\n", "it has no rows"),
    ("double", "a.jsonl", "[1, 2]".encode("utf-16"), "save it as UTF-8"),
    ("double", "a.npy", saved(np.save, X.astype(np.uint8)), "is uint8, expected float32"),
    ("double", "a.npz", saved(np.savez, x=X, mak=X), "unknown input 'mak'"),
    ("double", "a.jsonl", '{"x": [1, 2], "id": 1}', "unknown input 'id'"),
    ("double", "a.json", '{"x": [[1, 2]], "X": [[1, 2]]}', "unknown input 'X'"),
    ("double", "a.json", '{"inputs": [[1, 2]], "w": [1]}', "unknown input 'w'"),
    ("double", "a.json", '{"instances": [[1, 2]], "signature_name": "s"}', "for signature 's'"),
    ("found", "a.json", "[[1, 2]]", "use --whole-requests"),
    ("ragged", "a.json", "[[1], [1, 2]]", "write a .jsonl file"),
    ("blob", "a.json", '[{"b64": "YQA="}]', "ends in a zero byte"),
]


@pytest.mark.parametrize(
    ("model", "name", "content", "words"), MISTAKES, ids=[m[3] for m in MISTAKES]
)
def test_a_mistake_is_one_line_and_loses_nothing(run, tmp_path, model, name, content, words):
    (tmp_path / "o.npz").write_text("earlier work")
    assert words in mistake(run(model, name, content, "o.npz"))
    assert {path.name for path in tmp_path.iterdir()} == {name, "o.npz"}
    assert (tmp_path / "o.npz").read_text() == "earlier work"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["o.xlsx"], "end it in .csv"),
        (["o.npy"], "pick one with --fetch"),
        (["absent/o.json"], "there is no folder"),
        (["folder.json"], "it is not a file"),
        (["in.json"], "--output is the input"),
        (["o.json", "--fetch", "lo"], "expected 'low', 'sum'"),
        (["o.json", "--ignore", "w"], "which the model needs"),
        (["o.json", "--signature", "s"], "give --signature one of"),
        (["o.json", "--model-version", "9"], "the versions served are 1"),
        (["o.json", "--model-version", "9" * 30], "there is no model"),
        (["o.json", "--timeout", "nan"], "--timeout is nan"),
        (["o.json", "--server", "http://127.0.0.1"], "give HOST:PORT"),
    ],
)
def test_a_mistake_in_the_flags(run, tmp_path, arguments, words):
    (tmp_path / "folder.json").mkdir()
    assert words in mistake(run("pair", "in.json", '{"x": [1, 2], "w": [1, 2]}', *arguments))


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_json_past_the_limit(run, monkeypatch, name):
    monkeypatch.setattr(from_json, "MAX_JSON_BYTES", 5)
    assert " MiB" in mistake(run("double", name, "[[1, 2]]"))


def test_a_mistyped_input(server, digits, tmp_path):
    flags = ["--output", tmp_path / "o.json", "--server", server.grpc_address]
    line = mistake(carpool("run", "digits", digits / "sample.npz", *flags))
    assert line.endswith("did you mean 'samples.npz'?")


def test_no_server_or_the_wrong_port(run, server):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        line = mistake(run("double", "a.json", "[]", "o.json", "--server", address))
    assert f"no gRPC server answers at {address}" in line
    assert "carpool serve" in line
    line = mistake(run("double", "a.json", "[]", "o.json", "--server", server.http_address))
    assert "after `gRPC on`" in line
