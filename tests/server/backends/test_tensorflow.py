import importlib
import shutil
from pathlib import Path

import numpy as np
import pytest

from carpool_batching import Code, InvalidInput, SessionError, TensorSpec
from carpool_batching.core.dtypes import NUMPY_DTYPES
from support.backends import described, load, load_all, load_error, write_source
from support.kserve import rest
from support.servers import metric, serving

pytestmark = pytest.mark.frameworks
tf = pytest.importorskip("tensorflow")
v1 = tf.compat.v1

TESTDATA = Path(__file__).parents[4] / "shared" / "testdata" / "tf-serving"
HALF_PLUS_TWO = [
    "saved_model_half_plus_two_cpu/00000123",
    "saved_model_half_plus_two_2_versions/00000123",
    "saved_model_half_plus_two_2_versions/00000124",
    "saved_model_half_plus_two_tf2_cpu/00000123",
]


def published(name):
    if not TESTDATA.exists():
        pytest.skip("TF Serving's test models are not here")
    return load_all(TESTDATA / name)


def example(x):
    feature = tf.train.Feature(float_list=tf.train.FloatList(value=[x]))
    return tf.train.Example(features=tf.train.Features(feature={"x": feature})).SerializeToString()


@pytest.mark.parametrize("name", HALF_PLUS_TWO)
def test_half_plus_two(name):
    sessions = published(name)
    assert not [signature for signature in sessions if signature.startswith("__")]
    predict = sessions["serving_default"]
    assert not predict.spec.strict_shapes
    assert not any(session.spec.stateful for session in sessions.values())
    assert predict.run({"x": np.float32([1, 2, 5])})["y"].tolist() == [2.5, 3, 4.5]
    examples = {"inputs": np.array([example(2), example(4)], object)}
    assert sessions["classify_x_to_y"].run(examples)["scores"].tolist() == [[3], [4]]
    assert sessions["regress_x_to_y2"].run(examples)["outputs"].tolist() == [[4], [5]]
    assert sessions["regress_x2_to_y3"].run({"inputs": np.float32([2])})["outputs"].tolist() == [4]
    with pytest.raises(InvalidInput, match="Could not parse example"):
        sessions["regress_x_to_y"].run({"inputs": np.array([b"\xff"], object)})


def test_method_names_and_specs():
    sessions = published(HALF_PLUS_TWO[0])
    assert sessions["classify_x_to_y"].spec.method == "tensorflow/serving/classify"
    assert described(sessions["regress_x_to_y"].spec.inputs) == {"inputs": "bytes[...]"}
    assert described(sessions["serving_default"].spec.inputs) == {"x": "float32[?, 1]"}


def test_an_input_with_a_default_is_optional():
    session = published(HALF_PLUS_TWO[-1])["serving_default"]
    assert session.spec.inputs["x"].optional
    assert session.run({})["y"].tolist() == [2]


def test_the_counters_signatures_share_its_state():
    sessions = published("saved_model_counter/00000123")
    assert [name for name, s in sessions.items() if not s.spec.stateful] == ["get_counter"]
    first = sessions["incr_counter"].run({})["output"]
    sessions["incr_counter"].close()
    assert sessions["incr_counter_by"].run({"delta": np.array(3, np.float32)})["output"] == 4
    np.testing.assert_array_equal(first, np.array(1, np.float32), strict=True)
    assert sessions["get_counter"].run({})["output"] == 4
    assert sessions["reset_counter"].run({})["output"] == 0


def save(folder, module=None, **signatures):
    """Each signature is a function and the specs of its arguments."""
    concrete = {
        name: tf.function(function, autograph=False).get_concrete_function(*specs)
        for name, (function, *specs) in signatures.items()
    }
    tf.saved_model.save(module or tf.Module(), str(folder), signatures=concrete)
    return folder


@pytest.mark.parametrize("dtype", sorted(NUMPY_DTYPES.keys() - {"string"}))
def test_every_dtype_as_a_scalar_empty_or_not(tmp_path, dtype):
    spec = tf.TensorSpec(None, "string" if dtype == "bytes" else dtype)
    session = load(save(tmp_path, serving_default=(lambda x: {"y": x}, spec)))
    assert session.spec.outputs == {"y": TensorSpec(dtype, None)}
    items = np.array([b"\xff\0", b""] if dtype == "bytes" else [1, 0], NUMPY_DTYPES[dtype])
    for shape in [(), (0, 3), (2, 3)]:
        x = np.resize(items, shape)
        y = session.run({"x": x})["y"]
        assert (y.dtype, y.shape, y.tolist()) == (x.dtype, x.shape, x.tolist())
        assert not np.shares_memory(x, y)


@pytest.fixture
def vocabulary(tmp_path):
    """A TF2 model with a variable, and a table that its init op fills from an asset."""
    (words := tmp_path / "words.txt").write_text("zero\none\ntwo\n")
    module = tf.Module()
    module.offset = tf.Variable(100, dtype=tf.int64)
    lines = tf.lookup.TextFileInitializer(str(words), tf.string, -2, tf.int64, -1)
    module.table = tf.lookup.StaticHashTable(lines, -1)
    serve = (
        lambda words: {"ids": module.table.lookup(words) + module.offset},
        tf.TensorSpec([None], tf.string),
    )
    save(tmp_path / "model", module, serving_default=serve)
    words.unlink()
    return (tmp_path / "model").rename(tmp_path / "moved")


def test_assets_variables_and_the_init_op(vocabulary):
    session = load(vocabulary)
    assert session.spec.why_not_batchable() is None
    assert session.run({"words": np.array([b"two", b"?"], object)})["ids"].tolist() == [102, 99]


@pytest.mark.parametrize(
    "missing", ["variables", "variables/variables.data-00000-of-00001", "assets/words.txt"]
)
def test_a_part_that_has_not_been_copied_yet(vocabulary, missing):
    part = vocabulary / missing
    (shutil.rmtree if part.is_dir() else Path.unlink)(part)
    message = load_error(vocabulary)
    assert missing in message
    assert len(message) < 600


def test_truncated_variables(vocabulary):
    (vocabulary / "variables" / "variables.data-00000-of-00001").write_bytes(b"\0")
    assert "cannot load the SavedModel" in load_error(vocabulary)


def test_other_tags(vocabulary):
    assert "tags ['gpu'], only [['serve']]" in load_error(vocabulary, tags=("gpu",))


def test_no_signatures(tmp_path):
    assert "has no signatures" in load_error(save(tmp_path))


def test_an_unknown_operator_points_at_imports(vocabulary):
    file = vocabulary / "saved_model.pb"
    file.write_bytes(file.read_bytes().replace(b"HashTableV2", b"CustomTable"))
    assert "'CustomTable'; list its module in `imports`" in load_error(vocabulary)


def aligned_ones():
    """TensorFlow uses a feed where it lies only if it starts on a 64-byte boundary."""
    memory = np.ones(128, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][:64]


def test_a_feed_is_not_reused_for_a_result(tmp_path):
    session = load(save(tmp_path, serving_default=(lambda x: tf.nn.relu(-x), tf.TensorSpec([64]))))
    x = aligned_ones()
    assert not session.run({"x": x})["output_0"].any()
    assert (x == 1).all()


def test_writes_are_found_inside_functions_and_branches(tmp_path):
    module = tf.Module()
    module.total = tf.Variable(np.zeros(64, np.float32))
    module.seen = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
    spec = tf.TensorSpec([64])

    def branch(x):
        return tf.cond(x[0] > 0, lambda: module.total.assign(x) + 0, lambda: x)

    def insert(key):
        module.seen.insert(key, key)
        return key

    sessions = load_all(
        save(
            tmp_path,
            module,
            branch=(branch, spec),
            insert=(insert, tf.TensorSpec([None], tf.int64)),
            read=(lambda: module.total + 0,),
            scatter=(
                lambda x: tf.tensor_scatter_nd_add(tf.scatter_nd([[0]], [x], [1, 64]), [[0]], [x]),
                spec,
            ),
        )
    )
    assert [name for name, session in sessions.items() if session.spec.stateful] == [
        "branch",
        "insert",
    ]
    x = aligned_ones()
    sessions["branch"].run({"x": x})
    x[:] = 7
    assert sessions["read"].run({})["output_0"].tolist() == [1] * 64


def test_outputs_are_not_views_of_variables_or_constants(tmp_path):
    module = tf.Module()
    module.ones = tf.Variable(np.ones(64, np.float32))
    session = load(save(tmp_path, module, serving_default=(lambda: (module.ones, tf.ones(64)),)))
    for array in session.run({}).values():
        array[:] = 7
    assert [array.tolist() for array in session.run({}).values()] == [[1] * 64] * 2


def test_a_keras_export(tmp_path):
    import keras

    layers = [keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]
    model = keras.Sequential([keras.Input([3], name="features"), *layers])
    model.export(tmp_path, verbose=False)
    session, x = load(tmp_path), np.random.default_rng(0).random((5, 3), np.float32)
    assert session.spec.why_not_batchable() is None
    np.testing.assert_allclose(session.run({"features": x})["output_0"], model(x), atol=1e-5)


@pytest.fixture(params=["saved_model.pb", "saved_model.pbtxt"])
def tf1_model(request, tmp_path):
    with tf.Graph().as_default(), v1.Session() as runtime:
        x = v1.placeholder(tf.float32, [None], "x")
        count = v1.Variable(0.0, use_resource=False)
        v1.assign_add(count, tf.reduce_sum(x), name="accumulate")
        y = x + count
        runtime.run(count.initializer)
        signature = v1.saved_model.predict_signature_def
        builder = v1.saved_model.Builder(str(tmp_path / "model"))
        signatures = {
            "serving_default": signature({"x": x}, {"y": y, "same": y, "echo": x}),
            "sparse": signature({"x": x}, {"y": tf.sparse.from_dense(y)}),
        }
        builder.add_meta_graph_and_variables(runtime, ["serve"], signatures)
        builder.save(as_text=request.param.endswith("txt"))
    return tmp_path / "model"


def test_target_nodes_run(tf1_model):
    session, feeds = load(tf1_model), {"x": np.float32([1, 2])}
    assert not session.spec.stateful
    session.run(feeds, ["echo"], targets=["accumulate"])
    outputs = {name: array.tolist() for name, array in session.run(feeds).items()}
    assert outputs == {"y": [4, 5], "same": [4, 5], "echo": [1, 2]}


def test_a_target_cannot_touch_checkpoints(tf1_model, monkeypatch):
    monkeypatch.chdir(tf1_model)
    session = load(tf1_model)
    for target in ("save/control_dependency", "save/restore_all"):
        with pytest.raises(SessionError, match="checkpoint") as caught:
            session.run({"x": np.float32([1])}, targets=[target])
        assert caught.value.code == Code.PERMISSION_DENIED


def test_a_sparse_signature_is_left_out_with_a_warning(tf1_model, caplog):
    assert list(load_all(tf1_model)) == ["serving_default"]
    assert "signature 'sparse' cannot be served: 'y' is not a dense tensor" in caplog.text


def test_a_tf1_graph_without_variables_needs_no_variables_folder(tmp_path):
    with tf.Graph().as_default(), v1.Session() as runtime:
        x = v1.placeholder(tf.float32, [None])
        with tf.device("/job:trainer/device:GPU:3"):
            y = x * 2
        v1.saved_model.simple_save(runtime, str(tmp_path / "model"), {"x": x}, {"y": y})
    shutil.rmtree(tmp_path / "model" / "variables")
    assert load(tmp_path / "model").run({"x": np.float32([2])})["y"].tolist() == [4]


def test_an_operator_of_tf_text_names_its_package(vocabulary, tmp_path, monkeypatch):
    file = vocabulary / "saved_model.pb"
    monkeypatch.syspath_prepend(tmp_path / "packages")
    package = tmp_path / "packages" / "tensorflow_text.py"
    write_source(package, "raise ImportError('built for another')")
    load_all(vocabulary)  # It has no need of the package.
    file.write_bytes(file.read_bytes().replace(b"HashTableV2", b"TFText>Trim"))
    assert "needs tensorflow_text, which cannot be imported" in load_error(vocabulary)
    package.unlink()
    importlib.invalidate_caches()
    assert "'TFText>Trim'; pip install tensorflow-text" in load_error(vocabulary)


def test_metrics_tell_signatures_apart(tmp_path):
    row = [tf.TensorSpec([None], tf.float32, "x")]
    doubled = tf.function(lambda x: {"y": x * 2}, input_signature=row)
    tf.saved_model.save(tf.Module(), tmp_path / "m", {"serving_default": doubled, "b": doubled})
    with serving(tmp_path / "m") as server:
        for name in ("", "serving_default", "b", "unknown"):
            rest(server, "/v1/models/m:predict", {"signature_name": name, "instances": [1]})
        counts = [
            metric(server, "carpool_requests_total", signature=name)
            for name in ("serving_default", "b", "unknown")
        ]
        assert counts == [2, 1, 0]
        assert metric(server, "carpool_request_seconds_count", signature="b") == 1
