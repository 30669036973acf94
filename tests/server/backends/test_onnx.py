import gc
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from carpool_batching import InvalidInput
from carpool_batching.core.dtypes import NUMPY_DTYPES
from carpool_server.backends import LoadError, LoadOptions
from carpool_server.backends.onnx.file import read_onnx_file
from carpool_server.backends.onnx.indices import check_indices
from carpool_server.backends.onnx.providers import chosen_providers
from support.backends import described, load, load_error
from support.models import half_plus_two, identity, lookup, save_graph, tensor

DTYPES = sorted(NUMPY_DTYPES.keys() - {"bytes", "complex64", "complex128"})
BIG_TABLE = np.arange(1 << 19, dtype=np.float32).reshape(-1, 4)


def with_external_data(folder):
    return lookup(folder / "model.onnx", BIG_TABLE, save_as_external_data=True, location="weights")


def check_lookup(session):
    np.testing.assert_array_equal(session.run({"ids": np.array([1, 7])})["y"], BIG_TABLE[[1, 7]])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_every_dtype_as_a_scalar_empty_or_not(tmp_path, dtype, shape):
    items = ["é\0b", "", "日本"] if dtype == "string" else [1, 0, 3]
    x = np.resize(np.array(items, NUMPY_DTYPES[dtype]), shape)
    session = load(identity(tmp_path / "m.onnx", dtype, shape))
    assert (session.spec.inputs["x"].dtype, session.spec.outputs["y"].shape) == (dtype, shape)
    y = session.run({"x": x})["y"]
    assert (y.dtype, y.shape, y.tolist()) == (x.dtype, x.shape, x.tolist())


def test_unknown_rank_is_not_a_scalar(tmp_path):
    session = load(identity(tmp_path / "m.onnx", "int32", None))
    assert session.spec.inputs["x"].shape is None
    assert session.spec.outputs["y"].shape is None


def test_keeps_the_names_of_dimensions(tmp_path):
    session = load(identity(tmp_path / "m.onnx", "int32", ("batch", None, -1, "tokens", 3)))
    assert session.spec.inputs["x"].dims == ("batch", None, None, "tokens", 3)


def two_identities(path, other_dtype, bfloat16_result):
    return save_graph(
        path,
        [
            helper.make_node("Identity", ["a"], ["b"]),
            helper.make_node("Cast", ["x"], ["y"], to=getattr(TensorProto, bfloat16_result[0])),
        ],
        [tensor("a", other_dtype, [None]), tensor("x", "bfloat16", [None])],
        [tensor("b", other_dtype, [None]), tensor("y", bfloat16_result[1], [None])],
    )


@pytest.mark.parametrize(
    ("other", "items", "result"),
    [("string", ["a"], ("FLOAT", "float32")), ("int8", [7], ("BFLOAT16", "bfloat16"))],
)
def test_bfloat16_beside_other_dtypes(tmp_path, other, items, result):
    session = load(two_identities(tmp_path / "m.onnx", other, result))
    x = np.array([1.5, 0, -2, 0], NUMPY_DTYPES["bfloat16"])[::2]
    outputs = session.run({"a": np.array(items, NUMPY_DTYPES[other]), "x": x})
    assert (outputs["b"].tolist(), outputs["y"].tolist()) == (items, [1.5, -2])


def test_strings_in_and_bfloat16_out_is_refused_at_load(tmp_path):
    path = two_identities(tmp_path / "m.onnx", "string", ("BFLOAT16", "bfloat16"))
    assert "cast the outputs to float32" in load_error(path)


def test_an_initialiser_that_is_an_input_is_optional(tmp_path):
    path = save_graph(
        tmp_path / "m.onnx",
        [helper.make_node("Mul", ["x", "scale"], ["y"])],
        [tensor("x", "float32", [None]), tensor("scale", "float32", [])],
        [tensor("y", "float32", [None])],
        {"scale": np.float32(2)},
    )
    session, x = load(path), np.ones(1, np.float32)
    assert [spec.optional for spec in session.spec.inputs.values()] == [False, True]
    assert session.spec.inputs["scale"].shape == ()
    assert session.run({"x": x, "scale": np.array(5, np.float32)})["y"] == [5]
    assert session.run({"x": x})["y"] == [2]


def test_an_input_of_optional_type(tmp_path):
    kind = helper.make_optional_type_proto(helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    path = save_graph(
        tmp_path / "m.onnx",
        [helper.make_node("OptionalHasElement", ["x"], ["given"])],
        [helper.make_value_info("x", kind)],
        [tensor("given", "bool", [])],
    )
    session = load(path)
    assert (session.spec.inputs["x"].optional, session.spec.inputs["x"].shape) == (True, ())
    assert session.run({"x": np.array(1, np.float32)})["given"]
    assert not session.run({})["given"]


def test_a_sequence_is_refused_by_name(tmp_path):
    path = save_graph(
        tmp_path / "m.onnx",
        [helper.make_node("SequenceConstruct", ["x"], ["pieces"])],
        [tensor("x", "float32", [None])],
        [helper.make_tensor_sequence_value_info("pieces", TensorProto.FLOAT, [None])],
    )
    assert "'pieces' has type seq(tensor(float))" in load_error(path)


def test_bad_input_is_not_logged(tmp_path, capfd):
    session = load(lookup(tmp_path / "m.onnx", BIG_TABLE[:3]))
    with pytest.raises(InvalidInput, match="idx=3 must be within"):
        session.run({"ids": np.array([3])})
    assert capfd.readouterr().err == ""


def test_every_truncation_is_refused(tmp_path):
    path = half_plus_two(tmp_path / "m.onnx")
    whole = path.read_bytes()
    graph_end = whole.index(graph := onnx.load(path).graph.SerializeToString()) + len(graph)
    for length in range(1, graph_end + 1):
        path.write_bytes(whole[:length])
        assert "m.onnx" in load_error(path)


def test_a_web_page_saved_as_a_model(tmp_path):
    (path := tmp_path / "m.onnx").write_text("<!DOCTYPE html><title>404</title>")
    assert "m.onnx is not a whole ONNX model" in load_error(path)


@pytest.mark.parametrize("linked", [(), ("weights",), ("model.onnx",), ("model.onnx", "weights")])
def test_external_data_behind_links(tmp_path, linked):
    path = with_external_data(tmp_path / "snapshots" / "main")
    for number, name in enumerate(linked):
        (blobs := tmp_path / "blobs" / str(number)).mkdir(parents=True)
        path.with_name(name).rename(blobs / "hash")
        path.with_name(name).symlink_to(f"../../blobs/{number}/hash")
    check_lookup(load(path))


def test_external_data_that_is_overwritten_truncated_or_missing(tmp_path):
    path, weights = with_external_data(tmp_path), tmp_path / "weights"
    session = load(path)
    weights.write_bytes(bytes(1000))
    check_lookup(session)
    assert "table" in load_error(path)
    weights.unlink()
    assert "external data 'weights' is missing" in load_error(path)


def test_a_constant_in_a_file_of_its_own_beside_external_weights(tmp_path):
    ids = numpy_helper.from_array(np.ones(1000, np.int64), "ones")
    path = save_graph(
        tmp_path / "m.onnx",
        [
            helper.make_node("Constant", [], ["ids"], value=ids),
            helper.make_node("Gather", ["table", "ids"], ["y"]),
        ],
        [],
        [tensor("y", "float32", (1000, 4))],
        {"table": BIG_TABLE},
        save_as_external_data=True,
        all_tensors_to_one_file=False,
        convert_attribute=True,
    )
    assert {file.name for file in tmp_path.iterdir()} == {"m.onnx", "ones", "table"}
    assert load(path).run({})["y"].tolist() == [[4, 5, 6, 7]] * 1000


def test_external_data_outside_the_folder(tmp_path):
    model = onnx.load(with_external_data(tmp_path), load_external_data=False)
    (path := tmp_path / "inner" / "model.onnx").parent.mkdir()
    for location in ("../weights", str(tmp_path / "weights")):
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        assert "outside its folder" in load_error(path)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_only_a_large_model_starts_threads(tmp_path):
    def threads():
        return set(Path("/proc/self/task").iterdir())

    small, large = half_plus_two(tmp_path / "small.onnx"), with_external_data(tmp_path)
    sessions = [load(small)]
    before = threads()
    sessions += [load(small, intra_op_threads=4) for _ in range(10)]
    assert not threads() - before
    sessions.append(load(large, intra_op_threads=4))
    assert len(threads() - before) == 3


def test_other_threads_run_while_onnx_runtime_loads(tmp_path, monkeypatch):
    """Otherwise a reload would freeze all traffic."""
    path, real = lookup(tmp_path / "m.onnx", BIG_TABLE), onnxruntime.InferenceSession
    inside, seen_inside, done = threading.Event(), threading.Event(), threading.Event()

    def start(*arguments, **options):
        inside.set()
        session = real(*arguments, **options)
        inside.clear()
        return session

    def look():
        while not done.wait(0.0001):
            if inside.is_set():
                seen_inside.set()

    monkeypatch.setattr(onnxruntime, "InferenceSession", start)
    interval = sys.getswitchinterval()
    threading.Thread(target=look).start()
    sys.setswitchinterval(5)  # So that only code that lets go of the GIL gives way.
    try:
        assert any(load(path) and seen_inside.is_set() for _ in range(100))
    finally:
        sys.setswitchinterval(interval)
        done.set()


def test_an_imported_module_may_name_a_library_of_operators(tmp_path, monkeypatch):
    module = SimpleNamespace(get_library_path=lambda: tmp_path / "absent.so", __spec__=None)
    monkeypatch.setitem(sys.modules, "operators", module)
    assert "absent.so" in load_error(half_plus_two(tmp_path / "m.onnx"), imports=("operators",))


@pytest.mark.parametrize(
    ("labels", "dtype"), [([-1, 5, 300], "int64"), (["cat", "dog", "émeu"], "string")]
)
@pytest.mark.parametrize("kind", ["pipeline", "forest"])
def test_a_default_scikit_learn_export(tmp_path, labels, dtype, kind):
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    x = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
    classifier = {
        "pipeline": make_pipeline(StandardScaler(), LogisticRegression()),
        "forest": RandomForestClassifier(5, random_state=0),
    }[kind].fit(x, np.array(labels)[x.argmax(1)])
    onnx.save(to_onnx(classifier, x[:1]), path := tmp_path / "m.onnx")
    session = load(path)
    assert described(session.spec.outputs) == {
        "output_label": f"{dtype}[?]",
        "output_probability": "float32[?, 3]",
    }
    outputs = session.run({"X": x})
    assert outputs["output_label"].tolist() == classifier.predict(x).tolist()
    np.testing.assert_allclose(
        outputs["output_probability"], classifier.predict_proba(x), atol=1e-5
    )


def test_a_zipmap_behind_an_identity(tmp_path):
    scores = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(TensorProto.INT64, scores))
    path = save_graph(
        tmp_path / "m.onnx",
        [
            helper.make_node(
                "ZipMap", ["x"], ["z"], domain="ai.onnx.ml", classlabels_int64s=[4, 9]
            ),
            helper.make_node("Identity", ["z"], ["y"]),
        ],
        [tensor("x", "float32", [None, 2])],
        [helper.make_value_info("y", maps)],
    )
    assert load(path).run({"x": np.float32([[0.25, 0.75]])})["y"].tolist() == [[0.25, 0.75]]


def test_a_tensor_that_is_too_large_to_copy_is_borrowed(tmp_path, monkeypatch):
    monkeypatch.setattr("carpool_server.backends.onnx.model._MOST_COPIED_BYTES", 2**20)
    session = load(with_external_data(tmp_path))
    (tmp_path / "weights").write_bytes(bytes(BIG_TABLE.nbytes))
    gc.collect()
    check_lookup(session)


@pytest.mark.frameworks  # It needs none, but takes 2 GiB of memory.
def test_a_tensor_of_more_than_2_gib(tmp_path):
    rows, model = 2**27 + 8, onnx.load(with_external_data(tmp_path), load_external_data=False)
    table = model.graph.initializer[0]
    table.dims[0] = rows
    table.external_data[-1].value = str(rows * 16)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with (tmp_path / "weights").open("r+b") as weights:
        weights.seek((rows - 1) * 16)
        weights.write(np.float32([1, 2, 3, 4]).tobytes())
    y = load(tmp_path / "model.onnx").run({"ids": np.array([1, rows - 1])})["y"]
    assert y.tolist() == [[4, 5, 6, 7], [1, 2, 3, 4]]


def test_a_default_tf_idf_export_needs_no_locale_to_be_installed(tmp_path):
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import StringTensorType
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    texts = ["Good fine day", "BAD awful day", "fine and good", "awful and bad"]
    model = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(texts, [1, 0, 1, 0])
    exported = to_onnx(model, initial_types=[("text", StringTensorType([None, 1]))])
    onnx.save(exported, path := tmp_path / "m.onnx")
    outputs = load(path).run({"text": np.array(texts, object)[:, None]})
    np.testing.assert_allclose(outputs["output_probability"], model.predict_proba(texts), atol=1e-5)


@pytest.mark.parametrize("locale", [{}, {"locale": "en_US.UTF-8"}, {"locale": "de_DE.utf8"}])
@pytest.mark.parametrize("nested", [False, True])
def test_case_changes_beyond_ascii_in_any_locale(tmp_path, locale, nested):
    def lower(result):
        return helper.make_node(
            "StringNormalizer", ["x"], [result], case_change_action="LOWER", **locale
        )

    branch = helper.make_graph([lower("z")], "branch", [], [tensor("z", "string", [None])])
    choice = helper.make_node("If", ["yes"], ["y"], then_branch=branch, else_branch=branch)
    x, y = (tensor(name, "string", [None]) for name in "xy")
    path = save_graph(
        tmp_path / "m.onnx", [choice if nested else lower("y")], [x], [y], {"yes": True}
    )
    assert load(path).run({"x": np.array(["ÉTÉ Ж"], object)})["y"].tolist() == ["été ж"]


def test_providers_are_named_in_any_case_and_must_exist(tmp_path):
    path = half_plus_two(tmp_path / "m.onnx", width=1)
    assert load(path, providers={"cpu": {}}).run({"x": np.float32([[2]])})["y"] == 3
    assert "no provider 'OpenVINO', only" in load_error(path, providers={"OpenVINO": {}})


def test_the_providers_of_a_gpu(monkeypatch):
    tensorrt, cuda, cpu = names = [f"{n}ExecutionProvider" for n in ("Tensorrt", "CUDA", "CPU")]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: names)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)

    def chosen(device, **providers):
        return list(chosen_providers(LoadOptions(device=device, providers=providers)).items())

    quick = {"cudnn_conv_algo_search": "HEURISTIC", "device_id": 1}
    assert chosen("cuda:1", CPU={}, TensorRT={"trt_fp16_enable": True}) == [
        (tensorrt, {"trt_fp16_enable": True, "device_id": 1}),
        (cuda, quick),
        (cpu, {}),
    ]
    slow = {"cudnn_conv_algo_search": "EXHAUSTIVE"}
    assert chosen("cuda:1", CUDA=slow) == [(cuda, quick | slow), (cpu, {})]
    with pytest.raises(LoadError, match='needs device = "cuda"'):
        chosen("cpu", TensorRT={})


def test_indices_are_held_to_the_tables_that_they_reach(tmp_path):
    path = save_graph(
        tmp_path / "m.onnx",
        [
            helper.make_node("Cast", ["ids"], ["wide"], to=TensorProto.INT64),
            helper.make_node("Flatten", ["wide"], ["flat"]),
            helper.make_node("Gather", ["table", "flat"], ["a"]),
            helper.make_node("Gather", ["table", "columns"], ["b"], axis=-1),
            helper.make_node("Abs", ["computed"], ["changed"]),
            helper.make_node("Gather", ["table", "changed"], ["c"]),
        ],
        [tensor(name, "int32", [None]) for name in ("ids", "columns", "computed")],
        [tensor(name, "float32", None) for name in "abc"],
        {"table": BIG_TABLE[:9]},
    )
    sizes = read_onnx_file(path, with_table_sizes=True).table_sizes
    assert sizes == {"ids": 9, "columns": 4}
    check_indices({"ids": np.int32([-9, 8]), "columns": np.int32([])}, sizes)
    for index in (9, -10):
        with pytest.raises(InvalidInput, match=f"'ids' has the index {index}, which must be"):
            check_indices({"ids": np.int32([0, index])}, sizes)
